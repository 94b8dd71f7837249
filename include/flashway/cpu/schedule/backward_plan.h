// How backward cuts a call into tasks.
#pragma once

#include <algorithm>

#include "flashway/cpu/schedule/shares.h"
#include "flashway/cpu/schedule/task_list.h"

namespace flashway::detail {

/// Each panel adds to dK and dV by itself, in an order that is the same however the panels are
/// grouped, so a task's size may follow the threads. That does not hold for dBias, nor for a given
/// block of queries.
inline Tiling backward_tiling(const Plan& plan, const Sequence& sequence, bool sums_a_bias) {
  const Call& call = plan.call;
  // Q and dO are each packed twice, and dQ is float.
  const Index row_bytes = 4 * (2 * plan.matmul.cells(call.dim() + call.v_dim()) + call.dim());
  const auto tiling_for = [&](Index share) {
    return panel_tiling(call, sequence, plan.matmul,
                        std::clamp(share, panel_lanes, tuning::rows_per_task(row_bytes)));
  };
  if (sums_a_bias || call.blocks.q > 0) {
    return tiling_for(sequence.queries.count * call.heads() / tuning::least_summing_tasks);
  }
  // Tasks of several panels wait before each block, and those of one only before they add it.
  const Tiling wide = tiling_for(rows_per_share(plan));
  const Index sharers =
      ceil_div(call.group(), wide.task_heads) * ceil_div(sequence.queries.count, wide.task_queries);
  const Index lag = std::min(plan.workers, sharers) - 1;
  const bool keeps_busy =
      lag <= 1 || lag * tuning::blocks_per_lag * wide.key_block <= sequence.keys.count;
  return keeps_busy ? wide : tiling_for(panel_lanes);
}

/// A thread that has a KV head to itself never waits, and keeps the sums in its own cache. So it
/// takes all of a head's tasks, as long as that leaves as much work for each of the others.
inline void claim_whole_heads(Plan& plan) {
  const auto work = [](const Task& task) {
    return static_cast<double>(task.rows()) * static_cast<double>(task.keys.count);
  };
  double left = 0;
  for (const Task& task : plan.tasks) left += work(task);
  for (Index first = 0; first < std::ssize(plan.tasks);
       first = plan.task(first).kv_head_tasks.end) {
    const auto head =
        plan.tasks.subspan(to_size(first), to_size(plan.task(first).kv_head_tasks.size()));
    double own = 0;
    for (const Task& task : head) own += work(task);
    if (own * static_cast<double>(plan.workers) > left) return;
    for (Task& task : head.first(head.size() - 1)) task.ends_a_claim = false;
    left -= own;
  }
}

inline Plan plan_backward(const Call& call, const GradientCall& d, const ErasedMask& mask,
                          const MatmulTraits& matmul, Arena& arena) {
  Plan plan{call, mask, matmul};
  choose_gatherings(plan, arena);
  choose_workers(plan, /*matmuls=*/5);
  list_tasks(plan, arena, call.group(), [&](const Sequence& sequence) {
    if (plan.gathering(sequence).queries == 0)
      return backward_tiling(plan, sequence, d.bias.given());
    Tiling tiling = gathered_tiling(plan, sequence);
    tiling.decode = false;
    return tiling;
  });
  if (!d.bias.given()) cut_last_tasks(plan);
  find_sharers(plan.tasks, &Task::kv_head_tasks, [&](const Task& a, const Task& b) {
    return a.heads.begin / call.group() == b.heads.begin / call.group();
  });
  if (!d.bias.given() && plan.tasks_per_sequence == 1) claim_whole_heads(plan);
  return plan;
}

}  // namespace flashway::detail
