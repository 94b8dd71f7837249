// How forward cuts a call into tasks.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "flashway/cpu/schedule/plan.h"
#include "flashway/detail/page_layout.h"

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

/// A key block is a page. Splits have a power of two of pages, so that they start at the same page
/// in sequences that share a prefix.
inline Tiling page_tiling(Call call, const Sequence& sequence, const Routines& simd,
                          Index most_rows) {
  call.blocks.kv = page_tokens;
  const bool fits_a_panel = call.group() * sequence.queries.count <= panel_lanes;
  Tiling tiling = with_splits(
      fits_a_panel ? decode_tiling(call, sequence) : panel_tiling(call, sequence, simd, most_rows),
      call, sequence);
  tiling.task_keys = static_cast<Index>(std::bit_ceil(to_size(tiling.task_keys)));
  return tiling;
}

/// Tasks that start at the same page run one after another, so it comes from memory once for all.
/// Those of prompts, which are long, stay in front.
inline const Index* turns_by_page(const Plan& plan, Arena& arena) {
  const auto turn = [&](Index number) {
    const Task& task = plan.task(number);
    if (!task.tiling.decode || task.keys.count == 0)
      return std::tuple(Index{-1}, std::uintptr_t{0}, Index{0}, number);
    const std::byte* const page =
        plan.call.cache->sequences[task.sequence.number].of_token(task.keys.index);
    return std::tuple(task.keys.index, reinterpret_cast<std::uintptr_t>(page), task.heads.begin,
                      number);
  };
  const std::span turns(arena.take<Index>(std::ssize(plan.tasks)), plan.tasks.size());
  std::iota(turns.begin(), turns.end(), 0);
  std::ranges::sort(turns, {}, turn);
  return turns.data();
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
    if (call.cache != nullptr) return page_tiling(call, sequence, plan.simd, most_rows);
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
  if (call.cache != nullptr && call.sequences() > 1) plan.turns = turns_by_page(plan, arena);
  return plan;
}

}  // namespace flashway::detail
