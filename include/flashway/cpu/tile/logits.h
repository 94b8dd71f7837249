// The options that act on a tile, pair by pair. Forward, decode and backward all go through here,
// so these options combine freely in each.
#pragma once

#include <algorithm>
#include <limits>

#include "flashway/cpu/tile/visibility.h"

namespace flashway::detail {

class Logits {
 public:
  /// Only backward needs the derivatives.
  Logits(const Plan& plan, Arena& arena, bool keeps_derivatives = false)
      : plan_(plan),
        options_(plan.call.options),
        lanes_(arena.take<LaneOptions>(has_alibi() || has_dropout() ? plan.panels : 0)),
        keep_(arena.tile(has_dropout() ? plan.key_block : 0)),
        cap_derivative_(arena.tile(keeps_derivatives && has_cap() ? plan.key_block : 0)),
        score_derivative_(
            arena.tile(keeps_derivatives && options_.score != nullptr ? plan.key_block : 0)) {}

  void begin(const Task& task) {
    sequence_ = task.sequence.number;
    for (Index number = 0; lanes_ != nullptr && number < task.panels(); ++number) {
      describe(task, task.panel(number), lanes_[number]);
    }
  }

  /// Turns scaled products into logits: bias, soft cap, ALiBi and the score function. Returns
  /// whether there was any.
  bool apply_options(const VisibleTile& at, float* scores) const {
    const bool built_in = at.bias != nullptr || has_cap() || has_alibi();
    if (!built_in && options_.score == nullptr) return false;
    at.for_each_run([&](const VisibleTile& run, Index start) {
      if (built_in) apply_built_in(run, scores + start, from(cap_derivative_, start));
      if (options_.score == nullptr) return;
      apply_score_function(run, scores + start, from(score_derivative_, start));
      if (score_derivative_ != nullptr && cap_derivative_ != nullptr)
        plan_.simd.multiply_tile(run.tile, score_derivative_ + start, cap_derivative_ + start);
    });
    return true;
  }

  /// The derivative of the last tile's logits by the scaled products; null if it is 1.
  const float* derivative() const {
    return cap_derivative_ != nullptr ? cap_derivative_ : score_derivative_;
  }
  /// The derivative of those logits by the bias, without bias_factor().
  const float* bias_derivative() const {
    return bias_before_cap() ? derivative() : score_derivative_;
  }

  /// Returns dropout's factor for each pair, or null without dropout.
  const float* draw_dropout(const VisibleTile& at) {
    if (!has_dropout()) return nullptr;
    at.for_each_run([&](const VisibleTile& run, Index start) {
      plan_.simd.draw_dropout(run.tile, lanes_[at.panel_number].tags, run.keys.position,
                              options_.dropout.rate, keep_ + start);
    });
    return keep_;
  }

  float bias_factor() const {
    return options_.bias_order == BiasOrder::before_scale ? plan_.scale : 1.0f;
  }

 private:
  struct LaneOptions {
    DropoutTags tags;
    PerLane<float> slopes;
    PerLane<float> steps;
  };

  bool has_cap() const { return options_.soft_cap > 0; }
  bool bias_before_cap() const { return options_.bias_order != BiasOrder::after_cap; }
  bool has_alibi() const { return !options_.alibi_slopes.empty(); }
  bool has_dropout() const { return options_.dropout.rate > 0; }

  static float* from(float* tile, Index start) { return tile != nullptr ? tile + start : nullptr; }

  // NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes the derivative.
  void apply_built_in(const VisibleTile& at, float* scores, float* derivative) const {
    LogitOptions options{.bias = at.bias,
                         .bias_factor = bias_factor(),
                         .bias_before_cap = bias_before_cap(),
                         .soft_cap = options_.soft_cap,
                         .cap_derivative = derivative};
    if (has_alibi()) {
      options.alibi_slopes = lanes_[at.panel_number].slopes.data();
      options.query_steps = lanes_[at.panel_number].steps.data();
      options.first_distance = at.panel.queries.position - at.keys.position;
    }
    plan_.simd.apply_options(at.tile, options, scores);
  }

  void apply_score_function(const VisibleTile& at, float* scores, float* derivative) const {
    const ScoreLoop& loop = *Access::state(*options_.score).loop;
    // The function's -inf weighs 0, even for a whole row. One from an infinite input must not.
    constexpr float infinity = std::numeric_limits<float>::infinity();
    if (plan_.simd.any_at_most(at.tile, scores, -infinity)) {
      std::replace(scores, scores + at.keys.count * panel_lanes, -infinity,
                   std::numeric_limits<float>::quiet_NaN());
    }
    const Tokens& queries = at.panel.queries;
    Index lane = 0;
    for (Index head = at.panel.heads.begin; head < at.panel.heads.end;
         ++head, lane += queries.count) {
      loop.apply(
          {scores + lane, from(derivative, lane), panel_lanes, sequence_, head, queries, at.keys},
          plan_.simd.vector_lanes);
    }
    if (derivative == nullptr) return;
    // The lanes that fill the last vector weigh 0, which a stale NaN would undo.
    for (Index key = 0; lane % widest_vector != 0 && key < at.keys.count; ++key) {
      std::fill_n(derivative + key * panel_lanes + lane, round_up(lane, widest_vector) - lane,
                  0.0f);
    }
  }

  void describe(const Task& task, const Panel& panel, LaneOptions& lanes) const {
    lanes = {};
    panel.for_each_lane([&](Index lane, Index head, Index query) {
      const std::uint64_t tag =
          plan_.call.dropout_tag(task.sequence.number, head, panel.queries.position + query);
      lanes.tags.low[to_size(lane)] = static_cast<std::uint32_t>(tag);
      lanes.tags.high[to_size(lane)] = static_cast<std::uint32_t>(tag >> 32);
      lanes.slopes[to_size(lane)] = plan_.call.alibi_slope(task.sequence.number, head);
      lanes.steps[to_size(lane)] = static_cast<float>(query);
    });
  }

  const Plan& plan_;
  const Options& options_;
  LaneOptions* lanes_;
  float* keep_;
  float* cap_derivative_;  ///< With a score function, times that function's derivative.
  float* score_derivative_;
  Index sequence_ = 0;
};

}  // namespace flashway::detail
