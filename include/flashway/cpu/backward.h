// Flash attention, backward. The weights are recomputed a tile at a time from forward's lse:
//
//   P = exp(S - lse)      dP = V dOᵀ      dS = P ∘ (dP - Δ), where Δ = dO · O - d_lse
//   dV = P dO             dK = scale · dS Q      dQ = scale · dSᵀ K
//
// As in forward, a task owns some queries and walks their keys. So dQ is its own, and it adds its
// part of dK and dV to GradientSums.
#pragma once

#include "flashway/cpu/backward/key_sums.h"
#include "flashway/cpu/backward/products.h"
#include "flashway/cpu/backward/row_states.h"
#include "flashway/cpu/schedule/workers.h"
#include "flashway/cpu/tile/running_softmax.h"
#include "flashway/detail/entry.h"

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
        weights_(arena.tile(plan.key_block)),
        d_scores_(arena.tile(plan.key_block)),
        d_scores_by_keys_(plan.simd.per_word == 1 ? d_scores_ : arena.tile(plan.key_block)),
        d_bias_(arena.tile(plan.key_block)),
        d_bias_rows_(arena.matrix(d_.bias.given() ? panel_lanes : 0, plan.key_block)),
        shares_(arena.tile(products_.corrects_d_queries() ? plan.key_block : 0)),
        states_(plan, arena, sums.d),
        softmax_(arena.take<RunningSoftmax>(plan.panels)),
        corrections_(arena.take<PerLane<float>>(plan.panels)) {}

  void run(Index number) {
    const Task& task = plan_.tasks[to_size(number)];
    sums_.begin_task(number);
    rules_.begin(task);
    // Δ = dO · O - d_lse
    for (Index panel = 0; panel < task.panels(); ++panel) {
      products_.begin(task, panel);
      products_.d_out_dot_out(panel, states_[panel].delta);
    }
    if (states_.begin(task)) {
      recompute_lse(task);
      recompute_delta(task);
    }
    states_.zero_sums();
    lookahead_.expect_task_end(task, d_.q, {&call_.q, &d_.out, &call_.out});

    const Tokens keys = needs_d_scores() || d_.v.given() ? task.keys : Tokens();
    for_each_key_block(plan_, task, keys, [&](const KeyBlock& block) {
      // Tasks add to the shared sums in order, so begin_block and add_block may wait for others.
      sums_.begin_block(number, block.keys);
      lookahead_.expect_keys(task, Lookahead::block_after(task, block.keys), {&call_.k, &call_.v});
      bool packed = false;
      rules_.for_each_tile(block, [&](const VisibleTile& at) {
        if (!packed) products_.begin_block(block.keys);
        packed = true;
        differentiate(task, at);
      });
      if (packed) sums_.add_block(number, block.keys, products_.d_keys(), products_.d_values());
    });

    sums_.end_task(number, products_.key_starts());
    finish_queries(task);
  }

 private:
  bool needs_d_scores() const { return d_.q.given() || d_.k.given() || d_.bias.given(); }

  void differentiate(const Task& task, const VisibleTile& at) {
    // S = scale · K Qᵀ, then bias, soft cap and ALiBi.
    products_.scores(at, weights_);
    rules_.to_logits(at, weights_);
    // dP = V dOᵀ
    if (needs_d_scores()) {
      products_.d_weights(at, d_scores_);
    } else {
      zero({d_scores_, panel_lanes}, at.tile.keys);
    }
    // P = exp(S - lse) and dS = P ∘ (dP - Δ), each in place.
    RowSums& row_sums = states_.sums(at.panel_number);
    const bool corrects = products_.corrects_d_queries();
    plan_.simd.softmax_gradient(
        at.tile, states_[at.panel_number],
        {weights_, d_scores_, d_scores_by_keys_, rules_.keep(at), rules_.cap_slope(),
         d_.bias.given() ? d_bias_ : nullptr, rules_.bias_before_cap(),
         corrects && at.tile.visible != nullptr ? shares_ : nullptr},
        corrects ? &row_sums : nullptr);
    // dV += P dO, dK += dS Q and dQ += dSᵀ K. They are scaled when they are written.
    if (d_.v.given()) products_.add_d_values(at, weights_);
    if (d_.k.given()) products_.add_d_keys(at, d_scores_);
    if (d_.q.given()) products_.add_d_queries(at, d_scores_by_keys_);
    if (corrects) products_.add_weighted_keys(at, shares_, row_sums);
    if (d_.bias.given()) {
      plan_.simd.transpose({d_bias_, panel_lanes}, at.tile.keys, at.tile.lanes, d_bias_rows_);
      sums_.add_bias(task, at.panel, at.keys, d_bias_rows_, rules_.bias_factor());
    }
  }

  /// dSinks, and dQ less what a rounded O and a rounded dS have added to it.
  void finish_queries(const Task& task) {
    const bool corrects = products_.corrects_d_queries();
    states_.for_each_row([&](const TaskRow& row) {
      if (!d_.sinks.empty()) {  // A sink is a key whose dP is 0.
        const float weight = states_.weight(row, Denominator::of(call_.sinks_of(row.head)).max);
        const bool counts = call_.lse[row.index] != -std::numeric_limits<float>::infinity();
        sums_.set_sink_term(row.index, counts ? -weight * states_[row.panel].delta[row.lane] : 0);
      }
      if (!corrects) return;
      const RowSums& sums = states_.sums(row.panel);
      const float error =
          states_.delta_error(row) + sums.rounding[row.lane] / sums.shares[row.lane];
      corrections_[row.panel][row.lane] = std::isfinite(error) ? -error : 0;
      if (!d_.delta_errors.empty()) d_.delta_errors[row.index] = states_.sum_of_d_logits(row);
    });
    for (Index panel = 0; d_.q.given() && panel < task.panels(); ++panel) {
      products_.write_d_queries(panel, corrections_[panel]);
    }
  }

  /// For rows whose lse is inexact: the maximum and the sum, from the keys again.
  void recompute_lse(const Task& task) {
    for (Index panel = 0; panel < task.panels(); ++panel) softmax_[panel].reset();
    for_each_tile_of_logits(task, [&](const VisibleTile& at) {
      RunningSoftmax& softmax = softmax_[at.panel_number];
      softmax.step(plan_.simd, at.tile, nullptr, weights_);
      if (softmax.is_due_to_settle()) softmax.settle(at.tile.lanes);
    });
    states_.for_each_row([&](const TaskRow& row) {
      if (!states_.is_inexact(row)) return;
      states_.set_denominator(row, softmax_[row.panel].denominator(row.lane));
    });
  }

  /// For the same rows: Δ = Σ P ∘ dP, so that dP - Δ cancels where one key has all the weight.
  void recompute_delta(const Task& task) {
    states_.zero_sums();
    for_each_tile_of_logits(task, [&](const VisibleTile& at) {
      products_.d_weights(at, d_scores_);
      plan_.simd.softmax_gradient(at.tile, states_[at.panel_number],
                                  {weights_, d_scores_, d_scores_by_keys_, rules_.keep(at)},
                                  &states_.sums(at.panel_number));
    });
    states_.for_each_row([&](const TaskRow& row) {
      if (states_.is_inexact(row)) states_[row.panel].delta[row.lane] += states_.delta_error(row);
    });
  }

  /// Calls visit(VisibleTile) for all of the task's tiles, with the logits in `weights_`.
  template <class Visit>
  void for_each_tile_of_logits(const Task& task, const Visit& visit) {
    for_each_key_block(plan_, task, task.keys, [&](const KeyBlock& block) {
      products_.begin_block(block.keys);
      rules_.for_each_tile(block, [&](const VisibleTile& at) {
        products_.scores(at, weights_);
        rules_.to_logits(at, weights_);
        visit(at);
      });
    });
  }

  const Plan& plan_;
  const Call& call_;
  const GradientCall& d_;
  GradientSums& sums_;
  Lookahead lookahead_;
  TileRules rules_;
  BackwardProducts products_;
  float* weights_;
  float* d_scores_;
  float* d_scores_by_keys_;
  float* d_bias_;
  Matrix d_bias_rows_;
  float* shares_;
  GradientStates states_;
  RunningSoftmax* softmax_;
  PerLane<float>* corrections_;
};

FLASHWAY_ENTRY void run_backward(const Call& call, const GradientCall& d, const TileOracle& mask,
                                 const Engine& engine) {
  const FloatMode mode;
  const WorkspaceLease workspace(call.options.workspace);
  const Plan plan = make_plan(call, mask, engine, /*backward=*/true, workspace->tasks);
  Crew<BackwardWorker> crew(plan, workspace->scratch, d);
  crew.shared().begin_call();
  crew.run();
  crew.shared().end_call();
}

}  // namespace flashway::detail
