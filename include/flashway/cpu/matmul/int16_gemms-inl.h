// Attention's three shapes of matmul on 16-bit codes. No 32-bit sum can overflow.
//
// A sum over channels is at most the product of two tokens' norms. In a sum over tokens, each
// token's step is first folded into its *factor*: the weight, or dS, that multiplies it. The
// factors of one sum are then rounded with a step of their own, which is chosen so that it fits.
#ifndef FLASHWAY_MATMUL_INT16_GEMMS_INL_H
#define FLASHWAY_MATMUL_INT16_GEMMS_INL_H

#include <algorithm>
#include <cstddef>
#include <limits>

#include "flashway/cpu/matmul/int16_tokens-inl.h"
#include "flashway/cpu/simd/cell-inl.h"
#include "flashway/cpu/simd/gemm-inl.h"
#include "flashway/cpu/simd/integers-inl.h"
#include "flashway/cpu/simd/softmax-inl.h"
#include "flashway/cpu/simd/targets.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// Two int16. The sums are 32-bit integers in a Vector's bits.
template <bool HasVnni>
struct Int16Cell : PlainCell {
  static constexpr Index size = 2;
  static constexpr bool has_own_epilogue = true;

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    if constexpr (HasVnni) return add_int16_products_by_vnni(a, b, sum);
    return add_int16_products(hn::BitCast(d_shorts, a), hn::BitCast(d_shorts, b), sum);
  }

  template <std::size_t RowCount, std::size_t VectorCount>
  static HWY_INLINE void finish(const Gemm& p, Index row, Index column,
                                Vector (&sums)[RowCount][VectorCount]) {
    const Gemm own = p;  // A local copy, which the stores cannot alias.
    HWY_UNROLL(24)
    for (std::size_t n = 0; n < RowCount * VectorCount; ++n) {
      Vector& sum = sums[n / VectorCount][n % VectorCount];
      sum = hn::ConvertTo(df, hn::BitCast(di, opaque(sum)));
    }
    const auto row_step = [&](std::size_t r)
                              HWY_ATTR { return splat(own.row_scales[to_size(row) + r]); };
    HWY_UNROLL(4)
    for (std::size_t v = 0; v < VectorCount; ++v, column += vector_lanes) {
      float* c = own.c.row(row) + column;
      if (own.column_scales == nullptr) {
        // The product is rounded by itself, so the bits are the same if C joins a sum later.
        HWY_UNROLL(6)
        for (std::size_t r = 0; r < RowCount; ++r, c += own.c.pitch) {
          store(hn::Add(load(c), hn::MulAdd(sums[r][v], row_step(r), hn::Zero(df))), c);
        }
      } else if (own.accumulate) {
        const Vector steps = load(own.column_scales + column);
        const Vector rescale = own.rescale != nullptr ? load(own.rescale + column) : splat(1);
        HWY_UNROLL(6)
        for (std::size_t r = 0; r < RowCount; ++r, c += panel_lanes) {
          store(hn::MulAdd(sums[r][v], steps, hn::Mul(load(c), rescale)), c);
        }
      } else {
        const Vector steps = load(own.column_scales + column);
        Vector largest = load(own.row_maxima + column);
        HWY_UNROLL(6)
        for (std::size_t r = 0; r < RowCount; ++r, c += panel_lanes) {
          // The steps meet first, as a huge one and a tiny one may give an ordinary score.
          const Vector score = hn::Mul(sums[r][v], hn::Mul(row_step(r), steps));
          largest = hn::Max(largest, score);
          store(score, c);
        }
        store(largest, own.row_maxima + column);
      }
    }
  }
};

/// Both instructions give the same bits. AVX-512 comes here only with VNNI.
template <bool AlwaysVnni = vector_lanes == 16>
void run_int16_gemm(const Gemm& gemm) {
  if constexpr (!AlwaysVnni) {
    if (!uses_avx_vnni()) return run_gemm<Int16Cell<AlwaysVnni>>(gemm);
  }
  run_gemm<Int16Cell<true>>(gemm);
}

/// What decides the step of a sum's factors, once those have their tokens' steps folded in.
struct FactorSizes {
  Vector largest;
  Vector reach;  ///< The most that the sum could be, over 2¹⁵.

  static HWY_INLINE FactorSizes of_none() { return {hn::Zero(df), hn::Zero(df)}; }

  HWY_INLINE void add(Vector size, Vector token_reach) {
    largest = hn::Max(largest, size);
    reach = hn::MulAdd(size, token_reach, reach);
  }

  HWY_INLINE FactorSizes joined(const FactorSizes& other) const {
    return {hn::Max(largest, other.largest), hn::Add(reach, other.reach)};
  }

  /// The largest factor gets a whole code, so equal factors are exact. NaN if one is not finite.
  HWY_INLINE Vector step() const {
    const Vector tiny = splat(std::numeric_limits<float>::min());
    const Vector fitting =
        hn::Mul(hn::Div(largest, hn::Max(reach, tiny)), splat(int16_largest_reach));
    const Vector code = hn::Max(hn::Floor(hn::Min(fitting, splat(int16_largest_code))), splat(1));
    return hn::MulAdd(reach, hn::Zero(df), hn::Max(hn::Div(largest, code), tiny));
  }
};

/// Rounds one vector of lanes' folded factors in place, into cells that pair two keys. The factors
/// go on, as zeros, to a whole cell.
HWY_INLINE void round_column(float* column, Index keys, Vector step) {
  const Vector factor = hn::Div(splat(1), step);
  HWY_UNROLL(2)
  for (Index key = 0; key < keys; key += 2) {
    const float* const at = column + key * panel_lanes;
    store(pair_codes(to_codes(load(at), factor), to_codes(load(at + panel_lanes), factor)),
          column + key / 2 * panel_lanes);
  }
}

/// A tile's factors as cells, with the step of each sum.
struct Int16Factors {
  float* cells;
  float* steps;
};

/// For sums over the keys, which are those of `keys` from `skip` on. A lane has one step.
inline HWY_NOINLINE void round_over_keys(const Tile& tile, const float* factors,
                                         const Int16Tokens& keys, Index skip, Int16Factors to) {
  const Index count = tile.keys;
  const float* const steps = keys.steps + skip;
  const float* const reaches = keys.reaches + skip;
  for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
    // They take turns, so that no step waits for the last.
    FactorSizes sizes[2] = {FactorSizes::of_none(), FactorSizes::of_none()};
    for (Index first = 0; first < count; first += 2) {
      HWY_UNROLL(2)
      for (int k = 0; k < 2; ++k) {
        const Index key = first + k;
        const Index at = key * panel_lanes + lane;
        const Vector folded =
            key < count ? hn::Mul(load(factors + at), splat(steps[key])) : hn::Zero(df);
        sizes[k].add(hn::Abs(folded), splat(reaches[key]));
        store(folded, to.cells + at);
      }
    }
    const Vector step = sizes[0].joined(sizes[1]).step();
    round_column(to.cells + lane, count, step);
    store(step, to.steps + lane);
  }
}

/// For sums over the lanes, which are the tokens of `rows`. A key has one step.
inline HWY_NOINLINE void round_over_lanes(const Tile& tile, const float* factors,
                                          const Int16Tokens& rows, Int16Factors to) {
  const Index lanes = tile.lanes;
  const Int16Tokens tokens = rows;
  for (Index first = 0; first < tile.keys; first += vector_lanes) {
    const Index count = std::min(vector_lanes, tile.keys - first);
    RowPartials largest;
    RowPartials reach;
    for (Index key = 0; key < count; ++key) {
      FactorSizes sizes = FactorSizes::of_none();
      for (Index lane = 0, at = (first + key) * panel_lanes; lane < lanes; lane += vector_lanes) {
        Vector folded = hn::Mul(load(factors + at + lane), load(tokens.steps + lane));
        if (HWY_UNLIKELY(lane + vector_lanes > lanes)) {
          folded = hn::IfThenElseZero(hn::FirstN(df, to_size(lanes - lane)), folded);
        }
        sizes.add(hn::Abs(folded), load(tokens.reaches + lane));
        store(folded, to.cells + at + lane);
      }
      largest.set(key, sizes.largest);
      reach.set(key, sizes.reach);
    }
    const Vector steps = FactorSizes{largest.largest_sizes(count), reach.sums(count)}.step();
    store(steps, to.steps + first);
    alignas(64) float inverses[vector_lanes];
    store(hn::Div(splat(1), steps), inverses);
    for (Index key = 0; key < count; ++key) {
      float* const row = to.cells + (first + key) * panel_lanes;
      round_along_row(row, lanes, splat(inverses[key]), row);
    }
  }
}

/// As Kernels::exp_and_sum, but it leaves the weights as round_over_keys() would. The sum is of the
/// exact weights: a token with a tiny value may have a large weight and the code 0.
inline HWY_NOINLINE void exp_and_round(const Tile& whole_tile, const float* keep,
                                       SoftmaxState& state, const Int16Tokens& values, Index skip,
                                       Int16Factors logits) {
  const Tile tile = whole_tile;
  const float* const steps = values.steps + skip;
  const float* const reaches = values.reaches + skip;
  for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
    const Vector max = load(state.max.data() + lane);
    Vector sum = hn::Zero(df);
    FactorSizes sizes = FactorSizes::of_none();
    for (Index key = 0; key < tile.keys; key += key_group) {
      const Index at = key * panel_lanes + lane;
      Vector weights[key_group];
      exponentiate_group(logits.cells + at, max, weights);
      sum = add_group(weights, sum);
      if (keep != nullptr) multiply_group(keep + at, weights);
      HWY_UNROLL(4)
      for (int k = 0; k < key_group; ++k) {
        const Vector folded = hn::Mul(weights[k], splat(steps[key + k]));
        sizes.add(folded, splat(reaches[key + k]));
        store(folded, logits.cells + at + k * panel_lanes);
      }
    }
    float* const total = state.sum.data() + lane;
    store(hn::MulAdd(load(total), load(state.rescale.data() + lane), sum), total);
    const Vector step = sizes.step();
    round_column(logits.cells + lane, tile.keys, step);
    store(step, logits.steps + lane);
  }
}

// NOLINTBEGIN(readability-non-const-parameter): the GEMM writes them.
/// As dot() in tile_gemms-inl.h. The panel's steps include the scale.
inline void int16_dot(const Tile& tile, const Int16Tokens& keys, Index skip, Index channels,
                      const Int16Tokens& panel, float* scores, float* row_maxima) {
  run_int16_gemm({.rows = tile.keys,
                  .columns = tile.lanes,
                  .steps = ceil_div(channels, 2),
                  .a = keys.cells.by_channels.row(skip),
                  .a_row = keys.cells.by_channels.pitch,
                  .a_step = 1,
                  .b = panel.cells.by_channels.data,
                  .b_pitch = panel_lanes,
                  .c = {scores, panel_lanes},
                  .prefetch = tile.prefetch,
                  .accumulate = false,
                  .row_maxima = row_maxima,
                  .column_scales = panel.dot_steps,
                  .row_scales = keys.dot_steps + skip});
}

/// As sum_over_keys(), without the terms that are not finite.
inline void int16_sum_over_keys(const Tile& tile, Int16Factors factors, Matrix terms,
                                Index channels, const float* rescale, float* panel) {
  run_int16_gemm({.rows = channels,
                  .columns = tile.lanes,
                  .steps = ceil_div(tile.keys, 2),
                  .a = terms.data,
                  .a_row = 1,
                  .a_step = terms.pitch,
                  .b = factors.cells,
                  .b_pitch = panel_lanes,
                  .c = {panel, panel_lanes},
                  .prefetch = tile.prefetch,
                  .rescale = rescale,
                  .column_scales = factors.steps});
}
// NOLINTEND(readability-non-const-parameter)

/// As sum_over_lanes(), without the terms that are not finite.
inline void int16_sum_over_lanes(const Tile& tile, Int16Factors factors, Matrix terms,
                                 Index channels, Matrix out) {
  run_int16_gemm({.rows = tile.keys,
                  .columns = channels,
                  .steps = ceil_div(tile.lanes, 2),
                  .a = factors.cells,
                  .a_row = panel_lanes,
                  .a_step = 1,
                  .b = terms.data,
                  .b_pitch = terms.pitch,
                  .c = out,
                  .prefetch = tile.prefetch,
                  .row_scales = factors.steps});
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_INT16_GEMMS_INL_H
#include "flashway/cpu/matmul/int16_gemms-inl.h"
#endif
#endif
