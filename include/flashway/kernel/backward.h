// Flash attention, backward. The weights are recomputed a tile at a time from forward's lse:
//
//   P = exp(S - lse)      dP = V dOᵀ      dS = P ∘ (dP - Δ), where Δ = dO · O - d_lse
//   dV = P dO             dK = scale · dS Q      dQ = scale · dSᵀ K
//
// As in forward, a task owns some queries and walks their keys. So dQ is its own, and it adds its
// part of dK and dV to GradientSums.
#pragma once

#include "flashway/kernel/backward_products.h"
#include "flashway/kernel/entry.h"
#include "flashway/kernel/gradient_states.h"
#include "flashway/kernel/gradient_sums.h"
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
        weights_(arena.tile(plan.key_block)),
        d_scores_(arena.tile(plan.key_block)),
        d_scores_by_keys_(plan.simd.per_word == 1 ? d_scores_ : arena.tile(plan.key_block)),
        d_bias_(arena.tile(plan.key_block)),
        d_bias_rows_(arena.matrix(d_.bias.given() ? panel_lanes : 0, plan.key_block)),
        states_(plan, arena, sums, rules_, products_,
                {weights_, d_scores_, d_scores_by_keys_, nullptr, nullptr, d_bias_}) {}

  void run(Index number) {
    const Task& task = plan_.tasks[to_size(number)];
    sums_.begin_task(number);
    rules_.begin(task);
    states_.begin(task);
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
    for (Index panel = 0; d_.q.given() && panel < task.panels(); ++panel) {
      products_.write_d_queries(panel);
    }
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
    plan_.simd.softmax_gradient(
        at.tile, states_[at.panel_number],
        {weights_, d_scores_, d_scores_by_keys_, rules_.keep(at), rules_.cap_slope(),
         d_.bias.given() ? d_bias_ : nullptr, rules_.bias_before_cap()});
    // dV += P dO, dK += dS Q and dQ += dSᵀ K. They are scaled when they are written.
    if (d_.v.given()) products_.add_d_values(at, weights_);
    if (d_.k.given()) products_.add_d_keys(at, d_scores_);
    if (d_.q.given()) products_.add_d_queries(at, d_scores_by_keys_);
    if (d_.bias.given()) {
      plan_.simd.transpose({d_bias_, panel_lanes}, at.tile.keys, at.tile.lanes, d_bias_rows_);
      sums_.add_bias(task, at.panel, at.keys, d_bias_rows_, rules_.bias_factor());
    }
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
  GradientStates states_;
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
