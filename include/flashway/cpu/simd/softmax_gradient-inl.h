// The softmax's derivative on one tile.
#ifndef FLASHWAY_SIMD_SOFTMAX_GRADIENT_INL_H
#define FLASHWAY_SIMD_SOFTMAX_GRADIENT_INL_H

#include "flashway/cpu/simd/softmax-inl.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// The softmax's derivative for one key and one vector of lanes. All are 0 for a hidden pair.
struct Derivative {
  Vector probability;
  Vector weight;  ///< After dropout.
  Vector share;   ///< The probability times the logit's derivative.
  Vector d_logit;
  Vector d_score;  ///< The gradient of the scaled product.
};

/// A `Plain` tile has only visible pairs, whole groups of keys, and no options.
template <bool Plain>
HWY_INLINE Derivative differentiate(const Tile& tile, const GradientTiles& tiles, Index key,
                                    Index lane, Vector delta, Vector probability) {
  const Vector zero = hn::Zero(df);
  if (!Plain && key >= tile.keys) return {zero, zero, zero, zero, zero};
  const Index at = key * panel_lanes + lane;
  Vector weight = probability;
  Vector d_probability = load(tiles.d_scores + at);
  if (!Plain && tiles.keep != nullptr) {
    weight = hn::Mul(weight, load(tiles.keep + at));
    d_probability = hn::Mul(d_probability, load(tiles.keep + at));
  }
  Vector d_logit = hn::Mul(probability, hn::Sub(d_probability, delta));
  Vector d_score = d_logit;
  Vector share = probability;
  if (!Plain && tiles.derivative != nullptr) {
    d_score = hn::Mul(d_logit, load(tiles.derivative + at));
    share = hn::Mul(probability, load(tiles.derivative + at));
  }
  // Last, and as a selection: a hidden pair may hold anything.
  if (!Plain && tile.visible != nullptr) {
    const Lanes visible = lanes_of(tile.visible[key], lane);
    probability = hn::IfThenElseZero(visible, probability);
    weight = hn::IfThenElseZero(visible, weight);
    share = hn::IfThenElseZero(visible, share);
    d_logit = hn::IfThenElseZero(visible, d_logit);
    d_score = hn::IfThenElseZero(visible, d_score);
  }
  if (!Plain && tiles.d_bias != nullptr) {
    Vector d_bias = d_logit;
    if (tiles.bias_derivative != nullptr) {
      d_bias = hn::Mul(d_logit, load(tiles.bias_derivative + at));
      if (tile.visible != nullptr)
        d_bias = hn::IfThenElseZero(lanes_of(tile.visible[key], lane), d_bias);
    }
    store(d_bias, tiles.d_bias + at);
  }
  return {probability, weight, share, d_logit, d_score};
}

/// Stores concatenate(row, next row) into those two rows of a tile that is paired along the lanes.
HWY_INLINE void store_lane_pairs(Vector halves, Index key, Index lane, float* tile) {
  const hn::Half<Floats> half;
  float* const at = tile + key * panel_lanes + lane / 2;
  hn::Store(hn::LowerHalf(half, halves), half, at);
  hn::Store(hn::UpperHalf(half, halves), half, at + panel_lanes);
}

/// One vector of lanes. `Summed` says whether there are `sums` to add to.
template <class Cell, bool Summed, bool Plain, class Meanwhile>
HWY_INLINE void softmax_gradient_of(const Tile& tile, const GradientState& state,
                                    const GradientTiles& tiles, Index lane, RowSums* sums,
                                    const GradientCells& to, Meanwhile& meanwhile) {
  const Vector shift = load(state.shift.data() + lane);
  const Vector log_sum = load(state.log_sum.data() + lane);
  const Vector delta = load(state.delta.data() + lane);
  Derivative total{hn::Zero(df), hn::Zero(df), hn::Zero(df), hn::Zero(df), hn::Zero(df)};
  Vector rounded_d_scores = hn::Zero(df);
  for (Index first = 0; first < tile.keys; first += key_group) {
    Vector probabilities[key_group];
    recompute_weights<Cell::gradient_exp_degree>(Plain ? first + key_group : tile.keys, first,
                                                 tiles.weights + lane, shift, log_sum,
                                                 probabilities);

    HWY_UNROLL(4)
    for (int k = 0; k < key_group; k += Cell::size) {
      const Index key = first + k;
      Vector weights[Cell::size];
      Vector shares[Cell::size];
      Vector d_scores[Cell::size];
      HWY_UNROLL(2)
      for (int i = 0; i < Cell::size; ++i) {
        const Derivative pair =
            differentiate<Plain>(tile, tiles, key + i, lane, delta, probabilities[k + i]);
        weights[i] = pair.weight;
        shares[i] = pair.share;
        d_scores[i] = pair.d_score;
        total.share = hn::Add(total.share, pair.share);
        total.d_score = hn::Add(total.d_score, pair.d_score);
        if (!Summed || Plain || tiles.derivative == nullptr) continue;
        add_to(hn::Abs(pair.share), sums->share_sizes.data() + lane);
        total.probability = hn::Add(total.probability, pair.probability);
        total.d_logit = hn::Add(total.d_logit, pair.d_logit);
      }

      const Index at = key / Cell::size * panel_lanes + lane;
      const Vector cell = Cell::from(d_scores);
      store(cell, to.d_scores_by_keys + at);
      if (Summed && !Plain && tiles.shares != nullptr) store(Cell::from(shares), tiles.shares + at);
      if constexpr (Cell::size == 1) {
        store(weights[0], to.weights + at);
      } else {  // In place, the pairs land on lanes that have been read.
        rounded_d_scores = Cell::add_numbers(cell, rounded_d_scores);
        store_lane_pairs(Cell::concatenate(weights[0], weights[1]), key, lane, to.weights);
        store_lane_pairs(Cell::concatenate(d_scores[0], d_scores[1]), key, lane, to.d_scores);
      }
    }
    meanwhile.advance();
  }

  if constexpr (Summed) {
    const bool has_derivatives = tiles.derivative != nullptr;
    add_to(has_derivatives ? total.probability : total.share, sums->probabilities.data() + lane);
    add_to(has_derivatives ? total.d_logit : total.d_score, sums->d_logits.data() + lane);
    add_to(total.share, sums->shares.data() + lane);
    store(total.share, sums->tile_shares.data() + lane);
    if constexpr (Cell::size > 1) {
      add_to(hn::Sub(rounded_d_scores, total.d_score), sums->rounding.data() + lane);
    }
  }
}

/// P = exp(logit - shift - log_sum) and dS = P ∘ (dP - Δ). `sums` may be null.
template <class Cell, class Meanwhile>
HWY_INLINE void softmax_gradient_into(const Tile& whole_tile, const GradientState& state,
                                      const GradientTiles& all_tiles, RowSums* sums,
                                      const GradientCells to, Meanwhile&& meanwhile) {
  const Tile tile = whole_tile;
  const GradientTiles tiles = all_tiles;
  const bool plain = tile.visible == nullptr && tile.keys % key_group == 0 &&
                     tiles.keep == nullptr && tiles.derivative == nullptr &&
                     tiles.d_bias == nullptr && tiles.shares == nullptr;
  for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
    if (plain) {
      sums != nullptr
          ? softmax_gradient_of<Cell, true, true>(tile, state, tiles, lane, sums, to, meanwhile)
          : softmax_gradient_of<Cell, false, true>(tile, state, tiles, lane, sums, to, meanwhile);
    } else {
      sums != nullptr
          ? softmax_gradient_of<Cell, true, false>(tile, state, tiles, lane, sums, to, meanwhile)
          : softmax_gradient_of<Cell, false, false>(tile, state, tiles, lane, sums, to, meanwhile);
    }
  }
}

/// The same in place. A float serves the sums along both axes.
template <class Cell>
HWY_NOINLINE GradientCells softmax_gradient(const Tile& tile, const GradientState& state,
                                            const GradientTiles& tiles, RowSums* sums) {
  const GradientCells cells{tiles.weights, tiles.d_scores,
                            Cell::size == 1 ? tiles.d_scores : tiles.spare};
  softmax_gradient_into<Cell>(tile, state, tiles, sums, cells, NothingMeanwhile());
  return cells;
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_SOFTMAX_GRADIENT_INL_H
#include "flashway/cpu/simd/softmax_gradient-inl.h"
#endif
#endif
