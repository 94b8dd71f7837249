// FlashAttention, backward. The weights are recomputed a tile at a time from forward's lse:
//
//   P = exp(S - lse)      dP = V dOᵀ      dS = P ∘ (dP - Δ), where Δ = dO · O - d_lse
//   dV = P dO             dK = scale · dS Q      dQ = scale · dSᵀ K
//
// As in forward, a task owns some queries and walks their keys. So dQ is its own, and it adds its
// part of dK and dV to sums that it shares with the other tasks of its KV head.
#pragma once

#include <optional>
#include <utility>

#include "flashway/cpu/backward/key_sums.h"
#include "flashway/cpu/backward/row_states.h"
#include "flashway/cpu/backward/sink_sums.h"
#include "flashway/cpu/backward/table_sums.h"
#include "flashway/cpu/matmul/concept.h"
#include "flashway/cpu/schedule/backward_plan.h"
#include "flashway/cpu/schedule/workers.h"
#include "flashway/cpu/tile/additive_mask.h"
#include "flashway/cpu/tile/key_gatherer.h"
#include "flashway/cpu/tile/logits.h"
#include "flashway/cpu/tile/running_softmax.h"

namespace flashway::detail {

/// What the threads of a backward call share.
struct SharedGradients {
  const GradientCall& d;
  OrderedReduction& reduction;
  KeySums& keys;
  const SinkSums& sinks;
};

/// One thread's part of a backward call.
class BackwardWorker {
 public:
  BackwardWorker(const Plan& plan, Arena& arena, const BackwardChoices& matmuls,
                 const SharedGradients& shared)
      : plan_(plan),
        call_(plan.call),
        d_(shared.d),
        shared_(shared),
        k_(KvReader::of_keys(plan, arena)),
        v_(KvReader::of_values(plan, arena)),
        lookahead_(plan, arena, k_, v_),
        gatherer_(plan, arena),
        tiles_(plan, arena, lookahead_),
        logits_(plan, arena, /*keeps_derivatives=*/true),
        for_panels_(matmuls.for_panels.make({plan, arena, k_, v_, lookahead_}, d_)),
        for_gathered_panels_(
            plan.gatherings == nullptr ||
                    matmuls.for_gathered_panels.make == matmuls.for_panels.make
                ? for_panels_
                : matmuls.for_gathered_panels.make({plan, arena, k_, v_, lookahead_}, d_)),
        own_sums_{arena.matrix(d_.k.given() ? plan.key_block : 0, call_.dim()),
                  arena.matrix(d_.v.given() ? plan.key_block : 0, call_.v_dim())},
        rows_(plan, arena, d_),
        d_bias_(plan, arena, call_.bias_before ? PairTensor() : d_.bias, shared.reduction),
        d_table_(plan, arena, call_.bias_before ? d_.bias : PairTensor(), shared.reduction),
        weights_(arena.tile(plan.key_block)),
        d_scores_(arena.tile(plan.key_block)),
        spare_(arena.tile(plan.key_block)),
        d_bias_tile_(arena.tile(d_.bias.given() ? plan.key_block : 0)),
        shares_(arena.tile(corrects_d_queries(plan, d_) ? plan.key_block : 0)),
        softmax_(arena.take<RunningSoftmax>(plan.panels)),
        corrections_(arena.take<PerLane<float>>(plan.panels)) {}

  void run(Index number) {
    const Task& task = gatherer_.task_with_keys(number);
    matmul_ = task.tiling.gathers ? for_gathered_panels_ : for_panels_;
    shared_.keys.begin_task(number);
    d_bias_.begin_task(number);
    d_table_.begin_task(number);
    logits_.begin(task);

    // Δ = dO · O - d_lse. Where forward's rounding would show, lse and Δ come from the keys
    // instead.
    for (Index panel = 0; panel < task.panels(); ++panel) {
      matmul_->begin(task, panel, rows_[panel].delta);
    }
    if (rows_.begin(task)) {
      recompute_lse(task);
      recompute_delta(task);
    }

    rows_.zero_sums();
    lookahead_.expect_task_end(task, {&d_.q, &d_.k, &d_.v}, {&call_.q, &d_.out, &call_.out});
    const Tokens keys = needs_d_scores() || d_.v.given() ? task.keys : Tokens();
    const bool shares_keys = KeySums::is_shared(task);
    const bool is_awaited = shares_keys || d_.bias.given();
    bool has_added = false;
    std::optional<KeyGradients> whole_sums;
    if (!shares_keys) whole_sums = zeroed_sums(task.keys.count);
    for_each_key_block(plan_, task, keys, [&](const KeyBlock& block) {
      if (is_awaited) shared_.reduction.advance(number, task.key_index(block.keys.index));
      lookahead_.expect_block_after(task, block, [&](PrefetchQueue& queue) {
        if (has_added && task.gathered != nullptr) shared_.keys.prefetch(task, block.keys, queue);
      });
      // Tasks add to the shared sums in order. One with several panels waits for its turn, and then
      // adds each in place. One with a single panel computes first, which gives the same bits.
      const bool in_place = task.panels() > 1 || !shares_keys;
      std::optional<KeyGradients> sums = whole_sums;
      for_each_tile(task, block, [&](const VisibleTile& at) {
        if (!sums) {
          sums =
              in_place ? shared_.keys.wait_for(number, block.keys) : zeroed_sums(block.keys.count);
        }
        differentiate(at, *sums);
      });
      matmul_->end_block();
      if (sums && !in_place) shared_.keys.add_block(number, task, block.keys, *sums);
      has_added |= sums.has_value();
      d_bias_.end_block(block.keys);
    });

    if (is_awaited) shared_.reduction.advance(number, OrderedReduction::past_all_keys);
    whole_sums ? shared_.keys.write(task, *whole_sums) : shared_.keys.end_task(plan_.task(number));
    finish_queries(task);
    d_bias_.end_task();
    d_table_.end_task();
    shared_.reduction.advance(number, OrderedReduction::finished);
  }

 private:
  /// Room for a block's dK and dV.
  KeyGradients zeroed_sums(Index keys) const {
    if (d_.k.given()) zero(own_sums_.d_keys, keys);
    if (d_.v.given()) zero(own_sums_.d_values, keys);
    return own_sums_;
  }

  bool reports_delta_errors() const { return d_.part && !d_.part->delta_errors.empty(); }

  bool needs_d_scores() const {
    return d_.q.given() || d_.k.given() || d_.bias.given() || !d_.sinks.empty() ||
           reports_delta_errors();
  }

  /// Calls visit(VisibleTile) with the tile's logits in `weights_`.
  template <class Visit>
  void for_each_tile(const Task& task, const KeyBlock& block, const Visit& visit) {
    bool any = false;
    tiles_.for_each(task, block, [&](const VisibleTile& at) {
      if (!std::exchange(any, true)) matmul_->begin_block(block.keys);
      // S = scale · K Qᵀ, then bias, soft cap, ALiBi and the score function.
      matmul_->scores(at, weights_);
      logits_.apply_options(at, weights_);
      visit(at);
    });
  }

  void differentiate(const VisibleTile& at, const KeyGradients& to) {
    // dP = V dOᵀ
    if (needs_d_scores()) {
      matmul_->d_weights(at, d_scores_);
    } else {
      zero({d_scores_, panel_lanes}, at.tile.keys);
    }
    // P = exp(S - lse) and dS = P ∘ (dP - Δ)
    const bool sums_rows = shares_ != nullptr || !d_.sinks.empty() || reports_delta_errors();
    RowSums* const sums = sums_rows ? &rows_.sums(at.panel_number) : nullptr;
    const GradientCells cells = matmul_->softmax_gradient(
        at.tile, rows_[at.panel_number],
        {weights_, d_scores_, spare_, logits_.draw_dropout(at), logits_.derivative(), d_bias_tile_,
         logits_.bias_derivative(), at.tile.visible != nullptr ? shares_ : nullptr},
        sums);
    // dV += P dO, dK += dS Q and dQ += dSᵀ K. They are scaled when they are written.
    if (d_.v.given()) matmul_->add_d_values(at, cells.weights, to.d_values);
    if (d_.k.given()) matmul_->add_d_keys(at, cells.d_scores, to.d_keys);
    if (d_.q.given()) matmul_->add_d_queries(at, cells.d_scores_by_keys);
    // dBias += dS
    if (d_.bias.given()) {
      call_.bias_before ? d_table_.add_tile(at, d_bias_tile_, logits_.bias_factor())
                        : d_bias_.add_tile(at, d_bias_tile_, logits_.bias_factor());
    }
    // K̄ += Pᵀ K, or near enough: the direction in which an error in Δ moves dQ.
    if (shares_ != nullptr) matmul_->add_weighted_keys(at, shares_, *sums);
  }

  /// dSinks = -P Δ, and dQ -= (Σ dS) K̄, since that sum would be 0 but for rounding.
  void finish_queries(const Task& task) {
    rows_.for_each_row([&](const TaskRow& row) {
      if (!d_.sinks.empty()) {
        shared_.sinks.set_term(row.index, rows_.d_sink(row, shared_.sinks.largest_sink(row.head)));
      }
      if (shares_ != nullptr) corrections_[row.panel][row.lane] = -rows_.d_query_error(row);
      if (reports_delta_errors()) d_.part->delta_errors[row.index] = rows_.sum_of_d_logits(row);
    });
    for (Index panel = 0; d_.q.given() && panel < task.panels(); ++panel) {
      matmul_->write_d_queries(panel, corrections_[panel]);
    }
  }

  /// m and l as in forward, for the rows that are inexact.
  void recompute_lse(const Task& task) {
    for (Index panel = 0; panel < task.panels(); ++panel) softmax_[panel].reset();
    for_each_key_block(plan_, task, task.keys, [&](const KeyBlock& block) {
      for_each_tile(task, block, [&](const VisibleTile& at) {
        softmax_[at.panel_number].add(plan_.simd, at.tile, weights_);
      });
    });
    rows_.for_each_row([&](const TaskRow& row) {
      if (rows_.is_inexact(row))
        rows_.set_denominator(row, softmax_[row.panel].denominator(row.lane));
    });
  }

  /// Δ += Σ P ∘ (dP - Δ) for the same rows, so that dS cancels where one key has all the weight.
  void recompute_delta(const Task& task) {
    rows_.zero_sums();
    for_each_key_block(plan_, task, task.keys, [&](const KeyBlock& block) {
      for_each_tile(task, block, [&](const VisibleTile& at) {
        matmul_->d_weights(at, d_scores_);
        matmul_->softmax_gradient(at.tile, rows_[at.panel_number],
                                  {weights_, d_scores_, spare_, logits_.draw_dropout(at)},
                                  &rows_.sums(at.panel_number));
      });
    });
    rows_.for_each_row([&](const TaskRow& row) {
      if (rows_.is_inexact(row)) rows_[row.panel].delta[row.lane] += rows_.delta_error(row);
    });
  }

  const Plan& plan_;
  const Call& call_;
  const GradientCall& d_;
  const SharedGradients& shared_;
  KvReader k_, v_;
  Lookahead lookahead_;
  KeyGatherer gatherer_;
  VisibleTiles tiles_;
  Logits logits_;
  BackwardMatmul* for_panels_;
  BackwardMatmul* for_gathered_panels_;
  BackwardMatmul* matmul_ = nullptr;  ///< The current task's.
  KeyGradients own_sums_;
  RowStates rows_;
  PairSums d_bias_;
  TableSums d_table_;
  float* weights_;
  float* d_scores_;
  float* spare_;
  float* d_bias_tile_;
  float* shares_;  ///< Null unless dQ is corrected.
  RunningSoftmax* softmax_;
  PerLane<float>* corrections_;
};

inline void backward_pass(const Call& call, const GradientCall& d, const ErasedMask& mask,
                          const BackwardChoices& matmuls) {
  const FloatMode mode;
  Arena arena(call.options.workspace);
  const MaskedCall masked(call, mask, arena);
  const Plan plan =
      plan_backward(masked.call(), d, masked.mask(), matmuls.for_panels.traits, arena);
  OrderedReduction reduction(std::ssize(plan.tasks), arena);
  KeySums key_sums(plan, arena, d, reduction);
  const SinkSums sink_sums(call, arena, d.sinks);
  const SharedGradients shared{d, reduction, key_sums, sink_sums};
  Workers<BackwardWorker> workers(plan, arena, matmuls, shared);

  zero(d.bias);
  for (const Tensor* tensor : {&d.q, &d.k, &d.v}) {
    for_each_unused(call, *tensor, tensor == &d.q ? &Sequence::queries : &Sequence::keys,
                    [&](Index batch, Range tokens) { zero(*tensor, batch, tokens); });
  }
  workers.run([&] { reduction.abandon(); });
  sink_sums.write(d.lse);
}

}  // namespace flashway::detail
