// One panel's online softmax, from its first tile to its denominators.
#pragma once

#include <cmath>
#include <limits>

#include "flashway/cpu/simd/routines.h"
#include "flashway/cpu/tile/denominator.h"
#include "flashway/mask/concept.h"

namespace flashway::detail {

/// Beside one strong key, a float sum drops each tile that weighs less than its last bit, and a
/// long row has thousands. So after this many tiles, the sums move into doubles and start again.
inline constexpr Index tiles_between_settling = 32;

class RunningSoftmax {
 public:
  void reset() {
    state_.max.fill(Denominator().max);
    state_.sum.fill(0.0f);
    state_.rounding.fill(0.0f);
    saw_a_key_ = 0;
    tiles_ = 0;
    settlings_ = 0;
  }

  /// The state for one more tile, which is then to go through `raise_max` and `weigh`.
  SoftmaxState& state_for(const Tile& tile) {
    if (tile.visible == nullptr) saw_a_key_ = all_bits;
    for (Index key = 0; key < tile.keys && saw_a_key_ != all_bits; ++key) {
      saw_a_key_ |= tile.visible[key];
    }
    ++tiles_;
    return state_;
  }

  /// Takes a tile into the denominators alone, and overwrites its logits.
  void add(const Routines& simd, const Tile& tile, float* logits) {
    SoftmaxState& state = state_for(tile);
    simd.raise_max(tile, nullptr, state, logits);
    simd.weigh(tile, nullptr, state, logits);
    if (is_due_to_settle()) settle(tile.lanes);
  }

  bool is_due_to_settle() const { return tiles_ == tiles_between_settling; }
  Index settlings() const { return settlings_; }

  /// Returns each lane's factor for what was settled before.
  PerLane<double> settle(Index lanes) {
    PerLane<double> factors{};
    for (std::size_t lane = 0; lane < to_size(lanes); ++lane) {
      if (settlings_ > 0) factors[lane] = settled_factor(lane);
      settled_sum_[lane] = sum(lane);
    }
    settled_max_ = state_.max;
    state_.sum.fill(0.0f);
    tiles_ = 0;
    ++settlings_;
    return factors;
  }

  Denominator denominator(std::size_t lane) const {
    return {state_.max[lane], static_cast<float>(sum(lane)), state_.rounding[lane],
            static_cast<std::uint32_t>(saw_a_key_ >> lane & 1)};
  }

  PerLane<Denominator> denominators(Index lanes) const {
    PerLane<Denominator> all;
    for (std::size_t lane = 0; lane < to_size(lanes); ++lane) all[lane] = denominator(lane);
    return all;
  }

 private:
  double settled_factor(std::size_t lane) const {
    return std::exp(double{settled_max_[lane]} - state_.max[lane]);
  }

  double sum(std::size_t lane) const {
    return state_.sum[lane] + (settlings_ > 0 ? settled_sum_[lane] * settled_factor(lane) : 0);
  }

  SoftmaxState state_;
  std::uint64_t saw_a_key_;
  Index tiles_;  ///< Since the last settling.
  Index settlings_;
  PerLane<float> settled_max_;
  PerLane<double> settled_sum_;
};

}  // namespace flashway::detail
