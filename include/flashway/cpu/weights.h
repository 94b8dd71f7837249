// The attention weights themselves: P = exp(S - lse), a tile at a time, summed as the result asks.
// S comes from forward's own matmul, so it has the bits that went into lse.
#pragma once

#include <cmath>

#include "flashway/cpu/matmul/concept.h"
#include "flashway/cpu/schedule/forward_plan.h"
#include "flashway/cpu/schedule/workers.h"
#include "flashway/cpu/tile/additive_mask.h"
#include "flashway/cpu/tile/key_gatherer.h"
#include "flashway/cpu/tile/logits.h"
#include "flashway/cpu/tile/pair_sums.h"
#include "flashway/cpu/tile/running_softmax.h"

namespace flashway::detail {

/// What the threads of a call for the weights share.
struct SharedWeights {
  const PairTensor& result;
  OrderedReduction& reduction;
};

/// One thread's part of such a call.
class WeightsWorker {
 public:
  WeightsWorker(const Plan& plan, Arena& arena, const ForwardChoices& matmuls,
                const SharedWeights& shared)
      : plan_(plan),
        call_(plan.call),
        reduction_(shared.reduction),
        k_(KvReader::of_keys(plan, arena, matmuls.widen_keys)),
        lookahead_(plan, arena, k_, k_),
        gatherer_(plan, arena),
        tiles_(plan, arena, lookahead_),
        logits_(plan, arena),
        matmuls_(matmuls, {plan, arena, k_, k_, lookahead_}),
        sums_(plan, arena, shared.result, shared.reduction),
        rows_(arena.take<GradientState>(plan.panels)),
        softmax_(arena.take<RunningSoftmax>(plan.panels)),
        scores_(arena.tile(plan.key_block)) {}

  void run(Index number) {
    const Task& task = gatherer_.task_with_keys(number);
    ForwardMatmul& matmul = matmuls_.of(task);
    logits_.begin(task);
    sums_.begin_task(number);
    for (Index panel = 0; panel < task.panels(); ++panel) matmul.begin(task, panel);
    if (read_lse(task)) recompute_lse(task, matmul);

    for_each_key_block(plan_, task, task.keys, [&](const KeyBlock& block) {
      reduction_.advance(number, task.key_index(block.keys.index));
      for_each_tile(task, block, matmul, [&](const VisibleTile& at) {
        select_pair_kernels().normalise(at.tile, rows_[at.panel_number], scores_);
        sums_.add_tile(at, scores_, 1.0f);
      });
      sums_.end_block(block.keys);
    });
    sums_.end_task();
    reduction_.advance(number, OrderedReduction::finished);
  }

 private:
  /// Calls visit(VisibleTile) with the tile's logits in `scores_`.
  template <class Visit>
  void for_each_tile(const Task& task, const KeyBlock& block, ForwardMatmul& matmul,
                     const Visit& visit) {
    tiles_.for_each(task, block, [&](const VisibleTile& at) {
      matmul.scores(task, block, at, scores_);
      logits_.apply_options(at, scores_);
      visit(at);
    });
  }

  /// Returns whether any row's lse is too coarse to use.
  bool read_lse(const Task& task) const {
    bool any_coarse = false;
    for (Index number = 0; number < task.panels(); ++number) {
      const Panel panel = task.panel(number);
      rows_[number] = {};
      panel.for_each_lane([&](Index lane, Index head, Index query) {
        const float lse =
            call_.lse[call_.row_index(task.sequence.batch, head, panel.queries.index + query)];
        rows_[number].shift[to_size(lane)] = shift_for(lse);
        any_coarse |= is_coarse(lse);
      });
    }
    return any_coarse;
  }

  /// Takes the maximum and the sum of the rows with a coarse lse from all of their keys.
  void recompute_lse(const Task& task, ForwardMatmul& matmul) {
    for (Index panel = 0; panel < task.panels(); ++panel) softmax_[panel].reset();
    const Tokens& keys = task.tiling.gathers ? task.keys : task.sequence.keys;
    for_each_key_block(plan_, task, keys, [&](const KeyBlock& block) {
      for_each_tile(task, block, matmul, [&](const VisibleTile& at) {
        softmax_[at.panel_number].add(plan_.simd, at.tile, scores_);
      });
    });
    for (Index number = 0; number < task.panels(); ++number) {
      GradientState& rows = rows_[number];
      task.panel(number).for_each_lane([&](Index lane, Index head, Index /*query*/) {
        if (!is_coarse(rows.shift[to_size(lane)])) return;
        Denominator all = softmax_[number].denominator(to_size(lane));
        all.merge(Denominator::of(call_.sinks_of(head)));
        rows.shift[to_size(lane)] = all.max;
        rows.log_sum[to_size(lane)] = std::log(all.sum);
      });
    }
  }

  const Plan& plan_;
  const Call& call_;
  OrderedReduction& reduction_;
  KvReader k_;
  Lookahead lookahead_;
  KeyGatherer gatherer_;
  VisibleTiles tiles_;
  Logits logits_;
  ForwardMatmuls matmuls_;
  PairSums sums_;
  GradientState* rows_;
  RunningSoftmax* softmax_;
  float* scores_;
};

inline void weights_pass(const Call& call, const PairTensor& result, const ErasedMask& mask,
                         const ForwardChoices& matmuls) {
  const FloatMode mode;
  Arena arena(call.options.workspace);
  const MaskedCall masked(call, mask, arena);
  validate_pages(masked.call(), masked.mask());
  const Plan plan = plan_weights(masked.call(), masked.mask(), matmuls.for_panels.traits, arena);
  OrderedReduction reduction(std::ssize(plan.tasks), arena);
  const SharedWeights shared{result, reduction};
  Workers<WeightsWorker> workers(plan, arena, matmuls, shared);
  zero(result);
  workers.run([&] { reduction.abandon(); });
}

}  // namespace flashway::detail
