// How backward cuts a call into tasks.
#pragma once

#include <algorithm>

#include "flashway/cpu/schedule/plan.h"

namespace flashway::detail {

inline Plan plan_backward(const Call& call, const TileOracle& mask, Arena& arena) {
  Plan plan{call, mask};
  choose_workers(plan, /*products=*/5);

  // Q and dO are each packed twice, and dQ is float.
  const Index row_bytes = 4 * (2 * plan.simd.cells(call.dim() + call.v_dim()) + call.dim());
  list_tasks(plan, arena, [&](const Sequence& sequence) {
    const Index share = sequence.queries.count * call.heads() / 8;
    return panel_tiling(call, sequence, plan.simd,
                        std::clamp(share, panel_lanes, tuning::rows_per_task(row_bytes)));
  });

  const auto kv_head_of = [&](const Task& task) { return task.heads.begin / call.group(); };
  order_tasks(plan.tasks, kv_head_of, &Task::kv_head_tasks);
  return plan;
}

}  // namespace flashway::detail
