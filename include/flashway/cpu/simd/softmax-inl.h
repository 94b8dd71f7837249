// The online softmax on one tile.
#ifndef FLASHWAY_SIMD_SOFTMAX_INL_H
#define FLASHWAY_SIMD_SOFTMAX_INL_H

#include <algorithm>
#include <cstdint>

#include "flashway/cpu/simd/math-inl.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

// Both loops take `key_group` keys at a time. A tile has room for the rows that fill its last
// group.

/// The running maximum of one vector of lanes. Hidden logits, and the filling rows, become -inf.
HWY_INLINE Vector column_max(const Tile& tile, const float* row_maxima, Index lane, Vector max,
                             float* column) {
  for (Index key = 0; tile.visible != nullptr && key < tile.keys; ++key) {
    float* const at = column + key * panel_lanes;
    store(hn::IfThenElse(lanes_of(tile.visible[key], lane), load(at), splat(-infinity)), at);
  }
  for (Index key = tile.keys; key % key_group != 0; ++key) {
    store(splat(-infinity), column + key * panel_lanes);
  }
  if (row_maxima != nullptr) return hn::Max(max, load(row_maxima + lane));
  for (Index key = 0; key < tile.keys; key += key_group) {
    const float* const at = column + key * panel_lanes;
    max = hn::Max(max, hn::Max(hn::Max(load(at), load(at + panel_lanes)),
                               hn::Max(load(at + 2 * panel_lanes), load(at + 3 * panel_lanes))));
  }
  return max;
}

HWY_INLINE Vector add_group(const Vector (&terms)[key_group], Vector sum) {
  return hn::Add(sum, hn::Add(hn::Add(terms[0], terms[1]), hn::Add(terms[2], terms[3])));
}

/// exp(logit - max) for one vector of lanes, and a group of keys from `logits` on.
HWY_INLINE void exponentiate_group(const float* logits, Vector max, Vector (&weights)[key_group]) {
  HWY_UNROLL(4)
  for (int k = 0; k < key_group; ++k) weights[k] = hn::Sub(load(logits + k * panel_lanes), max);
  exponentiate<5>(weights);
}

HWY_INLINE void multiply_group(const float* factors, Vector (&weights)[key_group]) {
  HWY_UNROLL(4)
  for (int k = 0; k < key_group; ++k) {
    weights[k] = hn::Mul(weights[k], load(factors + k * panel_lanes));
  }
}

HWY_INLINE void add_to(Vector terms, float* sums) { store(hn::Add(load(sums), terms), sums); }

inline void raise_max(const Tile& whole_tile, const float* row_maxima, SoftmaxState& state,
                      float* logits) {
  const Tile tile = whole_tile;  // A local copy, which the stores cannot alias.
  for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
    const Vector old_max = load(state.max.data() + lane);
    // Max may drop a NaN logit, but its weight is NaN, and the sum keeps that for good.
    const Vector max = column_max(tile, row_maxima, lane, old_max, logits + lane);
    store(max, state.max.data() + lane);
    store(exponential(hn::Sub(old_max, max)), state.rescale.data() + lane);
  }
}

/// The loops below call `meanwhile.advance()` after each group of keys, for AMX to multiply.
struct NothingMeanwhile {
  static HWY_INLINE void advance() {}
};

/// As Kernels::exp_and_sum, but it writes the weights `to` a tile of cells, paired along the keys.
template <class Cell, class Meanwhile>
HWY_INLINE void exp_and_sum_into(const Tile& whole_tile, const float* keep, SoftmaxState& state,
                                 const float* logits, float* to, Meanwhile&& meanwhile) {
  const Tile tile = whole_tile;
  for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
    const Vector max = load(state.max.data() + lane);
    Vector sum = hn::Zero(df);
    Vector rounded_sum = hn::Zero(df);
    float* cells = to + lane;
    for (Index at = lane; at < tile.keys * panel_lanes; at += key_group * panel_lanes) {
      Vector weights[key_group];
      exponentiate_group(logits + at, max, weights);
      sum = add_group(weights, sum);
      if (keep != nullptr) multiply_group(keep + at, weights);
      HWY_UNROLL(4)
      for (int k = 0; k < key_group; k += Cell::size, cells += panel_lanes) {
        const Vector cell = Cell::from(weights + k);
        if constexpr (Cell::size > 1) rounded_sum = Cell::add_numbers(cell, rounded_sum);
        store(cell, cells);
      }
      meanwhile.advance();
    }

    const Vector rescale = load(state.rescale.data() + lane);
    store(hn::MulAdd(load(state.sum.data() + lane), rescale, sum), state.sum.data() + lane);
    // A row's earlier tiles may have been rounded, even if this one is not.
    const Vector gain =
        Cell::size > 1 && keep == nullptr ? hn::Sub(rounded_sum, sum) : hn::Zero(df);
    float* const rounding = state.rounding.data() + lane;
    store(hn::MulAdd(load(rounding), rescale, gain), rounding);
  }
}

/// The same in place.
template <class Cell>
HWY_NOINLINE void exp_and_sum_as(const Tile& tile, const float* keep, SoftmaxState& state,
                                 float* logits) {
  exp_and_sum_into<Cell>(tile, keep, state, logits, logits, NothingMeanwhile());
}

inline void finish_softmax(const SoftmaxState& state, std::uint64_t must_weigh, Index lanes,
                           float* factors, float* lse) {
  for (Index lane = 0; lane < lanes; lane += vector_lanes) {
    Vector sum = load(state.sum.data() + lane);
    sum = hn::IfThenElse(hn::And(lanes_of(must_weigh, lane), hn::Eq(sum, hn::Zero(df))),
                         hn::NaN(df), sum);
    const Vector factor = hn::Div(load(state.rescale.data() + lane),
                                  hn::Add(sum, load(state.rounding.data() + lane)));
    store(hn::IfThenZeroElse(hn::Eq(sum, hn::Zero(df)), factor), factors + lane);
    store(hn::Add(load(state.max.data() + lane), logarithm(sum)), lse + lane);
  }
}

/// exp(logit - shift - log_sum) for a group of keys. Past the tile's end, its last key repeats.
template <int Degree>
HWY_INLINE void recompute_weights(Index keys, Index first, const float* column, Vector shift,
                                  Vector log_sum, Vector (&weights)[key_group]) {
  HWY_UNROLL(4)
  for (int k = 0; k < key_group; ++k) {
    const Index key = first + std::min<Index>(k, keys - first - 1);
    weights[k] = hn::Sub(hn::Sub(load(column + key * panel_lanes), shift), log_sum);
  }
  exponentiate<Degree>(weights);
}

inline void normalise(const Tile& whole_tile, const GradientState& state, float* logits) {
  const Tile tile = whole_tile;
  for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
    const Vector shift = load(state.shift.data() + lane);
    const Vector log_sum = load(state.log_sum.data() + lane);
    for (Index first = 0; first < tile.keys; first += key_group) {
      Vector weights[key_group];
      recompute_weights<5>(tile.keys, first, logits + lane, shift, log_sum, weights);
      HWY_UNROLL(4)
      for (int k = 0; k < key_group; ++k) {
        if (tile.visible != nullptr && first + k < tile.keys) {
          weights[k] = hn::IfThenElseZero(lanes_of(tile.visible[first + k], lane), weights[k]);
        }
        store(weights[k], logits + (first + k) * panel_lanes + lane);
      }
    }
  }
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_SOFTMAX_INL_H
#include "flashway/cpu/simd/softmax-inl.h"
#endif
#endif
