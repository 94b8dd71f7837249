// What the micro-kernel multiplies, and the plainest kind: floats.
#ifndef FLASHWAY_SIMD_CELL_INL_H
#define FLASHWAY_SIMD_CELL_INL_H

#include <cstdint>

#include "flashway/cpu/simd/gemm-inl.h"
#include "flashway/cpu/simd/tensor_rows-inl.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// A *cell* type tells the micro-kernel how to multiply 32 bits of A by 32 bits of B. It has
/// `size`, the numbers in a cell; `multiply_add(a, b, sum)`; and these members, which suit a B that
/// is packed like A.
struct PlainCell {
  using Kernel = BroadcastKernel;
  using Word = float;
  static constexpr int parts = 1;
  static constexpr bool streams = false;
  static constexpr bool has_own_epilogue = false;
  /// g++ spills the sums of a product in assembly, unless a barrier parts them from the epilogue.
  static constexpr bool needs_barrier = false;

  static HWY_INLINE Vector part_of(const float* words, int /*part*/) {
    return load_unaligned(words);
  }
  static HWY_INLINE Vector as_float(Vector sum) { return sum; }
};

/// One float. The panel matmuls also need the members below from a cell: `pack` copies a tensor's
/// rows into each part of `to` that is not null, and returns where the parts lie.
struct FloatCell : PlainCell {
  using Bits = std::int32_t;
  static constexpr Index size = 1;
  static constexpr Rounding rounding = Rounding::none;
  static constexpr Bits exponent_bits = 0x7f800000;
  static constexpr int gradient_exp_degree = 5;

  static HWY_INLINE Vector rounded(Vector numbers) { return numbers; }
  static HWY_INLINE Vector from(const Vector* numbers) { return numbers[0]; }
  static HWY_INLINE Vector add_numbers(Vector cell, Vector sum) { return hn::Add(cell, sum); }

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    return hn::MulAdd(a, b, sum);
  }

  static Operand pack(ElementType type, const Rows& from, const Operand& to) {
    const Matrix both = to.by_rows.data != nullptr ? to.by_rows : to.by_channels;
    read_rows_of(type, from, both);
    return {both, both};
  }

  static float number_at(const float* cell, Index /*place*/) { return *cell; }
};

/// As Cell::pack, but evenly spaced rows of whole vectors of floats are used where they lie.
template <class Cell>
Operand in_place_or_packed(ElementType type, const Rows& from, const Operand& room) {
  if (Cell::size > 1 || type != ElementType::f32 || whole_vector_width(from) != from.width) {
    return Cell::pack(type, from, room);
  }
  const auto step = [&](Index row) { return from.starts[row] - from.starts[row - 1]; };
  for (Index row = 2; row < from.count; ++row) {
    if (step(row) != step(1)) return Cell::pack(type, from, room);
  }
  const Matrix rows{reinterpret_cast<float*>(from.starts[0]),
                    from.count > 1 ? step(1) / Index{sizeof(float)} : 0};
  return {rows, rows};
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_CELL_INL_H
#include "flashway/cpu/simd/cell-inl.h"
#endif
#endif
