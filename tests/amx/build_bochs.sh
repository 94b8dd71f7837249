#!/usr/bin/env bash
# Builds Bochs 3.0 in the folder of its source, so that Linux can use AMX in it.
# usage: build_bochs.sh FOLDER
set -euo pipefail
cd "$1"

# mend FILE SED_SCRIPT
mend() {
  sed -i.before "$2" "$1"
  if cmp -s "$1" "$1.before"; then
    echo "nothing in $1 matches $2" >&2
    exit 1
  fi
}

# Faults against Intel's Software Developer's Manual.
# VCVTNE2PS2BF16 reads past its operand.
mend cpu/avx/avx512_bf16.cc 's/bfloat16(op1.vmm32u(n))/bfloat16(op1.vmm32u(n - DWORD_ELEMENTS(len)))/'
# STTILECFG has the wrong encoding, and it and XSAVE swap a tile's rows and bytes.
mend cpu/decoder/fetchdecode_opmap_avx.cc '/BX_IA_STTILECFG/s/ATTR_VEX_W1/ATTR_VEX_W0/'
mend cpu/xsave.cc '/vmm16u(8+n) /s/\.rows/.bytes_per_row/; /vmmubyte(48+n)/s/\.bytes_per_row/.rows/'
# XSAVE keeps half of each tile, and only while all tiles are unused.
mend cpu/xsave.cc 's/row < BX_TILE_REGISTERS/row < BX_TILE_MAX_ROWS/'
armed='(BX_CPU_THIS_PTR msrs[BX_MSR_IA32_XFD]->get64() \& BX_XCR0_XTILEDATA_MASK)'
mend cpu/xsave.cc "s/tile_use_tracker == 0/tile_use_tracker != 0 \\&\\& !$armed/"

# Faults of the cache of decoded instructions. With AMX on, it overlooks code that is rewritten.
mend cpu/icache.h '/if (line_mask > mask) break;/d'
# It keeps an instruction that lies across two pages, even once the second page is another.
mend cpu/icache.h '/pageSplitIndex\[nextPageSplitIndex\].e = e;/a e->pAddr = BX_ICACHE_INVALID_PHY_ADDRESS;'

# Linux grants the tiles through extended feature disable (XFD), which Bochs lacks: while a register
# arms it, an instruction that touches a tile traps, and a second register gives the cause.
mend cpu/cpuid.cc 's/leaf->eax |= (1<<3);/leaf->eax |= (1<<3) | (1<<4);/'
mend cpu/cpuid.cc '/leaf->ecx = (cpu->ia32_xss_suppmask & /a if (subfunction == 18) leaf->ecx |= 4;'
trap_if_armed="if ${armed/\\/} { BX_CPU_THIS_PTR msrs[BX_MSR_IA32_XFD_ERROR]->set64(BX_XCR0_XTILEDATA_MASK);"
mend cpu/avx/amx.cc "/::check_tile(\|::TILEZERO_Tnnn(/{n; a $trap_if_armed exception(BX_NM_EXCEPTION, 0); }
}"
mend cpu/avx/amx.cc '/^#include "cpu.h"/a #include "cpu/msr.h"'
mend cpu/xsave.cc '/^#include "cpu.h"/a #include "msr.h"'
printf '%s 0 0 0 0 0 0 0\n' 0x1c4 0x1c5 >>msrs.def
# Linux hangs on a CPU that offers fast short copies while IA32_MISC_ENABLE says that it has no fast ones.
echo '0x1a0 0 0 1 0 0 0 0' >>msrs.def

./configure --with-nogui --disable-{docbook,readline,large-ramfile,show-ips} \
  --enable-{x86-64,avx,evex,amx,vmx=2,cet,uintr,pci,all-optimizations} CXXFLAGS=-O2
make -j "$(getconf _NPROCESSORS_ONLN)"
