// What flashway asks about the CPU, apart from Highway's targets.
#pragma once

#include <cstdint>
#include <fstream>

#include "flashway/index.h"

#ifndef _WIN32
#include <unistd.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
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

/// CPUID's family, with its extension. 0 on other CPUs.
inline unsigned x86_family() {
  unsigned version = 0;
#ifdef __x86_64__
  unsigned b = 0, c = 0, d = 0;
  __get_cpuid(1, &version, &b, &c, &d);
#endif
  return (version >> 8 & 0xf) + (version >> 20 & 0xff);
}

/// One core's data caches in bytes, or 0 where the system does not tell.
struct CacheBytes {
  Index level1 = 0;
  Index level2 = 0;
};

inline CacheBytes reported_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  return {sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE)};
#elif defined(__APPLE__)
  const auto ask = [](const char* name) {
    Index bytes = 0;
    std::size_t size = sizeof bytes;
    return sysctlbyname(name, &bytes, &size, nullptr, 0) == 0 ? bytes : 0;
  };
  return {ask("hw.l1dcachesize"), ask("hw.l2cachesize")};
#else
  return {};
#endif
}

}  // namespace flashway::detail
