// One panel's online softmax, from its first tile to its denominators.
#pragma once

#include <cmath>
#include <limits>

#include "flashway/cpu/simd/kernels.h"
#include "flashway/cpu/tile/denominator.h"
#include "flashway/mask/concept.h"

namespace flashway::detail {

/// Beside one strong key, a float sum drops each tile that weighs less than its last bit, and a
/// long row has thousands. So after this many tiles, the sums move into doubles and start again.
inline constexpr Index tiles_between_flushes = 32;

class RunningSoftmax {
 public:
  void reset() {
    state_.max.fill(Denominator().max);
    state_.sum.fill(0.0f);
    state_.rounding.fill(0.0f);
    saw_a_key_ = 0;
    tiles_ = 0;
    flushes_ = 0;
  }

  /// The state for one more tile, which is then to go through `raise_max` and `exp_and_sum`.
  SoftmaxState& state_for(const Tile& tile) {
    if (tile.visible == nullptr) saw_a_key_ = all_bits;
    for (Index key = 0; key < tile.keys && saw_a_key_ != all_bits; ++key) {
      saw_a_key_ |= tile.visible[key];
    }
    ++tiles_;
    return state_;
  }

  /// Takes a tile into the denominators alone, and overwrites its logits.
  void add(const Kernels& simd, const Tile& tile, float* logits) {
    SoftmaxState& state = state_for(tile);
    simd.raise_max(tile, nullptr, state, logits);
    simd.exp_and_sum(tile, nullptr, state, logits);
    if (is_due_to_flush()) flush_to_double(tile.lanes);
  }

  bool is_due_to_flush() const { return tiles_ == tiles_between_flushes; }
  Index flushes() const { return flushes_; }

  /// Returns each lane's factor for what was flushed before.
  PerLane<double> flush_to_double(Index lanes) {
    PerLane<double> factors{};
    for (std::size_t lane = 0; lane < to_size(lanes); ++lane) {
      if (flushes_ > 0) factors[lane] = flushed_factor(lane);
      flushed_sum_[lane] = sum(lane);
    }
    flushed_max_ = state_.max;
    state_.sum.fill(0.0f);
    tiles_ = 0;
    ++flushes_;
    return factors;
  }

  Denominator denominator(std::size_t lane) const {
    return {state_.max[lane], static_cast<float>(sum(lane)), state_.rounding[lane],
            static_cast<std::uint32_t>(saw_a_key_ >> lane & 1)};
  }

  PanelDenominators denominators(Index lanes) const {
    PanelDenominators all{state_, saw_a_key_};
    for (Index lane = 0; flushes_ > 0 && lane < lanes; ++lane) {
      all.set(lane, denominator(to_size(lane)));
    }
    return all;
  }

 private:
  double flushed_factor(std::size_t lane) const {
    return std::exp(double{flushed_max_[lane]} - state_.max[lane]);
  }

  double sum(std::size_t lane) const {
    return state_.sum[lane] + (flushes_ > 0 ? flushed_sum_[lane] * flushed_factor(lane) : 0);
  }

  SoftmaxState state_;
  std::uint64_t saw_a_key_;
  Index tiles_;  ///< Since the last flush.
  Index flushes_;
  PerLane<float> flushed_max_;
  PerLane<double> flushed_sum_;
};

}  // namespace flashway::detail
