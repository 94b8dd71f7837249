// Arm's optional instructions, for a CPU that is known to have them.
//
// They are given by their encodings. Compilers and assemblers take their names only under flags
// that would let them use the instructions anywhere, and differ in how those flags are spelt.
#pragma once

#ifdef __aarch64__

#include <arm_neon.h>

#include <cstdint>

namespace flashway::detail::arm {

/// On whole 128-bit registers. Each product is added to the 32-bit lanes of the destination.
enum Instruction : std::uint32_t {
  sdot = 0x4e809400,     ///< Four products of signed bytes for each lane.
  usdot = 0x4e809c00,    ///< The same, with unsigned bytes in the first operand.
  usmmla = 0x4e80ac00,   ///< 2 × 8 unsigned bytes, times the transpose of 2 × 8 signed ones.
  bfdot = 0x6e40fc00,    ///< Two products of bf16 for each lane.
  bfmmla = 0x6e40ec00,   ///< 2 × 4 bf16, times the transpose of 2 × 4. It rounds as two bfdot do.
  fmlal = 0x4e20ec00,    ///< The products of the lower four f16.
  fmlal2 = 0x6e20cc00,   ///< Those of the upper four.
  bfcvtn = 0x0ea16800,   ///< Rounds one operand to bf16, into the lower half.
  bfcvtn2 = 0x4ea16800,  ///< Into the upper half, and keeps the lower.
};

// Gives each register's name, such as v7, a symbol with its number.
#define FLASHWAY_ARM_REGISTERS                                                                     \
  ".ifndef .Lflashway_v0\n"                                                                        \
  ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n" \
  ".set .Lflashway_v\\n, \\n\n.endr\n.endif\n"

template <Instruction Product>
[[gnu::always_inline]] inline float32x4_t multiply_add(float32x4_t a, float32x4_t b,
                                                       float32x4_t sum) {
  asm(FLASHWAY_ARM_REGISTERS
      ".inst %c3 + (.Lflashway_%2 << 16) + (.Lflashway_%1 << 5) + .Lflashway_%0"
      : "+w"(sum)
      : "w"(a), "w"(b), "i"(std::uint32_t{Product}));
  return sum;
}

/// The upper half of the result is 0.
[[gnu::always_inline]] inline float32x4_t to_bf16(float32x4_t numbers) {
  float32x4_t halves;
  asm(FLASHWAY_ARM_REGISTERS ".inst %c2 + (.Lflashway_%1 << 5) + .Lflashway_%0"
      : "=w"(halves)
      : "w"(numbers), "i"(std::uint32_t{bfcvtn}));
  return halves;
}

[[gnu::always_inline]] inline float32x4_t to_bf16(float32x4_t lower, float32x4_t upper) {
  float32x4_t halves = to_bf16(lower);
  asm(FLASHWAY_ARM_REGISTERS ".inst %c2 + (.Lflashway_%1 << 5) + .Lflashway_%0"
      : "+w"(halves)
      : "w"(upper), "i"(std::uint32_t{bfcvtn2}));
  return halves;
}

#undef FLASHWAY_ARM_REGISTERS

}  // namespace flashway::detail::arm

#endif
