// The online softmax and its derivative, on one tile.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// The running maximum of one vector of lanes. Hidden logits become -inf on the way.
HWY_INLINE Vector raise_max(const Tile& tile, Index lane, Vector max, float* column) {
  if (tile.visible != nullptr) {
    for (Index key = 0; key < tile.keys; ++key) {
      float* const at = column + key * panel_lanes;
      const Vector logit =
          hn::IfThenElse(lanes_of(tile.visible[key], lane), load(at), splat(-infinity));
      store(logit, at);
      max = hn::Max(max, logit);
    }
    return max;
  }
  Vector other = load(column + (tile.keys - 1) * panel_lanes);  // Two chains hide the latency.
  for (Index key = 0; key + 1 < tile.keys; key += 2) {
    max = hn::Max(max, load(column + key * panel_lanes));
    other = hn::Max(other, load(column + (key + 1) * panel_lanes));
  }
  return hn::Max(max, other);
}

/// Max may drop a NaN logit, but its weight is NaN, and the sum keeps that for good.
template <class Word>
HWY_INLINE Vector weigh(const float* logits, const float* keep, Index at, Vector max, Vector& sum) {
  const Vector weight = exponential<Word::exp_degree>(hn::Sub(load(logits + at), max));
  sum = hn::Add(sum, weight);
  return keep != nullptr ? hn::Mul(weight, load(keep + at)) : weight;
}

template <class Word>
void softmax(const Tile& whole_tile, const float* keep, SoftmaxState& state, float* logits) {
  const Tile tile = whole_tile;  // A local copy, which the stores cannot alias.
  for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
    const Vector old_max = load(state.max.data() + lane);
    const Vector max = raise_max(tile, lane, old_max, logits + lane);

    Vector sum = hn::Zero(df);
    for (Index key = 0; key < tile.keys; key += Word::size) {
      const Index at = key * panel_lanes + lane;
      Vector word = weigh<Word>(logits, keep, at, max, sum);
      if constexpr (Word::size == 2) {
        const Vector next = key + 1 < tile.keys
                                ? weigh<Word>(logits, keep, at + panel_lanes, max, sum)
                                : hn::Zero(df);
        word = Word::interleave(Word::concatenate(word, next));
      }
      store(word, logits + key / Word::size * panel_lanes + lane);
    }

    const Vector rescale = exponential<5>(hn::Sub(old_max, max));
    store(max, state.max.data() + lane);
    store(hn::MulAdd(load(state.sum.data() + lane), rescale, sum), state.sum.data() + lane);
    store(rescale, state.rescale.data() + lane);
  }
}

/// One vector of GradientState.
struct LaneGradientState {
  Vector shift;
  Vector log_sum;
  Vector delta;
};

template <class Word>
HWY_INLINE void differentiate(const Tile& tile, const LaneGradientState& state,
                              const GradientTiles& tiles, Index key, Index lane, Vector& weight,
                              Vector& d_score) {
  const Index at = key * panel_lanes + lane;
  const Vector probability = exponential<Word::exp_degree>(
      hn::Sub(hn::Sub(load(tiles.weights + at), state.shift), state.log_sum));
  Vector d_probability = load(tiles.d_scores + at);
  weight = probability;
  if (tiles.keep != nullptr) {
    weight = hn::Mul(weight, load(tiles.keep + at));
    d_probability = hn::Mul(d_probability, load(tiles.keep + at));
  }
  Vector d_logit = hn::Mul(probability, hn::Sub(d_probability, state.delta));
  d_score = tiles.cap_slope != nullptr ? hn::Mul(d_logit, load(tiles.cap_slope + at)) : d_logit;
  if (tile.visible != nullptr) {  // Last, and as a selection: a hidden pair may hold anything.
    const Lanes visible = lanes_of(tile.visible[key], lane);
    weight = hn::IfThenElseZero(visible, weight);
    d_logit = hn::IfThenElseZero(visible, d_logit);
    d_score = hn::IfThenElseZero(visible, d_score);
  }
  if (tiles.d_bias != nullptr) store(tiles.bias_before_cap ? d_score : d_logit, tiles.d_bias + at);
}

/// Stores concatenate(row, next row) into those two rows of a tile that is paired along the lanes.
template <class Word>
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
    const LaneGradientState lanes{load(state.shift.data() + lane),
                                  load(state.log_sum.data() + lane),
                                  load(state.delta.data() + lane)};
    for (Index key = 0; key < tile.keys; key += Word::size) {
      Vector weight;
      Vector d_score;
      differentiate<Word>(tile, lanes, tiles, key, lane, weight, d_score);
      if constexpr (Word::size == 1) {
        store(weight, tiles.weights + key * panel_lanes + lane);
        store(d_score, tiles.d_scores + key * panel_lanes + lane);
      } else {
        Vector next_weight = hn::Zero(df);
        Vector next_d_score = hn::Zero(df);
        if (key + 1 < tile.keys) {
          differentiate<Word>(tile, lanes, tiles, key + 1, lane, next_weight, next_d_score);
        }
        // In place: the pairs land on lanes that have been read.
        const Vector d_scores = Word::concatenate(d_score, next_d_score);
        store_lane_pairs<Word>(Word::concatenate(weight, next_weight), key, lane, tiles.weights);
        store_lane_pairs<Word>(d_scores, key, lane, tiles.d_scores);
        store(Word::interleave(d_scores), tiles.d_scores_by_keys + key / 2 * panel_lanes + lane);
      }
    }
  }
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
