// Operations on rows of scratch.
#ifndef FLASHWAY_SIMD_ROWS_INL_H
#define FLASHWAY_SIMD_ROWS_INL_H

#include <bit>

#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

inline HWY_NOINLINE void transpose(Matrix from, Index rows, Index columns, Matrix to) {
  constexpr Index n = vector_lanes;
  for (Index row = 0; row < rows; row += n) {
    for (Index column = 0; column < columns; column += n) {
      Vector square[n];
      HWY_UNROLL(16)
      for (Index i = 0; i < n; ++i) {
        square[i] = row + i < rows ? load_unaligned(from.row(row + i) + column) : hn::Zero(df);
      }
      // A perfect shuffle rotates the bits of an element's (row, column) number by one, so log2(n)
      // of them swap the two halves of that number.
      HWY_UNROLL(4)
      for (int round = 0; round < std::countr_zero(to_size(n)); ++round) {
        Vector shuffled[n];
        HWY_UNROLL(8)
        for (Index i = 0; i < n / 2; ++i) {
          shuffled[2 * i] = hn::InterleaveWholeLower(df, square[i], square[i + n / 2]);
          shuffled[2 * i + 1] = hn::InterleaveWholeUpper(df, square[i], square[i + n / 2]);
        }
        HWY_UNROLL(16)
        for (Index i = 0; i < n; ++i) square[i] = shuffled[i];
      }
      HWY_UNROLL(16)
      for (Index i = 0; i < n; ++i) store(square[i], to.row(column + i) + row);
    }
  }
}

inline void add_rows(Matrix from, const float* factors, Index rows, Index width, Matrix to) {
  for (Index row = 0; row < rows; ++row) {
    const float factor = factors != nullptr ? factors[row] : 1.0f;
    for (Index i = 0; i < width; i += vector_lanes) {
      store(hn::MulAdd(load(from.row(row) + i), splat(factor), load(to.row(row) + i)),
            to.row(row) + i);
    }
  }
}

inline void scale_rows(Matrix rows, Index count, Index width, float factor) {
  for (Index row = 0; row < count; ++row) {
    for (Index i = 0; i < width; i += vector_lanes) {
      store(hn::Mul(load(rows.row(row) + i), splat(factor)), rows.row(row) + i);
    }
  }
}

template <Element A, Element B>
HWY_INLINE float dot_product(const A* a, const B* b, Index width) {
  Vector sum = hn::Zero(df);
  for (Index i = 0; i < width; i += vector_lanes) sum = hn::MulAdd(widen(a + i), widen(b + i), sum);
  return hn::ReduceSum(df, sum);
}

template <Element T>
HWY_INLINE float squared_norm(const T* row, Index width) {
  return dot_product(row, row, width);
}

template <Element T>
HWY_INLINE float squared_distance(const float* a, const T* b, Index width) {
  Vector sum = hn::Zero(df);
  for (Index i = 0; i < width; i += vector_lanes) {
    const Vector difference = hn::Sub(load(a + i), widen(b + i));
    sum = hn::MulAdd(difference, difference, sum);
  }
  return hn::ReduceSum(df, sum);
}

/// Adds up the 128-bit blocks of a vector.
template <class Tag>
HWY_INLINE hn::Vec<hn::Full128<float>> sum_of_blocks(Tag /*tag*/, hn::Vec<Tag> numbers) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return numbers;
  } else {
    const hn::Half<Tag> half;
    return sum_of_blocks(half, hn::Add(hn::LowerHalf(half, numbers), hn::UpperHalf(half, numbers)));
  }
}

/// The sums of four vectors' lanes, in half the instructions of four reductions.
HWY_INLINE void store_four_sums(const Vector (&of)[4], float* sums) {
  const auto folded = [](Vector a, Vector b) HWY_ATTR {
    return hn::Add(hn::InterleaveLower(df, a, b), hn::InterleaveUpper(df, a, b));
  };
  hn::StoreU(sum_of_blocks(df, folded(folded(of[0], of[2]), folded(of[1], of[3]))),
             hn::Full128<float>(), sums);
}

/// sums[i] = a[i] · b[i], with `a` rounded as an operand is. A zero in `b` adds nothing.
template <class Cell>
void dot_rows(Matrix a, Matrix b, Index rows, Index width, float* sums) {
  for (Index row = 0; row < rows; ++row) {
    Vector sum = hn::Zero(df);
    for (Index i = 0; i < width; i += vector_lanes) {
      const Vector right = load_unaligned(b.row(row) + i);
      const Vector left =
          hn::IfThenZeroElse(hn::Eq(right, hn::Zero(df)), load_unaligned(a.row(row) + i));
      sum = hn::MulAdd(Cell::rounded(left), right, sum);
    }
    sums[row] = hn::ReduceSum(df, sum);
  }
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_ROWS_INL_H
#include "flashway/cpu/simd/rows-inl.h"
#endif
#endif
