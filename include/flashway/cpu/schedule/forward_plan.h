// How forward cuts a call into tasks.
#pragma once

#include <algorithm>
#include <utility>

#include "flashway/cpu/schedule/plan.h"

namespace flashway::detail {

/// Few rows make few tasks, so their keys are split too.
inline Tiling with_splits(Tiling tiling, const Call& call, const Sequence& sequence) {
  if (sequence.queries.count > panel_lanes) return tiling;
  const Index rows = sequence.queries.count * call.heads();
  const Index wanted = tuning::most_splits / (tiling.decode ? 1 : ceil_div(rows, 4 * panel_lanes));
  const Index splits =
      std::max<Index>(1, std::min(wanted, tiling.task_keys / tuning::shortest_split));
  tiling.task_keys = round_up(ceil_div(tiling.task_keys, splits), tiling.key_block);
  return tiling;
}

inline Plan plan_forward(const Call& call, const TileOracle& mask, Arena& arena) {
  Plan plan{call, mask};
  choose_workers(plan, /*products=*/2);

  // A task's size may follow the threads, because a row's result does not depend on the other rows.
  const Index rows = call.q.shape.batch * call.q.shape.seq * call.heads();
  const Index share = plan.workers == 1 ? rows : rows / (tuning::tasks_per_worker * plan.workers);
  const Index row_bytes = 4 * (plan.simd.cells(call.dim()) + call.v_dim());
  const Index most_rows = std::clamp(share, panel_lanes, tuning::rows_per_task(row_bytes));
  list_tasks(plan, arena, [&](const Sequence& sequence) {
    return with_splits(forward_decodes(call, sequence)
                           ? decode_tiling(call, sequence)
                           : panel_tiling(call, sequence, plan.simd, most_rows),
                       call, sequence);
  });

  const auto rows_of = [](const Task& task) {
    return std::pair(-task.queries.index, task.heads.begin);
  };
  order_tasks(plan.tasks, rows_of, &Task::splits);
  for (Task& task : plan.tasks) {
    task.first_part = plan.split_rows;
    if (task.splits.size() > 1) plan.split_rows += task.rows();
  }
  return plan;
}

}  // namespace flashway::detail
