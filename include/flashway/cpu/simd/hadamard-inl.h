// The Hadamard transform of the channels, which comes before quantising. It keeps every dot
// product, and spreads an outlier channel over all, so that it no longer sets the scale alone.
#ifndef FLASHWAY_SIMD_HADAMARD_INL_H
#define FLASHWAY_SIMD_HADAMARD_INL_H

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

alignas(64) inline constexpr auto channel_signs = [] {
  std::array<float, hadamard_sign_period> signs{};
  for (Index channel = 0; float& sign : signs) sign = hadamard_sign(channel++);
  return signs;
}();

HWY_INLINE Vector signs_at(Index channel) {
  return load(&channel_signs[to_size(channel) % channel_signs.size()]);
}

/// The steps of the Hadamard transform that stay within a vector.
HWY_INLINE Vector mix_lanes(Vector numbers) {
  const auto lane = hn::Iota(du, 0);
  HWY_UNROLL(4)
  for (int step = 0; step < std::countr_zero(to_size(vector_lanes)); ++step) {
    const auto bit = hn::Set(du, 1U << step);
    const Vector sign =
        hn::IfThenElse(hn::RebindMask(df, hn::TestBit(lane, bit)), splat(-1), splat(1));
    numbers = hn::MulAdd(numbers, sign,
                         hn::TableLookupLanes(numbers, hn::IndicesFromVec(df, hn::Xor(lane, bit))));
  }
  return numbers;
}

/// The orthonormal Hadamard transform, which is its own inverse, with the signs before it, or to go
/// `back`, after it. `size` is a power of two. Each step takes all rows, so none waits for the
/// last.
inline void power_of_two_transform(Matrix rows, Index count, Index size, bool back) {
  const Vector norm = splat(1 / std::sqrt(static_cast<float>(size)));
  for (Index i = 0; i < size; i += vector_lanes) {
    const Vector factors = back ? norm : hn::Mul(norm, signs_at(i));
    for (Index row = 0; row < count; ++row) {
      store(mix_lanes(hn::Mul(load(rows.row(row) + i), factors)), rows.row(row) + i);
    }
  }
  for (Index apart = vector_lanes; apart < size; apart *= 2) {
    for (Index i = 0; i < size; i += vector_lanes) {
      for (Index row = 0; (i & apart) == 0 && row < count; ++row) {
        float* const at = rows.row(row) + i;
        const Vector first = load(at);
        const Vector second = load(at + apart);
        store(hn::Add(first, second), at);
        store(hn::Sub(first, second), at + apart);
      }
    }
  }
  for (Index i = 0; back && i < size; i += vector_lanes) {
    for (Index row = 0; row < count; ++row)
      store(hn::Mul(load(rows.row(row) + i), signs_at(i)), rows.row(row) + i);
  }
}

/// A width that is no power of two gets two transforms, which overlap.
inline void hadamard_transform(Matrix rows, Index count, Index width, bool back) {
  const auto size = static_cast<Index>(std::bit_floor(to_size(width)));
  constexpr Index batch = 16;  // Rows that stay in the first-level cache through all steps.
  for (Index row = 0; row < count; row += batch) {
    for (int turn = 0; turn < (size == width ? 1 : 2); ++turn) {
      const Index skip = (turn == 1) != back ? width - size : 0;
      power_of_two_transform({rows.row(row) + skip, rows.pitch}, std::min(batch, count - row), size,
                             back);
    }
  }
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_HADAMARD_INL_H
#include "flashway/cpu/simd/hadamard-inl.h"
#endif
#endif
