// How forward, and the call for its weights, are cut into tasks.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>

#include "flashway/cpu/schedule/shares.h"
#include "flashway/cpu/schedule/task_list.h"
#include "flashway/detail/page_layout.h"

namespace flashway::detail {

/// A key block is a page. Splits have a power of two of pages, so that they start at the same page
/// in sequences that share a prefix.
inline Tiling page_tiling(const Plan& plan, const Sequence& sequence, Index most_rows) {
  Call call = plan.call;
  call.blocks.kv = page_tokens;
  const bool decodes = call.group() * within_a_block(call, sequence.queries.count, max_seq) <=
                       (plan.matmul.arithmetic.on_amx ? most_decode_rows_beside_amx : panel_lanes);
  Tiling tiling = with_splits(decodes ? decode_tiling(call, sequence)
                                      : panel_tiling(call, sequence, plan.matmul, most_rows),
                              plan, sequence);
  tiling.task_keys = static_cast<Index>(std::bit_ceil(to_size(tiling.task_keys)));
  return tiling;
}

/// A task has about `share` rows, or as many as stay in the cache.
inline Tiling forward_tiling(const Plan& plan, const Sequence& sequence, Index share) {
  const Call& call = plan.call;
  const Index row_bytes = 4 * (plan.matmul.cells(call.dim()) + call.v_dim());
  const Index most_rows = std::clamp(share, panel_lanes, tuning::rows_per_task(row_bytes));
  if (call.cache != nullptr) return page_tiling(plan, sequence, most_rows);
  return with_splits(forward_decodes(call, sequence, plan.matmul.arithmetic)
                         ? decode_tiling(call, sequence)
                         : panel_tiling(call, sequence, plan.matmul, most_rows),
                     plan, sequence);
}

/// Where the splits of the keys are too few for the threads, decode tasks share out the KV heads
/// too. That may follow the threads, as it changes no bit while all heads see the same keys.
inline Tiling with_fewer_heads(Tiling tiling, const Plan& plan, const Sequence& sequence) {
  const Call& call = plan.call;
  const bool heads_differ = call.mask_traits.reads_head || call.bias.shape.heads > 1;
  if (!tiling.decode || heads_differ || plan.workers <= call.sequences()) return tiling;
  const Index splits = std::max<Index>(
      1, ceil_div(visible_keys(plan, sequence, tiling.key_block), tiling.task_keys));
  const Index parts = ceil_div(plan.workers, call.sequences() * splits);
  const Index heads = ceil_div(call.k.shape.heads, parts) * call.group();
  tiling.task_heads = tiling.panel_heads = std::min(tiling.task_heads, heads);
  return tiling;
}

/// Tasks that start at the same page run one after another, so the page comes from memory once.
/// The tasks of prompts, which are long, stay in front.
inline const Index* turns_by_page(const Plan& plan, Arena& arena) {
  const auto turn = [&](Index number) {
    const Task& task = plan.task(number);
    if (!task.tiling.decode || task.keys.count == 0) return SortKey{-1};
    const std::byte* const page =
        plan.call.cache->sequences[task.sequence.number].of_token(task.keys.index);
    return SortKey{task.keys.index, reinterpret_cast<std::intptr_t>(page), task.heads.begin};
  };
  const std::span turns(arena.take<Index>(std::ssize(plan.tasks)), plan.tasks.size());
  std::iota(turns.begin(), turns.end(), 0);
  sort_by(turns, arena, turn);
  return turns.data();
}

/// A thread that takes several splits in a row prefetches each during the one before. The runs
/// shrink towards the end of the call, so that the threads finish together.
inline void claim_runs_of_splits(Plan& plan) {
  const Index count = std::ssize(plan.tasks);
  for (Index first = 0, end = 0; first < count; first = end) {
    const Index run = plan.task(first).tiling.decode ? (count - first) / (2 * plan.workers) : 1;
    end = std::clamp(first + run, first + 1, plan.task(first).splits.end);
    for (Index number = first; number + 1 < end; ++number) {
      Task& task = plan.tasks[to_size(number)];
      task.ends_a_claim = false;
      task.next_keys = plan.task(number + 1).keys;
    }
  }
}

inline Plan plan_forward(const Call& call, const ErasedMask& mask, const MatmulTraits& matmul,
                         Arena& arena) {
  Plan plan{call, mask, matmul};
  choose_gatherings(plan, arena);
  choose_workers(plan, /*matmuls=*/2);

  // A task's size may follow the threads, because a row's result does not depend on the other rows.
  const Index share = rows_per_share(plan);
  list_tasks(plan, arena, call.heads(), [&](const Sequence& sequence) {
    if (plan.gathering(sequence).queries > 0)
      return with_gathered_splits(gathered_tiling(plan, sequence), plan, sequence);
    return with_fewer_heads(forward_tiling(plan, sequence, share), plan, sequence);
  });
  if (call.cache == nullptr) cut_last_tasks(plan);
  find_sharers(plan.tasks, &Task::splits, [](const Task& a, const Task& b) {
    return a.queries.index == b.queries.index && a.heads.begin == b.heads.begin;
  });
  for (Task& task : plan.tasks) {
    task.first_part = plan.split_rows;
    if (task.splits.size() > 1) plan.split_rows += task.rows();
  }
  if (call.cache != nullptr && call.sequences() > 1) plan.turns = turns_by_page(plan, arena);
  if (plan.turns == nullptr && plan.split_rows > 0) claim_runs_of_splits(plan);
  return plan;
}

inline Plan plan_weights(const Call& call, const ErasedMask& mask, const MatmulTraits& matmul,
                         Arena& arena) {
  Plan plan{.call = call, .mask = mask, .matmul = matmul, .reads_values = false};
  choose_gatherings(plan, arena);
  choose_workers(plan, /*matmuls=*/1);
  list_tasks(plan, arena, call.heads(), [&](const Sequence& sequence) {
    if (plan.gathering(sequence).queries > 0) return gathered_tiling(plan, sequence);
    return forward_tiling(plan, sequence,
                          sequence.queries.count * call.heads() / tuning::least_summing_tasks);
  });
  return plan;
}

}  // namespace flashway::detail
