// What flashway asks about the CPU, apart from Highway's targets.
#pragma once

#include <cstdint>
#include <fstream>

#include "flashway/index.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace flashway::detail {

enum class CpuMaker { amd, other_x86, apple, other_arm };

/// From the first word of CPUID's vendor name.
constexpr CpuMaker x86_maker(unsigned name) {
  return name == 0x68747541 ? CpuMaker::amd : CpuMaker::other_x86;  // "Auth"
}

/// From the register MIDR_EL1.
constexpr CpuMaker arm_maker(std::uint64_t id) {
  return (id >> 24 & 0xff) == 0x61 ? CpuMaker::apple : CpuMaker::other_arm;
}

inline CpuMaker cpu_maker() {
#ifdef __x86_64__
  unsigned name = 0;
  __get_cpuid_max(0, &name);
  return x86_maker(name);
#elif defined(__APPLE__)
  return CpuMaker::apple;
#else
  std::uint64_t id = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1") >> std::hex >> id;
  return arm_maker(id);
#endif
}

/// For a CPU that is known to run AVX-512.
inline bool has_avx512_vnni() {
#ifdef __x86_64__
  static const bool has = [] {
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (c >> 11 & 1) != 0;
  }();
  return has;
#else
  return false;
#endif
}

/// For a CPU that is known to run AVX2: whether it has VNNI on 256 bits.
inline bool has_avx_vnni() {
#ifdef __x86_64__
  static const bool has = [] {
    unsigned a = 0, b = 0, c = 0, d = 0;
    const bool has_leaf = __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && a >= 1;
    return has_leaf && __get_cpuid_count(7, 1, &a, &b, &c, &d) != 0 && (a >> 4 & 1) != 0;
  }();
  return has;
#else
  return false;
#endif
}

/// Arm's optional products, as bits.
enum ArmFeature : unsigned { arm_dot = 1, arm_fhm = 2, arm_bf16 = 4, arm_i8mm = 8 };

inline unsigned arm_features() {
#if defined(__aarch64__) && defined(__APPLE__)
  const auto bit = [](const char* name, unsigned feature) {
    int has = 0;
    std::size_t size = sizeof has;
    return sysctlbyname(name, &has, &size, nullptr, 0) == 0 && has != 0 ? feature : 0;
  };
  return bit("hw.optional.arm.FEAT_DotProd", arm_dot) | bit("hw.optional.arm.FEAT_FHM", arm_fhm) |
         bit("hw.optional.arm.FEAT_BF16", arm_bf16) | bit("hw.optional.arm.FEAT_I8MM", arm_i8mm);
#elif defined(__aarch64__) && defined(__linux__)
  // Older C libraries have no names for these: ASIMDDP, ASIMDFHM, BF16 and I8MM.
  const auto bit = [](unsigned long word, int place, unsigned feature) {
    return (getauxval(word) >> place & 1) != 0 ? feature : 0;
  };
  return bit(AT_HWCAP, 20, arm_dot) | bit(AT_HWCAP, 23, arm_fhm) | bit(AT_HWCAP2, 14, arm_bf16) |
         bit(AT_HWCAP2, 13, arm_i8mm);
#else
  return 0;
#endif
}

/// CPUID's family, with its extension. 0 on other CPUs.
inline unsigned x86_family() {
  unsigned version = 0;
#ifdef __x86_64__
  unsigned b = 0, c = 0, d = 0;
  __get_cpuid(1, &version, &b, &c, &d);
#endif
  return (version >> 8 & 0xf) + (version >> 20 & 0xff);
}

/// One core's data caches in bytes.
struct CacheBytes {
  Index level1, level2;
};

/// Block sizes follow these, and the results' last bits follow the block sizes. A hybrid CPU's
/// cores report different caches, so this goes by the generation, on which they all agree.
inline CacheBytes typical_cache_bytes() {
  constexpr Index kib = 1024;
  if (cpu_maker() == CpuMaker::apple) return {128 * kib, 2048 * kib};
#ifdef __x86_64__
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  if ((b & bit_AVX512F) != 0) {
    // The first level grew with Zen 5, and with Ice Lake, which brought VBMI2.
    const bool is_larger =
        cpu_maker() == CpuMaker::amd ? x86_family() >= 0x1a : (c & bit_AVX512VBMI2) != 0;
    return {(is_larger ? 48 : 32) * kib, 1024 * kib};
  }
#endif
  return {32 * kib, (has_avx_vnni() ? 1024 : 512) * kib};
}

}  // namespace flashway::detail
