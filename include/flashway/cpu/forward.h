// Flash attention, forward: O = softmax(scale · Q Kᵀ) V, without ever holding the score matrix.
//
// Each query keeps the largest logit m seen so far, the sum l of exp(logit - m), and the sum o of
// those weights times V. A tile that raises m shrinks l and o by exp(old m - new m). At the end,
// O = o / l and lse = m + log l.
#pragma once

#include "flashway/cpu/forward/decode_products.h"
#include "flashway/cpu/forward/output.h"
#include "flashway/cpu/forward/panel_products.h"
#include "flashway/cpu/forward/settled_outputs.h"
#include "flashway/cpu/schedule/workers.h"
#include "flashway/cpu/tile/running_softmax.h"
#include "flashway/detail/entry.h"

namespace flashway::detail {

/// One thread's part of a forward call.
class ForwardWorker {
 public:
  using Shared = ForwardOutput;

  ForwardWorker(const Plan& plan, Arena& arena, ForwardOutput& output)
      : plan_(plan),
        output_(output),
        lookahead_(plan, arena),
        rules_(plan, arena, lookahead_, /*backward=*/false),
        panel_products_(plan, arena, lookahead_),
        decode_products_(plan, arena, lookahead_),
        softmax_(arena.take<RunningSoftmax>(plan.panels)),
        settled_(plan, arena),
        tile_(arena.tile(plan.key_block)),
        staging_(arena.matrix(panel_lanes, plan.call.v_dim())) {}

  void run(Index number) {
    const Task& task = plan_.tasks[to_size(number)];
    task.tiling.decode ? attend(task, decode_products_) : attend(task, panel_products_);
  }

 private:
  template <class Products>
  void attend(const Task& task, Products& products) {
    rules_.begin(task);
    for (Index panel = 0; panel < task.panels(); ++panel) {
      products.begin(task, panel);
      softmax_[panel].reset();
    }

    for_each_key_block(plan_, task, task.keys, [&](const KeyBlock& block) {
      rules_.for_each_tile(block, [&](const VisibleTile& at) {
        // S = scale · K Qᵀ, then bias, soft cap and ALiBi.
        products.scores(task, block, at, tile_);
        rules_.to_logits(at, tile_);
        // P = exp(S - m), with m and l brought up to date.
        RunningSoftmax& softmax = softmax_[at.panel_number];
        const float* const rescale =
            softmax.step(products.routines(), at.tile, rules_.keep(at), tile_);
        // o = rescale · o + Vᵀ P
        products.accumulate(at, tile_, rescale);
        if (!softmax.is_due_to_settle()) return;
        settled_.settle(at.panel_number, at.tile.lanes, softmax,
                        products.output(at.panel_number, at.tile.lanes));
        products.zero_output(at.panel_number, at.tile.lanes);
      });
    });

    // O = o / l. If other tasks have the rest of these queries' keys, the last to end joins them.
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

  const Plan& plan_;
  ForwardOutput& output_;
  Lookahead lookahead_;
  TileRules rules_;
  PanelProducts panel_products_;
  DecodeProducts decode_products_;
  RunningSoftmax* softmax_;
  SettledOutputs settled_;
  float* tile_;
  Matrix staging_;
};

FLASHWAY_ENTRY void run_forward(const Call& call, const TileOracle& mask, const Engine& engine) {
  const FloatMode mode;
  validate_pages(call, mask);
  const WorkspaceLease workspace(call.options.workspace);
  const Plan plan = make_plan(call, mask, engine, /*backward=*/false, workspace->tasks);
  Crew<ForwardWorker> crew(plan, workspace->scratch);
  crew.run();
  crew.shared().write_unused_rows();
}

}  // namespace flashway::detail
