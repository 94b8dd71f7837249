// One panel's online softmax, from its first tile to its denominators.
#pragma once

#include <limits>

#include "flashway/kernel/denominator.h"
#include "flashway/mask/concept.h"
#include "flashway/simd/routines.h"

namespace flashway::detail {

class RunningSoftmax {
 public:
  void reset() {
    state_.max.fill(Denominator().max);
    state_.sum.fill(0.0f);
    saw_a_key_ = 0;
  }

  /// Replaces a tile's logits by its weights. Returns each lane's factor for its earlier terms.
  const float* step(const Routines& simd, const Tile& tile, const float* keep, float* logits) {
    if (tile.visible == nullptr) saw_a_key_ = all_bits;
    for (Index key = 0; key < tile.keys && saw_a_key_ != all_bits; ++key) {
      saw_a_key_ |= tile.visible[key];
    }
    simd.softmax(tile, keep, state_, logits);
    return state_.rescale.data();
  }

  Denominator denominator(std::size_t lane) const {
    // Visible logits that are all -inf come from an infinite input, which must not pass for 0.
    const bool undefined = state_.sum[lane] == 0.0f && (saw_a_key_ >> lane & 1) != 0;
    return {state_.max[lane],
            undefined ? std::numeric_limits<float>::quiet_NaN() : state_.sum[lane]};
  }

  PerLane<Denominator> denominators(Index lanes) const {
    PerLane<Denominator> all;
    for (std::size_t lane = 0; lane < to_size(lanes); ++lane) all[lane] = denominator(lane);
    return all;
  }

 private:
  SoftmaxState state_;
  std::uint64_t saw_a_key_;
};

}  // namespace flashway::detail
