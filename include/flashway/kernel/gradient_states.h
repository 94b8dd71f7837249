// What backward has to know of each query before its first tile: how to turn a logit into a weight,
// and Δ. Both mostly come from forward's results, as lse and dO · O.
#pragma once

#include <cmath>
#include <limits>

#include "flashway/kernel/backward_products.h"
#include "flashway/kernel/gradient_sums.h"
#include "flashway/kernel/running_softmax.h"

namespace flashway::detail {

/// A GradientState for each panel of a thread's current task.
class GradientStates {
 public:
  /// `tiles` is scratch that is free between tasks.
  GradientStates(const Plan& plan, Arena& arena, GradientSums& sums, TileRules& rules,
                 BackwardProducts& products, const GradientTiles& tiles)
      : plan_(plan),
        call_(plan.call),
        d_(sums.d),
        sums_(sums),
        rules_(rules),
        products_(products),
        tiles_(tiles),
        states_(arena.take<GradientState>(plan.panels)),
        recomputed_(arena.take<Recomputed>(plan.panels)) {}

  const GradientState& operator[](Index panel) const { return states_[panel]; }

  /// Packs the task's queries, and finds each one's state.
  void begin(const Task& task) {
    for (Index panel = 0; panel < task.panels(); ++panel) {
      states_[panel] = {};
      states_[panel].shift.fill(std::numeric_limits<float>::max());  // Unused lanes weigh 0.
      products_.begin(task, panel, states_[panel].delta.data());
    }
    bool any_inexact = false;
    for_each_row(task, [&](Index panel, std::size_t lane, Index /*head*/, Index row) {
      states_[panel].shift[lane] = call_.lse[row];
      any_inexact |= is_inexact(task, row);
    });
    if (any_inexact) {
      recompute_denominators(task);
      recompute_deltas(task);
    }
    if (!d_.lse.empty() || !d_.sinks.empty()) apply_d_lse_and_sinks(task);
  }

 private:
  struct Recomputed {
    RunningSoftmax softmax;
    GradientState state;  ///< With Δ = 0.
    PerLane<float> delta;
  };

  /// Whether the rounding of forward's lse and O would show in a row's gradients.
  bool is_inexact(const Task& task, Index row) const {
    const float lse = call_.lse[row];
    if (call_.has_only_some_keys || !std::isfinite(lse)) return false;
    // A large float has lost too much of the log of the sum.
    const bool large = std::abs(lse) > 256.0f;
    // The decode products round their logits differently, so these weights would not sum to 1.
    const bool decoded = forward_decodes(call_, task.sequence);
    // Where dS cancels, the rounding is what is left, and no scale shrinks it on its way into
    // dBias. It adds up along a bias that is constant over the keys, and over a wide O.
    const bool shows_in_bias = d_.bias.given() && (d_.bias.shape.keys == 1 || call_.v_dim() > 64);
    return large || decoded || shows_in_bias;
  }

  /// Takes the maximum and the sum from the keys again.
  void recompute_denominators(const Task& task) {
    for (Index panel = 0; panel < task.panels(); ++panel) recomputed_[panel].softmax.reset();
    for_each_logit_tile(task, [&](const VisibleTile& at) {
      recomputed_[at.panel_number].softmax.step(plan_.simd, at.tile, nullptr, tiles_.weights);
    });
    for_each_row(task, [&](Index panel, std::size_t lane, Index head, Index row) {
      if (!is_inexact(task, row)) return;
      Denominator total = recomputed_[panel].softmax.denominator(lane);
      total.merge(Denominator::of(call_.sinks_of(head)));
      states_[panel].shift[lane] = total.max;
      states_[panel].log_sum[lane] = std::log(total.sum);
    });
  }

  /// Δ = Σ P ∘ dP, so that dP - Δ cancels exactly where one key has all the weight. With Δ = 0, the
  /// softmax's gradient is those terms, and it leaves them as floats in the tile for dBias.
  void recompute_deltas(const Task& task) {
    for (Index panel = 0; panel < task.panels(); ++panel) {
      recomputed_[panel].state = {states_[panel].shift, states_[panel].log_sum, {}};
      recomputed_[panel].delta = {};
    }
    for_each_logit_tile(task, [&](const VisibleTile& at) {
      Recomputed& rows = recomputed_[at.panel_number];
      products_.d_weights(at, tiles_.d_scores);
      GradientTiles tiles = tiles_;
      tiles.keep = rules_.keep(at);
      plan_.simd.softmax_gradient(at.tile, rows.state, tiles);
      const Matrix all_into_one_row{rows.delta.data(), 0};
      plan_.simd.add_rows({tiles.d_bias, panel_lanes}, nullptr, at.tile.keys, at.tile.lanes,
                          all_into_one_row);
    });
    for_each_row(task, [&](Index panel, std::size_t lane, Index /*head*/, Index row) {
      if (is_inexact(task, row)) states_[panel].delta[lane] = recomputed_[panel].delta[lane];
    });
  }

  void apply_d_lse_and_sinks(const Task& task) {
    for_each_row(task, [&](Index panel, std::size_t lane, Index head, Index row) {
      GradientState& state = states_[panel];
      if (!d_.lse.empty()) state.delta[lane] -= d_.lse[row];
      if (d_.sinks.empty() || state.shift[lane] == -std::numeric_limits<float>::infinity()) return;
      // A sink is a key whose value is 0, so its dP is 0.
      const float largest = Denominator::of(call_.sinks_of(head)).max;
      const float weight = std::exp(largest - state.shift[lane] - state.log_sum[lane]);
      sums_.set_sink_term(row, -weight * state.delta[lane]);
    });
  }

  /// Calls visit(VisibleTile) for all of the task's tiles, with the logits in `tiles_.weights`.
  template <class Visit>
  void for_each_logit_tile(const Task& task, const Visit& visit) {
    for_each_key_block(plan_, task, task.keys, [&](const KeyBlock& block) {
      products_.begin_block(block.keys);
      rules_.for_each_tile(block, [&](const VisibleTile& at) {
        products_.scores(at, tiles_.weights);
        rules_.to_logits(at, tiles_.weights);
        visit(at);
      });
    });
  }

  /// Calls visit(panel number, lane, head, the row's place in lse).
  template <class Visit>
  void for_each_row(const Task& task, const Visit& visit) const {
    for (Index number = 0; number < task.panels(); ++number) {
      const Panel panel = task.panel(number);
      panel.for_each_lane([&](Index lane, Index head, Index query) {
        visit(number, to_size(lane), head,
              call_.row_index(task.sequence.batch, head, panel.queries.index + query));
      });
    }
  }

  const Plan& plan_;
  const Call& call_;
  const GradientCall& d_;
  GradientSums& sums_;
  TileRules& rules_;
  BackwardProducts& products_;
  GradientTiles tiles_;
  GradientState* states_;
  Recomputed* recomputed_;
};

}  // namespace flashway::detail
