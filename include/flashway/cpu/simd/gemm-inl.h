// The GEMM behind every matmul but decoding's, and its usual micro-kernel: broadcast a cell of A,
// and multiply-add it with a row of B into accumulators that stay in registers.
#ifndef FLASHWAY_SIMD_GEMM_INL_H
#define FLASHWAY_SIMD_GEMM_INL_H

#include <cstddef>
#include <cstdint>

#include "flashway/cpu/simd/prefetch_queue.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// C[row][column] gets Σ A(row, step) · B[step][column], summed in the order of the steps.
struct Gemm {
  Index rows;
  Index columns;  ///< Rounded up to whole vectors.
  Index steps;
  const float* a;  ///< A(row, step) is a[row · a_row + step · a_step], with a step for each part.
  Index a_row;
  Index a_step;
  const void* b;  ///< Of the cell's Word.
  Index b_pitch;
  Matrix c;
  PrefetchQueue* prefetch;  ///< May be null.
  bool accumulate = true;   ///< C += sum, or else C = scale · sum.
  float scale = 1.0f;
  const float* rescale = nullptr;  ///< For each column: C's factor before the addition.
  float* row_maxima = nullptr;     ///< For each column: raised to cover C, unless that accumulates.
  /// For a cell that streams B from memory: what to prefetch, and how far to go on with each step.
  std::uintptr_t ahead = 0;
  std::uintptr_t ahead_step = 0;
  /// For integer cells: the scales that turn their sums into floats.
  const float* column_scales = nullptr;
  const float* row_scales = nullptr;
  const std::int32_t* row_compensation = nullptr;
  const float* row_remainders = nullptr;  ///< What `row_scales` lack of their exact values.
};

/// Into the second-level cache, which can have more lines on their way than the first.
HWY_INLINE void prefetch_line(std::uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Two multiply-add units with a latency of up to 6 cycles need 12 independent sums. 6 × 4 sums, 4
// vectors of B and a cell of A fill 29 of 32 registers; 6 × 2 fill 15 of 16.
inline constexpr int tile_rows = 6;
inline constexpr int tile_vectors = vector_registers / 8;

/// How many rows or vectors the next pass takes, if `left` are to go in the fewest passes, of
/// nearly equal size.
constexpr Index next_pass(Index left, Index most) { return ceil_div(left, ceil_div(left, most)); }

template <int RowCount, int VectorCount>
HWY_INLINE void make_opaque(Vector (&sums)[RowCount][VectorCount]) {
  HWY_UNROLL(6)
  for (int r = 0; r < RowCount; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < VectorCount; ++v) sums[r][v] = opaque(sums[r][v]);
  }
}

/// Takes the sums of a tile of C, from this row and column on, to memory.
template <class Cell, int RowCount, int VectorCount>
HWY_INLINE void finish_tile(const Gemm& p, Index row, Index column,
                            Vector (&sums)[RowCount][VectorCount]) {
  [[maybe_unused]] float* c = p.c.row(row) + column;
  [[maybe_unused]] const Index pitch = p.c.pitch;
  if constexpr (Cell::has_own_epilogue) {
    Cell::finish(p, row, column, sums);
  } else if (!Cell::streams && p.accumulate && p.rescale == nullptr) {
    HWY_UNROLL(6)
    for (int r = 0; r < RowCount; ++r, c += pitch) {
      HWY_UNROLL(4)
      for (int v = 0; v < VectorCount; ++v)
        store(hn::Add(load(c + v * vector_lanes), sums[r][v]), c + v * vector_lanes);
    }
  } else if (!Cell::streams && p.accumulate) {
    Vector factors[VectorCount];
    HWY_UNROLL(4)
    for (int v = 0; v < VectorCount; ++v) {
      factors[v] = load(p.rescale + column + v * vector_lanes);
    }
    HWY_UNROLL(6)
    for (int r = 0; r < RowCount; ++r, c += pitch) {
      HWY_UNROLL(4)
      for (int v = 0; v < VectorCount; ++v) {
        store(hn::MulAdd(load(c + v * vector_lanes), factors[v], sums[r][v]), c + v * vector_lanes);
      }
    }
  } else {
    const Vector scale = splat(p.scale);
    float* const row_maxima = Cell::streams ? nullptr : p.row_maxima;
    HWY_UNROLL(4)
    for (int v = 0; v < VectorCount; ++v) {
      HWY_UNROLL(6)
      for (int r = 0; r < RowCount; ++r) {
        sums[r][v] = hn::Mul(Cell::as_float(sums[r][v]), scale);
        store(sums[r][v], c + r * pitch + v * vector_lanes);
      }
      if (row_maxima == nullptr) continue;
      Vector row_max = load(row_maxima + column + v * vector_lanes);
      HWY_UNROLL(6)
      for (int r = 0; r < RowCount; ++r) row_max = hn::Max(row_max, sums[r][v]);
      store(row_max, row_maxima + column + v * vector_lanes);
    }
  }
}

/// Not inlined: in a loop, g++ hoists the epilogue's values into registers that the sums need.
template <class Cell, int RowCount, int VectorCount>
HWY_NOINLINE void register_tile(const Gemm& p, Index row, Index column) {
  Vector sums[RowCount][VectorCount];
  HWY_UNROLL(6)
  for (int r = 0; r < RowCount; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < VectorCount; ++v) sums[r][v] = hn::Zero(df);
  }

  const float* a = p.a + row * p.a_row;
  const auto* b = static_cast<const typename Cell::Word*>(p.b) + column;
  [[maybe_unused]] std::uintptr_t ahead = p.ahead;
  Index steps = p.steps;
  do {
    if constexpr (Cell::streams) {
      HWY_UNROLL(4)
      for (std::size_t byte = 0; byte < VectorCount * vector_lanes * sizeof(*b); byte += 64)
        prefetch_line(ahead + byte);
      ahead += p.ahead_step;
    }
    HWY_UNROLL(2)
    for (int part = 0; part < Cell::parts; ++part, a += p.a_step) {
      Vector b_row[VectorCount];
      HWY_UNROLL(4)
      for (int v = 0; v < VectorCount; ++v) b_row[v] = Cell::part_of(b + v * vector_lanes, part);
      HWY_UNROLL(6)
      for (int r = 0; r < RowCount; ++r) {
        const Vector a_cell = splat_factor(a[r * p.a_row]);
        HWY_UNROLL(4)
        for (int v = 0; v < VectorCount; ++v) {
          sums[r][v] = Cell::multiply_add(a_cell, b_row[v], sums[r][v]);
        }
      }
    }
    b += p.b_pitch;
  } while (--steps > 0);
  if constexpr (Cell::needs_barrier) make_opaque(sums);
  finish_tile<Cell>(p, row, column, sums);
}

/// Calls visit<RowCount>(first row) for the tiles that cover C's rows, and prefetches between them.
template <class Visit>
HWY_INLINE void for_each_row_tile(const Gemm& p, const Visit& visit) {
  Index row = 0;
  // A last tile of 2 rows would leave the units waiting: end with 4 + 4 instead of 6 + 2.
  for (; p.rows - row >= tile_rows && p.rows - row != 8; row += tile_rows) {
    if (p.prefetch != nullptr) p.prefetch->burst();
    visit.template operator()<tile_rows>(row);
  }
  for (; p.rows - row >= 4; row += 4) {
    if (p.prefetch != nullptr) p.prefetch->burst();
    visit.template operator()<4>(row);
  }
  for (; row < p.rows; ++row) visit.template operator()<1>(row);
}

/// All rows of C, in `vectors` vectors of its columns.
template <class Cell, int VectorCount = tile_vectors>
HWY_INLINE void column_strip(const Gemm& p, Index column, Index vectors) {
  if constexpr (VectorCount > 1) {
    if (vectors < VectorCount) return column_strip<Cell, VectorCount - 1>(p, column, vectors);
  }
  for_each_row_tile(p, [&]<int RowCount>(Index row) HWY_ATTR {
    register_tile<Cell, RowCount, VectorCount>(p, row, column);
  });
}

/// Calls visit(first column, vectors) for strips of nearly equal width: 5 vectors are 3 + 2, not
/// 4 + 1.
template <class Visit>
HWY_INLINE void for_each_strip(const Gemm& gemm, const Visit& visit) {
  const Index all = ceil_div(gemm.columns, vector_lanes);
  for (Index done = 0; done < all;) {
    const Index vectors = next_pass(all - done, tile_vectors);
    visit(done * vector_lanes, vectors);
    done += vectors;
  }
}

struct BroadcastKernel {
  template <class Cell>
  static HWY_NOINLINE void run(const Gemm& gemm) {
    for_each_strip(gemm, [&](Index column, Index vectors)
                             HWY_ATTR { column_strip<Cell>(gemm, column, vectors); });
  }
};

/// A cell names the kernel that multiplies it, so a new instruction brings its own loops.
template <class Cell>
HWY_INLINE void run_gemm(const Gemm& gemm) {
  Cell::Kernel::template run<Cell>(gemm);
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_GEMM_INL_H
#include "flashway/cpu/simd/gemm-inl.h"
#endif
#endif
