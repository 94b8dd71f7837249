// FlashAttention, forward: O = softmax(scale · Q Kᵀ) V, without ever holding the score matrix.
//
// Each query keeps the largest logit m seen so far, the sum l of exp(logit - m), and the sum o of
// those weights times V. A tile that raises m shrinks l and o by exp(old m - new m). At the end,
// O = o / l, and the logsumexp is lse = m + log l. This is the online softmax.
// examples/flash_by_hand.cc has the same steps in scalar code.
#pragma once

#include "flashway/cpu/forward/double_outputs.h"
#include "flashway/cpu/forward/output.h"
#include "flashway/cpu/matmul/concept.h"
#include "flashway/cpu/schedule/forward_plan.h"
#include "flashway/cpu/schedule/workers.h"
#include "flashway/cpu/tile/additive_mask.h"
#include "flashway/cpu/tile/key_gatherer.h"
#include "flashway/cpu/tile/logits.h"

namespace flashway::detail {

/// One thread's part of a forward call.
class ForwardWorker {
 public:
  ForwardWorker(const Plan& plan, Arena& arena, const ForwardChoices& matmuls,
                ForwardOutput& output)
      : plan_(plan),
        output_(output),
        k_(KvReader::of_keys(plan, arena, matmuls.widen_keys)),
        v_(KvReader::of_values(plan, arena, matmuls.widen_values)),
        lookahead_(plan, arena, k_, v_),
        gatherer_(plan, arena),
        tiles_(plan, arena, lookahead_),
        logits_(plan, arena),
        matmuls_(matmuls, {plan, arena, k_, v_, lookahead_}),
        softmax_(arena.take<RunningSoftmax>(plan.panels)),
        in_double_(plan, arena),
        scores_(arena.tile(plan.key_block)),
        staging_(arena.matrix(panel_lanes, plan.call.v_dim())) {}

  void run(Index number) {
    const Task& task =
        gatherer_.task_with_keys(plan_.turns != nullptr ? plan_.turns[number] : number);
    attend(task, matmuls_.of(task));
  }

 private:
  void attend(const Task& task, ForwardMatmul& matmul) {
    // m = -∞, l = 0 and o = 0
    logits_.begin(task);
    for (Index panel = 0; panel < task.panels(); ++panel) {
      matmul.begin(task, panel);
      softmax_[panel].reset();
    }

    for_each_key_block(plan_, task, task.keys, [&](const KeyBlock& block) {
      tiles_.for_each(task, block, [&](const VisibleTile& at) {
        SoftmaxState& rows = softmax_[at.panel_number].state_for(at.tile);
        // S = scale · K Qᵀ, then bias, soft cap, ALiBi and the score function.
        const float* const row_maxima = matmul.scores(task, block, at, scores_);
        const bool changed = logits_.apply_options(at, scores_) || at.tile.visible != nullptr;
        // m' = max(m, the visible S), and rescale = exp(m - m')
        plan_.simd.raise_max(at.tile, changed ? nullptr : row_maxima, rows, scores_);
        // P = exp(S - m') in place, and l = rescale · l + Σ P
        matmul.exp_and_sum(at.tile, logits_.draw_dropout(at), rows, scores_);
        // o = rescale · o + Vᵀ P
        matmul.accumulate(at, scores_, rows.rescale.data());
        flush_if_due(at, matmul);
      });
    });

    // O = o / l and lse = m + log l. Under split-KV other tasks have the rest of these queries'
    // keys, and the last task to end joins the parts.
    Index first_row = 0;
    for (Index number = 0; number < task.panels(); ++number) {
      const Panel panel = task.panel(number);
      RunningSoftmax& softmax = softmax_[number];
      const Matrix sums = matmul.output(number, panel.lanes());
      if (softmax.flushes() > 0) in_double_.flush_to_double(number, panel.lanes(), softmax, sums);
      output_.add_panel(task, panel, first_row, sums, softmax.denominators(panel.lanes()));
      first_row += panel.lanes();
    }
    output_.end_task(task, staging_);
  }

  /// In a long row, l and o move into doubles now and then.
  void flush_if_due(const VisibleTile& at, ForwardMatmul& matmul) {
    const Index panel = at.panel_number;
    if (!softmax_[panel].is_due_to_flush()) return;
    in_double_.flush_to_double(panel, at.tile.lanes, softmax_[panel],
                               matmul.output(panel, at.tile.lanes));
    matmul.zero_output(panel, at.tile.lanes);
  }

  const Plan& plan_;
  ForwardOutput& output_;
  KvReader k_, v_;
  Lookahead lookahead_;
  KeyGatherer gatherer_;
  VisibleTiles tiles_;
  Logits logits_;
  ForwardMatmuls matmuls_;
  RunningSoftmax* softmax_;
  DoubleOutputs in_double_;
  float* scores_;
  Matrix staging_;
};

inline void forward_pass(const Call& call, const ErasedMask& mask, const ForwardChoices& matmuls) {
  const FloatMode mode;
  Arena arena(call.options.workspace);
  const MaskedCall masked(call, mask, arena);
  validate_pages(masked.call(), masked.mask());
  const Plan plan = plan_forward(masked.call(), masked.mask(), matmuls.for_panels.traits, arena);
  ForwardOutput output(plan, arena);
  Workers<ForwardWorker>(plan, arena, matmuls, output).run([] {});
  output.write_unused_rows();
}

}  // namespace flashway::detail
