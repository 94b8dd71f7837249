// The options that act on a tile, pair by pair. Forward, decode and backward all go through here,
// which is why every option works with every other.
#pragma once

#include "flashway/cpu/tile/visibility.h"

namespace flashway::detail {

class Logits {
 public:
  Logits(const Plan& plan, Arena& arena)
      : plan_(plan),
        options_(plan.call.options),
        lanes_(arena.take<LaneOptions>(has_alibi() || has_dropout() ? plan.panels : 0)),
        keep_(arena.tile(has_dropout() ? plan.key_block : 0)) {}

  void begin(const Task& task) {
    for (Index number = 0; lanes_ != nullptr && number < task.panels(); ++number) {
      describe(task, task.panel(number), lanes_[number]);
    }
  }

  /// Turns scaled products into logits: bias, soft cap and ALiBi. If there is a `cap_slope`, that
  /// tile gets the cap's derivative.
  void apply_options(const VisibleTile& at, float* scores, float* cap_slope = nullptr) const {
    if (at.bias == nullptr && !has_cap() && !has_alibi()) return;
    LogitOptions options{.bias = at.bias,
                         .bias_factor = bias_factor(),
                         .bias_before_cap = bias_before_cap(),
                         .soft_cap = options_.soft_cap};
    options.cap_slope = cap_slope;
    if (has_alibi()) {
      options.alibi_slopes = lanes_[at.panel_number].slopes.data();
      options.query_steps = lanes_[at.panel_number].steps.data();
      options.first_distance = at.panel.queries.position - at.keys.position;
    }
    plan_.simd.apply_options(at.tile, options, scores);
  }

  /// Returns dropout's factor for each pair, or null without dropout.
  const float* draw_dropout(const VisibleTile& at) {
    if (!has_dropout()) return nullptr;
    plan_.simd.draw_dropout(at.tile, lanes_[at.panel_number].tags, at.keys.position,
                            options_.dropout.rate, keep_);
    return keep_;
  }

  bool has_cap() const { return options_.soft_cap > 0; }
  bool bias_before_cap() const { return options_.bias_order != BiasOrder::after_cap; }
  float bias_factor() const {
    return options_.bias_order == BiasOrder::before_scale ? plan_.scale : 1.0f;
  }

 private:
  struct LaneOptions {
    DropoutTags tags;
    PerLane<float> slopes;
    PerLane<float> steps;
  };

  bool has_alibi() const { return !options_.alibi_slopes.empty(); }
  bool has_dropout() const { return options_.dropout.rate > 0; }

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
};

}  // namespace flashway::detail
