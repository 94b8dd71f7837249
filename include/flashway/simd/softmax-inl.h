// The online softmax and its derivative, on one tile.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

// Both loops take `key_group` keys at a time. A tile has room for the rows that fill its last
// group.

/// The running maximum of one vector of lanes. Hidden logits, and the filling rows, become -inf.
HWY_INLINE Vector raise_max(const Tile& tile, Index lane, Vector max, float* column) {
  for (Index key = 0; tile.visible != nullptr && key < tile.keys; ++key) {
    float* const at = column + key * panel_lanes;
    store(hn::IfThenElse(lanes_of(tile.visible[key], lane), load(at), splat(-infinity)), at);
  }
  for (Index key = tile.keys; key % key_group != 0; ++key) {
    store(splat(-infinity), column + key * panel_lanes);
  }
  for (Index key = 0; key < tile.keys; key += key_group) {
    const float* const at = column + key * panel_lanes;
    max = hn::Max(max, hn::Max(hn::Max(load(at), load(at + panel_lanes)),
                               hn::Max(load(at + 2 * panel_lanes), load(at + 3 * panel_lanes))));
  }
  return max;
}

template <class Word>
void softmax(const Tile& whole_tile, const float* keep, SoftmaxState& state, float* logits) {
  const Tile tile = whole_tile;  // A local copy, which the stores cannot alias.
  for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
    const Vector old_max = load(state.max.data() + lane);
    // Max may drop a NaN logit, but its weight is NaN, and the sum keeps that for good.
    const Vector max = raise_max(tile, lane, old_max, logits + lane);

    Vector sum = hn::Zero(df);
    float* words = logits + lane;
    for (Index at = lane; at < tile.keys * panel_lanes; at += key_group * panel_lanes) {
      Vector weights[key_group];
      HWY_UNROLL(4)
      for (int k = 0; k < key_group; ++k)
        weights[k] = hn::Sub(load(logits + at + k * panel_lanes), max);
      exponentiate<Word::exp_degree>(weights);
      HWY_UNROLL(4)
      for (const Vector& weight : weights) sum = hn::Add(sum, weight);
      if (keep != nullptr) {
        HWY_UNROLL(4)
        for (int k = 0; k < key_group; ++k)
          weights[k] = hn::Mul(weights[k], load(keep + at + k * panel_lanes));
      }
      HWY_UNROLL(4)
      for (int k = 0; k < key_group; k += Word::size, words += panel_lanes) {
        store(Word::from(weights + k), words);
      }
    }

    const Vector rescale = exponential(hn::Sub(old_max, max));
    store(max, state.max.data() + lane);
    store(hn::MulAdd(load(state.sum.data() + lane), rescale, sum), state.sum.data() + lane);
    store(rescale, state.rescale.data() + lane);
  }
}

/// Takes the probabilities of one key in `weight`, and leaves them there after dropout. Returns the
/// gradient of the scaled products.
HWY_INLINE Vector differentiate(const Tile& tile, const GradientTiles& tiles, Index key, Index lane,
                                Vector delta, Vector& weight) {
  if (HWY_UNLIKELY(key >= tile.keys)) return weight = hn::Zero(df);
  const Index at = key * panel_lanes + lane;
  const Vector probability = weight;
  Vector d_probability = load(tiles.d_scores + at);
  if (HWY_UNLIKELY(tiles.keep != nullptr)) {
    weight = hn::Mul(weight, load(tiles.keep + at));
    d_probability = hn::Mul(d_probability, load(tiles.keep + at));
  }
  Vector d_logit = hn::Mul(probability, hn::Sub(d_probability, delta));
  Vector d_score = d_logit;
  if (HWY_UNLIKELY(tiles.cap_slope != nullptr))
    d_score = hn::Mul(d_logit, load(tiles.cap_slope + at));
  // Last, and as a selection: a hidden pair may hold anything.
  if (HWY_UNLIKELY(tile.visible != nullptr)) {
    const Lanes visible = lanes_of(tile.visible[key], lane);
    weight = hn::IfThenElseZero(visible, weight);
    d_logit = hn::IfThenElseZero(visible, d_logit);
    d_score = hn::IfThenElseZero(visible, d_score);
  }
  if (HWY_UNLIKELY(tiles.d_bias != nullptr))
    store(tiles.bias_before_cap ? d_score : d_logit, tiles.d_bias + at);
  return d_score;
}

/// Stores concatenate(row, next row) into those two rows of a tile that is paired along the lanes.
HWY_INLINE void store_lane_pairs(Vector halves, Index key, Index lane, float* tile) {
  const hn::Half<Floats> half;
  float* const at = tile + key * panel_lanes + lane / 2;
  hn::Store(hn::LowerHalf(half, halves), half, at);
  hn::Store(hn::UpperHalf(half, halves), half, at + panel_lanes);
}

template <class Word>
void softmax_gradient(const Tile& whole_tile, const GradientState& state,
                      const GradientTiles& all_tiles) {
  const Tile tile = whole_tile;
  const GradientTiles tiles = all_tiles;
  for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
    const Vector shift = load(state.shift.data() + lane);
    const Vector log_sum = load(state.log_sum.data() + lane);
    const Vector delta = load(state.delta.data() + lane);
    for (Index first = 0; first < tile.keys; first += key_group) {
      Vector weights[key_group];
      Vector d_scores[key_group];
      HWY_UNROLL(4)
      for (int k = 0; k < key_group; ++k) {
        const Index key = std::min(first + k, tile.keys - 1);
        weights[k] =
            hn::Sub(hn::Sub(load(tiles.weights + key * panel_lanes + lane), shift), log_sum);
      }
      exponentiate<Word::exp_degree>(weights);
      HWY_UNROLL(4)
      for (int k = 0; k < key_group; ++k) {
        d_scores[k] = differentiate(tile, tiles, first + k, lane, delta, weights[k]);
      }

      HWY_UNROLL(4)
      for (int k = 0; k < key_group; k += Word::size) {
        const Index key = first + k;
        store(Word::from(d_scores + k),
              tiles.d_scores_by_keys + key / Word::size * panel_lanes + lane);
        if constexpr (Word::size == 1) {
          store(weights[k], tiles.weights + key * panel_lanes + lane);
        } else {  // In place: the pairs land on lanes that have been read.
          store_lane_pairs(Word::concatenate(weights[k], weights[k + 1]), key, lane, tiles.weights);
          store_lane_pairs(Word::concatenate(d_scores[k], d_scores[k + 1]), key, lane,
                           tiles.d_scores);
        }
      }
    }
  }
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
