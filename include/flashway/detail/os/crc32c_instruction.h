// The CPU's instruction for CRC-32C. It is written as assembly, so that it needs no compiler flag.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace flashway::detail {

inline bool has_crc32c_instruction() {
#ifdef __x86_64__
  static const bool has = [] {
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid(1, &a, &b, &c, &d) != 0 && (c & bit_SSE4_2) != 0;
  }();
  return has;
#elif defined(__aarch64__) && defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0;
#elif defined(__ARM_FEATURE_CRC32)
  return true;
#else
  return false;
#endif
}

/// Takes eight bytes into a remainder of 32 bits.
inline std::uint64_t crc32c_instruction(std::uint64_t remainder,
                                        [[maybe_unused]] std::uint64_t bytes) {
#ifdef __x86_64__
  asm("crc32 {%1, %0|%0, %1}" : "+r"(remainder) : "r"(bytes));
#elif defined(__aarch64__)
  asm(".arch_extension crc\n crc32cx %w0, %w0, %x1" : "+r"(remainder) : "r"(bytes));
#endif
  return remainder;
}

}  // namespace flashway::detail
