// The GEMM on Arm's products of 2 × 2 matrices, which do twice the work of its dot products.
//
// An operand is a *square* of cells: two steps of one row of A and then of the next, or of one
// column of B and then of the next. The sums have the bits that the broadcasting kernel gives.
#if defined(__aarch64__) && !defined(FLASHWAY_SIMD_SQUARE_GEMM_INL_H)
#define FLASHWAY_SIMD_SQUARE_GEMM_INL_H

#include "flashway/cpu/simd/gemm-inl.h"
#include "flashway/cpu/simd/targets.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// The squares of a strip of B, which all its tiles share. They take 32 KiB of the stack.
struct StripOfSquares {
  static constexpr Index most_steps = 512;

  alignas(64) float cells[most_steps * tile_vectors * vector_lanes];

  template <int VectorCount>
  HWY_INLINE void pack(const Gemm& p, Index column) {
    const float* b = static_cast<const float*>(p.b) + column;
    const Index pitch = p.b_pitch;
    float* to = cells;
    for (Index pairs = p.steps / 2; pairs > 0; --pairs, b += 2 * pitch) {
      HWY_UNROLL(4)
      for (int v = 0; v < VectorCount; ++v, to += 2 * vector_lanes) {
        const Vector first = load_unaligned(b + v * vector_lanes);
        const Vector second = load_unaligned(b + pitch + v * vector_lanes);
        store(hn::InterleaveLower(df, first, second), to);
        store(hn::InterleaveUpper(df, first, second), to + vector_lanes);
      }
    }
  }
};

/// `StepsAreAdjacent` says that A is stored by rows, and not by steps.
template <bool StepsAreAdjacent>
HWY_INLINE Vector square_of_rows(const float* a, Index pitch) {
  const auto two_cells = [](const float* cells) HWY_ATTR {
    return hn::ResizeBitCast(df, hn::LoadU(hn::Half<Floats>(), cells));
  };
  if constexpr (StepsAreAdjacent)
    return hn::ConcatLowerLower(df, two_cells(a + pitch), two_cells(a));
  return hn::InterleaveLower(df, two_cells(a), two_cells(a + pitch));
}

template <class Cell, bool StepsAreAdjacent, int RowCount, int VectorCount>
HWY_NOINLINE void tile_of_squares(const Gemm& p, const float* b, Index row, Index column) {
  Vector squares[RowCount / 2][2 * VectorCount];
  HWY_UNROLL(24)
  for (int n = 0; n < RowCount * VectorCount; ++n)
    squares[n / (2 * VectorCount)][n % (2 * VectorCount)] = hn::Zero(df);

  const Index a_row = StepsAreAdjacent ? p.a_row : 1;
  const Index a_step = StepsAreAdjacent ? 1 : p.a_step;
  const float* a = p.a + row * a_row;
  for (Index pairs = p.steps / 2; pairs > 0; --pairs, a += 2 * a_step) {
    Vector rows[RowCount / 2];
    HWY_UNROLL(3)
    for (int r = 0; r < RowCount / 2; ++r)
      rows[r] =
          square_of_rows<StepsAreAdjacent>(a + 2 * r * a_row, StepsAreAdjacent ? a_row : a_step);
    HWY_UNROLL(8)
    for (int v = 0; v < 2 * VectorCount; ++v, b += vector_lanes) {
      const Vector columns = in_order(load(b));
      HWY_UNROLL(3)
      for (int r = 0; r < RowCount / 2; ++r)
        squares[r][v] = Vector(
            arm::multiply_add<Cell::square_product>(columns.raw, rows[r].raw, squares[r][v].raw));
    }
  }

  // A square of sums has a column's two rows side by side.
  Vector sums[RowCount][VectorCount];
  HWY_UNROLL(12)
  for (int n = 0; n < RowCount / 2 * VectorCount; ++n) {
    const Vector* const two = &squares[n / VectorCount][n % VectorCount * 2];
    sums[n / VectorCount * 2][n % VectorCount] = hn::ConcatEven(df, two[1], two[0]);
    sums[n / VectorCount * 2 + 1][n % VectorCount] = hn::ConcatOdd(df, two[1], two[0]);
  }
  if (p.steps % 2 != 0) {
    const float* const last = static_cast<const float*>(p.b) + (p.steps - 1) * p.b_pitch + column;
    HWY_UNROLL(24)
    for (int n = 0; n < RowCount * VectorCount; ++n) {
      const int r = n / VectorCount, v = n % VectorCount;
      sums[r][v] = Cell::multiply_add(splat_factor(a[r * a_row]),
                                      load_unaligned(last + v * vector_lanes), sums[r][v]);
    }
  }
  finish_tile<Cell>(p, row, column, sums);
}

/// For a Cell with a `square_product`. One of A's two strides has to be 1.
struct SquareKernel {
  template <class Cell>
  static HWY_NOINLINE void run(const Gemm& gemm) {
    if (!arm_matrices_are_faster() || gemm.steps > StripOfSquares::most_steps)
      return BroadcastKernel::run<Cell>(gemm);
    for_each_strip(
        gemm, [&](Index column, Index vectors) HWY_ATTR { strip<Cell>(gemm, column, vectors); });
  }

 private:
  template <class Cell, int VectorCount = tile_vectors>
  static HWY_INLINE void strip(const Gemm& p, Index column, Index vectors) {
    if constexpr (VectorCount > 1) {
      if (vectors < VectorCount) return strip<Cell, VectorCount - 1>(p, column, vectors);
    }
    StripOfSquares b;
    b.pack<VectorCount>(p, column);
    for_each_row_tile(p, [&]<int RowCount>(Index row) HWY_ATTR {
      if constexpr (RowCount == 1) {
        register_tile<Cell, 1, VectorCount>(p, row, column);
      } else if (p.a_step == 1) {
        tile_of_squares<Cell, true, RowCount, VectorCount>(p, b.cells, row, column);
      } else {
        tile_of_squares<Cell, false, RowCount, VectorCount>(p, b.cells, row, column);
      }
    });
  }
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_SQUARE_GEMM_INL_H
#include "flashway/cpu/simd/square_gemm-inl.h"
#endif
#endif
