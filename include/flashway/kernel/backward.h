// Flash attention, backward. The weights are recomputed a tile at a time from forward's lse:
//
//   P = exp(S - lse)      dP = V dOᵀ      dS = P ∘ (dP - Δ), where Δ = dO · O - d_lse
//   dV = P dO             dK = scale · dS Q      dQ = scale · dSᵀ K
//
// As in forward, a task owns some queries and walks their keys. So dQ is its own, and it adds its
// part of dK and dV to GradientSums.
#pragma once

#include <cmath>
#include <limits>

#include "flashway/kernel/backward_products.h"
#include "flashway/kernel/entry.h"
#include "flashway/kernel/gradient_sums.h"
#include "flashway/kernel/running_softmax.h"
#include "flashway/kernel/workers.h"

namespace flashway::detail {

/// One thread's part of a backward call.
class BackwardWorker {
 public:
  using Shared = GradientSums;

  BackwardWorker(const Plan& plan, Arena& arena, GradientSums& sums)
      : plan_(plan),
        call_(plan.call),
        d_(sums.d),
        sums_(sums),
        lookahead_(plan, arena),
        rules_(plan, arena, lookahead_, /*backward=*/true),
        products_(plan, arena, sums.d),
        states_(arena.take<GradientState>(plan.panels)),
        recomputed_(arena.take<Recomputed>(plan.panels)),
        weights_(arena.tile(plan.key_block)),
        d_scores_(arena.tile(plan.key_block)),
        d_scores_by_keys_(plan.simd.per_word == 1 ? d_scores_ : arena.tile(plan.key_block)),
        d_bias_(arena.tile(plan.key_block)),
        d_bias_rows_(arena.matrix(d_.bias.given() ? panel_lanes : 0, plan.key_block)) {}

  void run(Index number) {
    const Task& task = plan_.tasks[to_size(number)];
    sums_.begin_task(number);
    begin(task);
    lookahead_.expect_task_end(task, d_.q, {&call_.q, &d_.out, &call_.out});

    const bool needs_d_scores = d_.q.given() || d_.k.given() || d_.bias.given();
    const Tokens keys = needs_d_scores || d_.v.given() ? task.keys : Tokens();
    for_each_key_block(plan_, task, keys, [&](const KeyBlock& block) {
      sums_.begin_block(number, block.keys);
      lookahead_.expect_keys(task, Lookahead::block_after(task, block.keys), {&call_.k, &call_.v});
      const bool any_visible = for_each_logit_tile(block, [&](const VisibleTile& at) {
        needs_d_scores ? products_.d_weights(at, d_scores_)
                       : zero({d_scores_, panel_lanes}, at.tile.keys);
        differentiate(at, states_[at.panel_number], d_.bias.given() ? d_bias_ : nullptr,
                      rules_.bias_before_cap());
        if (d_.v.given()) products_.add_d_values(at, weights_);
        if (d_.k.given()) products_.add_d_keys(at, d_scores_);
        if (d_.q.given()) products_.add_d_queries(at, d_scores_by_keys_);
        if (d_.bias.given()) add_d_bias(task, at);
      });
      if (any_visible)
        sums_.add_block(number, block.keys, products_.d_keys(), products_.d_values());
    });

    sums_.end_task(number, products_.key_starts());
    for (Index panel = 0; d_.q.given() && panel < task.panels(); ++panel) {
      products_.write_d_queries(panel);
    }
  }

 private:
  /// Above this size, a float lse has lost too much of the log of the sum.
  static constexpr float largest_exact_lse = 256.0f;

  struct Recomputed {
    RunningSoftmax softmax;
    GradientState state;  ///< With Δ = 0.
    PerLane<float> delta;
  };

  /// Calls visit(VisibleTile) with the tile's logits in `weights_`. Returns whether it ever did.
  template <class Visit>
  bool for_each_logit_tile(const KeyBlock& block, const Visit& visit) {
    bool packed = false;
    rules_.for_each_tile(block, [&](const VisibleTile& at) {
      if (!packed) products_.begin_block(block.keys);
      packed = true;
      products_.scores(at, weights_);
      rules_.to_logits(at, weights_);
      visit(at);
    });
    return packed;
  }

  /// From logits and dP to P and dS.
  void differentiate(const VisibleTile& at, const GradientState& state, float* d_bias,
                     bool bias_before_cap) {
    plan_.simd.softmax_gradient(at.tile, state,
                                {weights_, d_scores_, d_scores_by_keys_, rules_.keep(at),
                                 rules_.cap_slope(), d_bias, bias_before_cap});
  }

  void add_d_bias(const Task& task, const VisibleTile& at) {
    plan_.simd.transpose({d_bias_, panel_lanes}, at.tile.keys, at.tile.lanes, d_bias_rows_);
    sums_.add_bias(task, at.panel, at.keys, d_bias_rows_, rules_.bias_factor());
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

  /// Where dS cancels, what is left is the rounding of lse and O, and no scale shrinks it on its
  /// way into dBias. It adds up over the rows of a bias that is constant along the keys, and over
  /// the channels of a wide O. Such rows take neither from forward.
  bool is_inexact(float lse) const {
    constexpr Index wide = 64;
    const bool shows = d_.bias.given() && (d_.bias.shape.keys == 1 || call_.v_dim() > wide);
    return (shows || std::abs(lse) > largest_exact_lse) && std::isfinite(lse) && !d_.lse_as_given;
  }

  /// Packs the task's queries, and finds each one's GradientState.
  void begin(const Task& task) {
    rules_.begin(task);
    for (Index panel = 0; panel < task.panels(); ++panel) {
      states_[panel] = {};
      states_[panel].shift.fill(std::numeric_limits<float>::max());  // Unused lanes weigh 0.
      products_.begin(task, panel, states_[panel].delta.data());
    }
    bool any_inexact = false;
    for_each_row(task, [&](Index panel, std::size_t lane, Index /*head*/, Index row) {
      states_[panel].shift[lane] = call_.lse[row];
      any_inexact |= is_inexact(call_.lse[row]);
    });
    if (any_inexact) recompute_inexact_rows(task);

    if (d_.lse.empty() && d_.sinks.empty()) return;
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

  /// Takes the maximum and the sum from the keys again. Δ too, as Σ P ∘ dP: huge logits put nearly
  /// all weight on one key, where dP - Δ has to cancel exactly.
  void recompute_inexact_rows(const Task& task) {
    const auto for_all_tiles = [&](const auto& visit) {
      for_each_key_block(plan_, task, task.keys,
                         [&](const KeyBlock& block) { for_each_logit_tile(block, visit); });
    };
    for (Index panel = 0; panel < task.panels(); ++panel) recomputed_[panel].softmax.reset();
    for_all_tiles([&](const VisibleTile& at) {
      recomputed_[at.panel_number].softmax.step(plan_.simd, at.tile, nullptr, weights_);
    });
    for_each_row(task, [&](Index panel, std::size_t lane, Index head, Index row) {
      if (!is_inexact(call_.lse[row])) return;
      Denominator total = recomputed_[panel].softmax.denominator(lane);
      total.merge(Denominator::of(call_.sinks_of(head)));
      states_[panel].shift[lane] = total.max;
      states_[panel].log_sum[lane] = std::log(total.sum);
    });

    for (Index panel = 0; panel < task.panels(); ++panel) {
      recomputed_[panel].state = {states_[panel].shift, states_[panel].log_sum, {}};
      recomputed_[panel].delta = {};
    }
    for_all_tiles([&](const VisibleTile& at) {
      Recomputed& rows = recomputed_[at.panel_number];
      products_.d_weights(at, d_scores_);
      differentiate(at, rows.state, d_bias_, /*bias_before_cap=*/false);
      plan_.simd.add_rows({d_bias_, panel_lanes}, nullptr, at.tile.keys, at.tile.lanes,
                          {rows.delta.data(), 0});
    });
    for_each_row(task, [&](Index panel, std::size_t lane, Index /*head*/, Index row) {
      if (is_inexact(call_.lse[row])) states_[panel].delta[lane] = recomputed_[panel].delta[lane];
    });
  }

  const Plan& plan_;
  const Call& call_;
  const GradientCall& d_;
  GradientSums& sums_;
  Lookahead lookahead_;
  TileRules rules_;
  BackwardProducts products_;
  GradientState* states_;
  Recomputed* recomputed_;
  float* weights_;
  float* d_scores_;
  float* d_scores_by_keys_;
  float* d_bias_;
  Matrix d_bias_rows_;
};

FLASHWAY_ENTRY void run_backward(const Call& call, const GradientCall& d, const TileOracle& mask,
                                 const Engine& engine) {
  const WorkspaceLease workspace(call.options.workspace);
  const Plan plan = make_plan(call, mask, engine, /*backward=*/true, workspace->tasks);
  Crew<BackwardWorker> crew(plan, workspace->scratch, d);
  crew.shared().begin_call();
  crew.run();
  crew.shared().end_call();
}

}  // namespace flashway::detail
