// Walks a task's keys block by block, and skips what the mask hides.
#pragma once

#include <algorithm>

#include "flashway/cpu/schedule/plan.h"

namespace flashway::detail {

struct KeyBlock {
  Tokens keys{};
  bool all_visible = false;  ///< To every query of the task.
  Tokens next{};             ///< The block after it, to prefetch. Empty after the last.
};

inline Viewers viewers_of(const Plan& plan, const Task& task) {
  return {plan.call, plan.mask, task.sequence, task.heads, task.queries};
}

/// Calls visit(KeyBlock), in order, for each block of `keys` that may hold a visible pair.
template <class Visit>
void for_each_key_block(const Plan& plan, const Task& task, const Tokens& keys,
                        const Visit& visit) {
  const Index size = task.tiling.key_block;
  KeyBlock waiting;
  const auto move_on = [&](const Tokens& next, bool all_visible) {
    if (plan.call.key_shard != nullptr) plan.call.key_shard->heartbeat();
    waiting.next = next;
    if (waiting.keys.count > 0) visit(waiting);
    waiting = {next, all_visible};
  };
  const auto walk = [&](const Tokens& run, bool all_visible) {
    for (Index skip = 0; skip < run.count; skip += size) {
      move_on(run.slice(skip, std::min(size, run.count - skip)), all_visible);
    }
  };
  task.gathered != nullptr ? walk(keys, false)
                           : viewers_of(plan, task).for_each_run(keys, size, walk);
  move_on(task.next_keys.slice(0, std::min(size, task.next_keys.count)), false);
}

}  // namespace flashway::detail
