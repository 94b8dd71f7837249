// What the matmuls on integers have in common.
#ifndef FLASHWAY_SIMD_INTEGERS_INL_H
#define FLASHWAY_SIMD_INTEGERS_INL_H

#include <cstdint>
#include <limits>

#include "flashway/cpu/simd/targets.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/detail/os/cpu.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

inline constexpr hn::RebindToSigned<Floats> di;
inline constexpr hn::Repartition<std::int16_t, Floats> d_shorts;
inline constexpr hn::Repartition<std::int8_t, Floats> d_bytes;
inline constexpr hn::Repartition<std::uint8_t, Floats> d_unsigned_bytes;

/// Whether one instruction adds four int8 products on all CPUs of this target.
inline constexpr bool has_int8_dot = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL;

/// Whether add_int8_products() is worth having. NEON and plain AVX-512 serve CPUs with such an
/// instruction and without.
inline constexpr bool may_have_int8_dot = has_int8_dot || HWY_ARCH_ARM_A64 ||
                                          HWY_TARGET == HWY_AVX3 ||
                                          HWY_TARGET == emulates_bf16_product;

/// Whether to use add_int8_products() on this CPU. Tests that emulate bf16 matmuls use it too.
inline bool uses_int8_dot() {
  if constexpr (HWY_ARCH_ARM_A64) return uses(arm_i8mm);
  if constexpr (HWY_TARGET == HWY_AVX3) return has_avx512_vnni();
  return has_int8_dot || (may_have_int8_dot && insists_on_bf16_product);
}

/// By published port counts, NEON gains nothing from products of int16.
inline constexpr bool may_have_int16_products = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;

// Each instruction below has its operands in AT&T's order, and then in that of -masm=intel.

/// The sums are 32-bit integers in a Vector's bits.
HWY_INLINE Vector add_int8_products(Vector unsigned_bytes, Vector bytes, Vector sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  // Highway has no target for Cascade Lake's VNNI, and around the casts below g++ spills the sums.
  asm("vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+v"(sum.raw) : "v"(unsigned_bytes.raw), "v"(bytes.raw));
  return sum;
#elif HWY_ARCH_ARM_A64
  return Vector(arm::multiply_add<arm::usdot>(unsigned_bytes.raw, bytes.raw, sum.raw));
#else
  return hn::BitCast(df,
                     hn::SumOfMulQuadAccumulate(di, hn::BitCast(d_unsigned_bytes, unsigned_bytes),
                                                hn::BitCast(d_bytes, bytes), hn::BitCast(di, sum)));
#endif
}

HWY_INLINE Vector add_int16_products(hn::Vec<decltype(d_shorts)> a, hn::Vec<decltype(d_shorts)> b,
                                     Vector sum) {
  const Vector pairs = hn::BitCast(df, hn::WidenMulPairwiseAdd(di, a, b));
#if HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
  // Left to itself, g++ adds into another register, and copies each sum back.
  asm("vpaddd {%1, %0, %0|%0, %0, %1}" : "+x"(sum.raw) : "x"(pairs.raw));
  return sum;
#else
  return opaque(hn::BitCast(df, hn::Add(hn::BitCast(di, sum), hn::BitCast(di, pairs))));
#endif
}

/// The same in one instruction, for an x86 CPU that has VNNI at this width.
HWY_INLINE Vector add_int16_products_by_vnni(Vector a, Vector b, Vector sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  asm("vpdpwssd {%2, %1, %0|%0, %1, %2}" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
#elif HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
  asm("%{vex%} vpdpwssd {%2, %1, %0|%0, %1, %2}" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw));
  return sum;
#else
  return add_int16_products(hn::BitCast(d_shorts, a), hn::BitCast(d_shorts, b), sum);
#endif
}

/// Of two magnitudes. As integers, NaN and infinity are the largest.
HWY_INLINE Vector larger_size(Vector a, Vector b) {
  return hn::BitCast(df, hn::Max(hn::BitCast(di, a), hn::BitCast(di, b)));
}

/// The largest magnitude that each lane meets along a row.
HWY_INLINE Vector largest_sizes_of(const float* row, Index width) {
  Vector largest = hn::Zero(df);
  for (Index i = 0; i < width; i += vector_lanes) {
    largest = larger_size(largest, hn::Abs(load(row + i)));
  }
  return largest;
}

HWY_INLINE Vector finite_part(Vector numbers) {
  return hn::IfThenElseZero(hn::IsFinite(numbers), numbers);
}

/// A scale that is not subnormal, so that it has a reciprocal.
HWY_INLINE Vector scale_for(Vector largest, float top) {
  return hn::Max(hn::Mul(largest, splat(1 / top)), splat(std::numeric_limits<float>::min()));
}

/// Rounds a tile's weights to bytes, four keys to a cell, and carries each rounding error on to the
/// same byte of the next cell. Plain rounding would drop every faint weight beside a strong one.
/// This way the codes keep the weights' sum to two steps, and a weight of 0 still gets the code 0.
class WeightCodes {
 public:
  static HWY_INLINE Vector step_for(Vector largest) {
    return hn::Max(hn::Mul(largest, splat(1.0f / 255)), splat(int8_least_weight_step));
  }

  HWY_INLINE explicit WeightCodes(Vector step) : factor_(hn::Div(splat(1 << fraction_bits), step)) {
    for (Bits& sum : sums_) sum = hn::Set(du, 1 << (fraction_bits - 1));
  }

  /// A code is what its weight adds to the whole part of a running sum.
  HWY_INLINE Vector next_cell(const float* weights, Index pitch) {
    HWY_UNROLL(4)
    for (int k = 0; k < 4; ++k) {
      // Adding 1.5·2^23 rounds, and leaves the whole number in the lowest 22 bits.
      const Vector fixed = hn::MulAdd(load(weights + k * pitch), factor_, splat(0x1.8p23f));
      sums_[k] = hn::Add(sums_[k], hn::BitCast(du, fixed));
    }
    const auto select = [](std::uint32_t mask, Bits yes, Bits no)
                            HWY_ATTR { return hn::BitwiseIfThenElse(hn::Set(du, mask), yes, no); };
    const Bits wholes = select(0xffff,
                               select(0xff, hn::ShiftRight<fraction_bits>(sums_[0]),
                                      hn::ShiftRight<fraction_bits - 8>(sums_[1])),
                               select(0xffffff, hn::ShiftLeft<16 - fraction_bits>(sums_[2]),
                                      hn::ShiftLeft<24 - fraction_bits>(sums_[3])));
    const Bits before = wholes_;
    wholes_ = wholes;
    return hn::BitCast(df, hn::Sub(hn::BitCast(d_bytes, wholes), hn::BitCast(d_bytes, before)));
  }

 private:
  using Bits = hn::Vec<decltype(du)>;
  /// With more, the float rounding of the largest weight could take it past 255 steps.
  static constexpr int fraction_bits = 12;

  Vector factor_;
  Bits sums_[4];
  Bits wholes_ = hn::Zero(du);  ///< The lowest byte of each sum's whole part.
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_INTEGERS_INL_H
#include "flashway/cpu/simd/integers-inl.h"
#endif
#endif
