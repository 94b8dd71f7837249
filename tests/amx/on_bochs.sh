#!/usr/bin/env bash
# Boots Linux on an emulated Sapphire Rapids with one core, and runs a program there. It passes on the
# program's output and status, and gives it the FLASHWAY_ and GTEST_ variables.
# usage: on_bochs.sh BOCHS_FOLDER KERNEL PROGRAM [ARGUMENT...]
set -euo pipefail
bochs=$(realpath "$1") kernel=$(realpath "$2") program=$(realpath "$3")
work=$(mktemp -d)
trap 'jobs -pr | xargs --no-run-if-empty kill -9; rm -rf "$work"' EXIT
cd "$work"

mkdir -p root/{bin,dev,proc,tmp} disc
cp "$(command -v busybox)" root/bin
# The program and its libraries keep their paths.
{ echo "$program" && ldd "$program" | grep -o '/[^ ]*'; } | xargs -d '\n' cp --dereference --parents --target-directory root
cat >root/init <<END
#!/bin/busybox sh
/bin/busybox mount -t proc proc /proc
/bin/busybox mount -t devtmpfs dev /dev
export GTEST_COLOR=no
$(declare -px | grep -E '^declare -x (FLASHWAY|GTEST)_' | sed 's/^declare -x/export/' || :)
${program@Q} $(for argument in "${@:4}"; do printf '%s ' "${argument@Q}"; done) >/dev/ttyS1 2>&1
echo \$? >/dev/ttyS2
/bin/busybox reboot -f
END
chmod +x root/init
(cd root && find . | busybox cpio -o -H newc 2>/dev/null) >disc/initrd

cp "$kernel" disc/linux
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 disc
# Linux reboots by a triple fault, at which Bochs ends.
echo 'default linux initrd=initrd console=ttyS0,115200 reboot=t panic=-1 acpi=off mitigations=off cryptomgr.notests' >disc/isolinux.cfg
genisoimage -quiet -o disc.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table disc

cat >bochsrc <<END
cpu: model=sapphire_rapids, ips=100000000, reset_on_triple_fault=0, msrs="$bochs/msrs.def"
memory: guest=2048, host=2048
romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file=/usr/share/vgabios/vgabios.bin
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
com2: enabled=1, mode=file, dev=output
com3: enabled=1, mode=file, dev=status
log: log
panic: action=fatal
END
touch console output status
"$bochs/bochs" -q -f bochsrc &>messages </dev/null &
tail --follow --lines +1 --pid $! output | sed -u 's/\r$//'
[[ -z ${KEEP:-} ]] || cp console log "$KEEP"
if [[ ! -s status ]]; then
  echo "Linux ended before the program did:" >&2
  tail messages log console >&2
  exit 1
fi
exit "$(tr -d '\r' <status)"
