// Walks a task's keys block by block, and skips what the mask hides.
#pragma once

#include <algorithm>

#include "flashway/cpu/schedule/plan.h"

namespace flashway::detail {

struct KeyBlock {
  Tokens keys;
  bool all_visible;  ///< To every query of the task.
};

inline MaskTile mask_tile(const Task& task, Index head, const Tokens& queries, const Tokens& keys) {
  return {task.sequence.batch, task.sequence.number, head, queries, keys};
}

inline Visibility classify(const Plan& plan, const Task& task, Range heads, const Tokens& queries,
                           const Tokens& keys) {
  Visibility all = plan.mask.classify(mask_tile(task, heads.begin, queries, keys));
  if (!plan.call.mask_traits.reads_head) return all;
  for (Index head = heads.begin + 1; head < heads.end && all != Visibility::partial; ++head) {
    all = joined(all, plan.mask.classify(mask_tile(task, head, queries, keys)));
  }
  return all;
}

/// Calls visit(KeyBlock), in order, for each block of `keys` that may hold a visible pair.
/// Bisection keeps a narrow window over a long sequence from costing quadratic time.
template <class Visit>
void for_each_key_block(const Plan& plan, const Task& task, const Tokens& keys,
                        const Visit& visit) {
  if (keys.count == 0) return;
  const Visibility visibility = classify(plan, task, task.heads, task.queries, keys);
  if (visibility == Visibility::hidden) return;
  const Index block = task.tiling.key_block;
  if (visibility == Visibility::partial && keys.count > block) {
    const Index half = ceil_div(keys.count, block) / 2 * block;
    for_each_key_block(plan, task, keys.slice(0, half), visit);
    for_each_key_block(plan, task, keys.slice(half, keys.count - half), visit);
    return;
  }
  for (Index skip = 0; skip < keys.count; skip += block) {
    if (plan.call.heartbeat != nullptr) (*plan.call.heartbeat)();
    visit(KeyBlock{keys.slice(skip, std::min(block, keys.count - skip)),
                   visibility == Visibility::full});
  }
}

}  // namespace flashway::detail
