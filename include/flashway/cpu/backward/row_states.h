// What backward knows of each query: how to turn a logit into a weight, and Δ.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "flashway/cpu/schedule/plan.h"
#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/tile/denominator.h"

namespace flashway::detail {

/// One query of one head.
struct TaskRow {
  Index panel;
  std::size_t lane;
  Index head;
  Index index;  ///< Its place in lse.
};

/// A GradientState and RowSums for each panel of a thread's current task.
class RowStates {
 public:
  RowStates(const Plan& plan, Arena& arena, const GradientCall& d)
      : plan_(plan),
        call_(plan.call),
        d_(d),
        states_(arena.take<GradientState>(plan.panels)),
        sums_(arena.take<RowSums>(plan.panels)) {}

  GradientState& operator[](Index panel) const { return states_[panel]; }
  RowSums& sums(Index panel) const { return sums_[panel]; }

  /// Calls visit(TaskRow).
  template <class Visit>
  void for_each_row(const Visit& visit) const {
    for (Index number = 0; number < task_->panels(); ++number) {
      const Panel panel = task_->panel(number);
      panel.for_each_lane([&](Index lane, Index head, Index query) {
        visit(TaskRow{number, to_size(lane), head,
                      call_.row_index(task_->sequence.batch, head, panel.queries.index + query)});
      });
    }
  }

  /// Takes forward's lse, and makes Δ of the dO · O that each state holds. Returns whether any row
  /// is inexact.
  bool begin(const Task& task) {
    task_ = &task;
    for (Index panel = 0; panel < task.panels(); ++panel) {
      states_[panel].shift.fill(std::numeric_limits<float>::max());  // Unused lanes weigh 0.
      states_[panel].log_sum.fill(0.0f);
    }
    bool any_inexact = false;
    for_each_row([&](const TaskRow& row) {
      states_[row.panel].shift[row.lane] = shift_for(call_.lse[row.index]);
      if (call_.key_shard != nullptr && !call_.key_shard->lse_remainders.empty()) {
        states_[row.panel].log_sum[row.lane] = call_.key_shard->lse_remainders[row.index];
      }
      states_[row.panel].delta[row.lane] -= d_lse(row);
      any_inexact |= is_inexact(row);
    });
    return any_inexact;
  }

  /// Whether the rounding of forward's lse and O would show in a row's gradients.
  bool is_inexact(const TaskRow& row) const {
    const float lse = call_.lse[row.index];
    if (d_.part || !std::isfinite(lse)) return false;
    // The decode matmuls round their logits differently, so these weights would not sum to 1.
    const bool decoded = task_->tiling.gathers ? plan_.gathering(task_->sequence).decodes
                                               : forward_decodes(call_, task_->sequence);
    // Where dS cancels, the rounding is what is left, and no scale shrinks it on its way into
    // dBias. It adds up along a bias that is constant over the keys, and over a wide O.
    // An entry of a relative bias sums many rows, whose gradients outweigh it.
    const bool shows_in_bias =
        d_.bias.given() && (d_.bias.shape.keys == 1 || (call_.v_dim() > 64 && !call_.bias_before));
    return is_coarse(lse) || decoded || shows_in_bias;
  }

  /// `keys` is the denominator of the row's keys, without its sinks.
  void set_denominator(const TaskRow& row, Denominator keys) const {
    keys.merge(Denominator::of(call_.sinks_of(row.head)));
    states_[row.panel].shift[row.lane] = keys.max;
    states_[row.panel].log_sum[row.lane] = std::log(keys.sum);
  }

  void zero_sums() const { std::fill_n(sums_, task_->panels(), RowSums{}); }

  /// The sum of a row's dS, over its keys so far and its sinks, whose dP is 0.
  float sum_of_d_logits(const TaskRow& row) const {
    const float by_sinks = sinks_weight(row) * states_[row.panel].delta[row.lane];
    return sums_[row.panel].d_logits[row.lane] - by_sinks;
  }

  /// With the exact Δ, that sum is d_lse. So after all keys, the difference is what Δ lacks.
  /// It says nothing if the weights do not sum to 1, as when lse covers other keys too.
  float delta_error(const TaskRow& row) const {
    const float all_weights = sums_[row.panel].probabilities[row.lane] + sinks_weight(row);
    const float error = sum_of_d_logits(row) - d_lse(row);
    return !d_.part && std::abs(all_weights - 1) < 1e-3f && std::isfinite(error) ? error : 0;
  }

  /// The error in Δ and the rounding of dS add a multiple of a row's weighted keys to its dQ. This
  /// returns that multiple.
  float d_query_error(const TaskRow& row) const {
    const RowSums& sums = sums_[row.panel];
    // A score function's derivatives may cancel, and their sum must then not blow the rounding up.
    const float shares = sums.shares[row.lane];
    const float size = std::max(std::abs(shares), sums.share_sizes[row.lane]);
    const float error = delta_error(row) + sums.rounding[row.lane] / size * (shares / size);
    return std::isfinite(error) ? error : 0;
  }

  /// The gradient of a sink, which is a key whose dP is 0.
  float d_sink(const TaskRow& row, float sink) const {
    // dO · O skips the zeros of O, for the sake of rows without keys. O may also have underflowed.
    if (const float by_keys = sums_[row.panel].d_logits[row.lane]; std::isnan(by_keys))
      return by_keys;
    return saw_nothing(row) ? 0 : -weight(row, sink) * states_[row.panel].delta[row.lane];
  }

 private:
  bool saw_nothing(const TaskRow& row) const {
    return call_.lse[row.index] == -std::numeric_limits<float>::infinity();
  }

  /// The weight that a logit has in the row.
  float weight(const TaskRow& row, float logit) const {
    const GradientState& state = states_[row.panel];
    if (saw_nothing(row)) return 0;
    return std::exp(logit - state.shift[row.lane] - state.log_sum[row.lane]);
  }

  float d_lse(const TaskRow& row) const { return d_.lse.empty() ? 0 : d_.lse[row.index]; }

  float sinks_weight(const TaskRow& row) const {
    float sum = 0;
    for (const float sink : call_.sinks_of(row.head)) sum += weight(row, sink);
    return sum;
  }

  const Plan& plan_;
  const Call& call_;
  const GradientCall& d_;
  const Task* task_ = nullptr;
  GradientState* states_;
  RowSums* sums_;
};

}  // namespace flashway::detail
