// Flash attention, forward: O = softmax(scale · Q Kᵀ) V, without ever holding the score matrix.
//
// Each query keeps the largest logit m seen so far, the sum l of exp(logit - m), and the sum o of
// those weights times V. A tile that raises m shrinks l and o by exp(old m - new m). At the end,
// O = o / l and lse = m + log l. examples/flash_by_hand.cc has the same steps in scalar code.
#pragma once

#include "flashway/cpu/forward/output.h"
#include "flashway/cpu/forward/products.h"
#include "flashway/cpu/forward/settled_outputs.h"
#include "flashway/cpu/schedule/forward_plan.h"
#include "flashway/cpu/schedule/workers.h"
#include "flashway/cpu/tile/logits.h"

namespace flashway::detail {

/// One thread's part of a forward call.
class ForwardWorker {
 public:
  ForwardWorker(const Plan& plan, Arena& arena, ForwardOutput& output)
      : plan_(plan),
        output_(output),
        k_(plan, arena, plan.call.k, {.over_channels = true}),
        v_(plan, arena, plan.call.v, {.over_keys = true}),
        lookahead_(plan, arena, k_, v_),
        tiles_(plan, arena, lookahead_),
        logits_(plan, arena),
        products_(plan, arena, k_, v_, lookahead_),
        softmax_(arena.take<RunningSoftmax>(plan.panels)),
        settled_(plan, arena),
        scores_(arena.tile(plan.key_block)),
        staging_(arena.matrix(panel_lanes, plan.call.v_dim())) {}

  void run(Index number) {
    const Task& task = plan_.task(plan_.turns != nullptr ? plan_.turns[number] : number);
    products_.choose(task, [&](auto& products) { attend(task, products); });
  }

 private:
  template <class Products>
  void attend(const Task& task, Products& products) {
    const Routines& simd = products.routines();
    // m = -∞, l = 0 and o = 0
    logits_.begin(task);
    for (Index panel = 0; panel < task.panels(); ++panel) {
      products.begin(task, panel);
      softmax_[panel].reset();
    }

    for_each_key_block(plan_, task, task.keys, [&](const KeyBlock& block) {
      tiles_.for_each(task, block, [&](const VisibleTile& at) {
        SoftmaxState& rows = softmax_[at.panel_number].state_for(at.tile);
        // S = scale · K Qᵀ, then bias, soft cap, ALiBi and the score function.
        const float* const peaks = products.scores(task, block, at, scores_);
        const bool changed = logits_.apply_options(at, scores_) || at.tile.visible != nullptr;
        // m' = max(m, the visible S), and rescale = exp(m - m')
        simd.raise_max(at.tile, changed ? nullptr : peaks, rows, scores_);
        // P = exp(S - m') in place, and l = rescale · l + Σ P
        simd.weigh(at.tile, logits_.draw_dropout(at), rows, scores_);
        // o = rescale · o + Vᵀ P
        products.accumulate(at, scores_, rows.rescale.data());
        settle_if_due(at, products);
      });
    });

    // O = o / l and lse = m + log l. If other tasks have the rest of these queries' keys, the last
    // to end joins them.
    Index first_row = 0;
    for (Index number = 0; number < task.panels(); ++number) {
      const Panel panel = task.panel(number);
      RunningSoftmax& softmax = softmax_[number];
      const Matrix sums = products.output(number, panel.lanes());
      if (softmax.settlings() > 0) settled_.settle(number, panel.lanes(), softmax, sums);
      output_.add_panel(task, panel, first_row, sums, softmax.denominators(panel.lanes()));
      first_row += panel.lanes();
    }
    output_.end_task(task, staging_);
  }

  /// In a long row, l and o move into doubles now and then.
  template <class Products>
  void settle_if_due(const VisibleTile& at, Products& products) {
    const Index panel = at.panel_number;
    if (!softmax_[panel].is_due_to_settle()) return;
    settled_.settle(panel, at.tile.lanes, softmax_[panel], products.output(panel, at.tile.lanes));
    products.zero_output(panel, at.tile.lanes);
  }

  const Plan& plan_;
  ForwardOutput& output_;
  KeyReader k_, v_;
  Lookahead lookahead_;
  VisibleTiles tiles_;
  Logits logits_;
  ForwardProducts products_;
  RunningSoftmax* softmax_;
  SettledOutputs settled_;
  float* scores_;
  Matrix staging_;
};

FLASHWAY_ENTRY void run_forward(const Call& call, const TileOracle& mask) {
  const FloatMode mode;
  validate_pages(call, mask);
  Arena arena(call.options.workspace);
  const Plan plan = plan_forward(call, mask, arena);
  ForwardOutput output(plan, arena);
  Workers<ForwardWorker>(plan, arena, output).run([] {});
  output.write_unused_rows();
}

}  // namespace flashway::detail
