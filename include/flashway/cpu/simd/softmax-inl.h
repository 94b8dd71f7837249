// The online softmax and its derivative, on one tile.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

// Both loops take `key_group` keys at a time. A tile has room for the rows that fill its last
// group.

/// The running maximum of one vector of lanes. Hidden logits, and the filling rows, become -inf.
HWY_INLINE Vector column_max(const Tile& tile, const float* peaks, Index lane, Vector max,
                             float* column) {
  for (Index key = 0; tile.visible != nullptr && key < tile.keys; ++key) {
    float* const at = column + key * panel_lanes;
    store(hn::IfThenElse(lanes_of(tile.visible[key], lane), load(at), splat(-infinity)), at);
  }
  for (Index key = tile.keys; key % key_group != 0; ++key) {
    store(splat(-infinity), column + key * panel_lanes);
  }
  if (peaks != nullptr) return hn::Max(max, load(peaks + lane));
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

HWY_INLINE void add_to(Vector terms, float* sums) { store(hn::Add(load(sums), terms), sums); }

inline void raise_max(const Tile& whole_tile, const float* peaks, SoftmaxState& state,
                      float* logits) {
  const Tile tile = whole_tile;  // A local copy, which the stores cannot alias.
  for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
    const Vector old_max = load(state.max.data() + lane);
    // Max may drop a NaN logit, but its weight is NaN, and the sum keeps that for good.
    const Vector max = column_max(tile, peaks, lane, old_max, logits + lane);
    store(max, state.max.data() + lane);
    store(exponential(hn::Sub(old_max, max)), state.rescale.data() + lane);
  }
}

template <class Cell>
void weigh(const Tile& whole_tile, const float* keep, SoftmaxState& state, float* logits) {
  const Tile tile = whole_tile;
  for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
    const Vector max = load(state.max.data() + lane);
    Vector sum = hn::Zero(df);
    Vector rounded_sum = hn::Zero(df);
    float* cells = logits + lane;
    for (Index at = lane; at < tile.keys * panel_lanes; at += key_group * panel_lanes) {
      Vector weights[key_group];
      HWY_UNROLL(4)
      for (int k = 0; k < key_group; ++k)
        weights[k] = hn::Sub(load(logits + at + k * panel_lanes), max);
      exponentiate<5>(weights);
      sum = add_group(weights, sum);
      if (keep != nullptr) {
        HWY_UNROLL(4)
        for (int k = 0; k < key_group; ++k)
          weights[k] = hn::Mul(weights[k], load(keep + at + k * panel_lanes));
      }
      HWY_UNROLL(4)
      for (int k = 0; k < key_group; k += Cell::size, cells += panel_lanes) {
        const Vector cell = Cell::from(weights + k);
        if constexpr (Cell::size > 1) rounded_sum = Cell::add_numbers(cell, rounded_sum);
        store(cell, cells);
      }
    }

    const Vector rescale = load(state.rescale.data() + lane);
    store(hn::MulAdd(load(state.sum.data() + lane), rescale, sum), state.sum.data() + lane);
    if (Cell::size > 1 && keep == nullptr) {
      float* const rounding = state.rounding.data() + lane;
      store(hn::MulAdd(load(rounding), rescale, hn::Sub(rounded_sum, sum)), rounding);
    }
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

/// The softmax's derivative for one key and one vector of lanes. All are 0 for a hidden pair.
struct Derivative {
  Vector probability;
  Vector weight;  ///< After dropout.
  Vector share;   ///< The probability times the logit's slope.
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
  if (!Plain && tiles.slope != nullptr) {
    d_score = hn::Mul(d_logit, load(tiles.slope + at));
    share = hn::Mul(probability, load(tiles.slope + at));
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
    if (tiles.bias_slope != nullptr) {
      d_bias = hn::Mul(d_logit, load(tiles.bias_slope + at));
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

template <class Cell>
HWY_INLINE float* d_scores_by_keys(const GradientTiles& tiles) {
  return Cell::size == 1 ? tiles.d_scores : tiles.spare;
}

/// One vector of lanes. `Summed` says whether there are `sums` to add to.
template <class Cell, bool Summed, bool Plain>
HWY_INLINE void softmax_gradient_of(const Tile& tile, const GradientState& state,
                                    const GradientTiles& tiles, Index lane, RowSums* sums) {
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
        if (!Summed || Plain || tiles.slope == nullptr) continue;
        add_to(hn::Abs(pair.share), sums->share_sizes.data() + lane);
        total.probability = hn::Add(total.probability, pair.probability);
        total.d_logit = hn::Add(total.d_logit, pair.d_logit);
      }

      const Index at = key / Cell::size * panel_lanes + lane;
      const Vector cell = Cell::from(d_scores);
      store(cell, d_scores_by_keys<Cell>(tiles) + at);
      if (Summed && !Plain && tiles.shares != nullptr) store(Cell::from(shares), tiles.shares + at);
      if constexpr (Cell::size == 1) {
        store(weights[0], tiles.weights + at);
      } else {  // In place: the pairs land on lanes that have been read.
        rounded_d_scores = Cell::add_numbers(cell, rounded_d_scores);
        store_lane_pairs(Cell::concatenate(weights[0], weights[1]), key, lane, tiles.weights);
        store_lane_pairs(Cell::concatenate(d_scores[0], d_scores[1]), key, lane, tiles.d_scores);
      }
    }
  }

  if constexpr (Summed) {
    const bool sloped = tiles.slope != nullptr;
    add_to(sloped ? total.probability : total.share, sums->probabilities.data() + lane);
    add_to(sloped ? total.d_logit : total.d_score, sums->d_logits.data() + lane);
    add_to(total.share, sums->shares.data() + lane);
    store(total.share, sums->tile_shares.data() + lane);
    if constexpr (Cell::size > 1) {
      add_to(hn::Sub(rounded_d_scores, total.d_score), sums->rounding.data() + lane);
    }
  }
}

template <class Cell>
const float* softmax_gradient(const Tile& whole_tile, const GradientState& state,
                              const GradientTiles& all_tiles, RowSums* sums) {
  const Tile tile = whole_tile;
  const GradientTiles tiles = all_tiles;
  const bool plain = tile.visible == nullptr && tile.keys % key_group == 0 &&
                     tiles.keep == nullptr && tiles.slope == nullptr && tiles.d_bias == nullptr &&
                     tiles.shares == nullptr;
  for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
    if (plain) {
      sums != nullptr ? softmax_gradient_of<Cell, true, true>(tile, state, tiles, lane, sums)
                      : softmax_gradient_of<Cell, false, true>(tile, state, tiles, lane, sums);
    } else {
      sums != nullptr ? softmax_gradient_of<Cell, true, false>(tile, state, tiles, lane, sums)
                      : softmax_gradient_of<Cell, false, false>(tile, state, tiles, lane, sums);
    }
  }
  return d_scores_by_keys<Cell>(tiles);
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
