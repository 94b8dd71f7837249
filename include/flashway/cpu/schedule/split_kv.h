// Splits the keys that a few queries see, so that several threads can share them.
#pragma once

#include <algorithm>

#include "flashway/cpu/schedule/plan.h"

namespace flashway::detail {

/// How many keys any query may see, in whole blocks.
inline Index visible_keys(const Plan& plan, const Sequence& sequence, Index block) {
  if (const Gathering gathering = plan.gathering(sequence); gathering.queries > 0)
    return gathering.keys;
  if (sequence.keys.count <= block) return sequence.keys.count;
  Index count = 0;
  viewers_of(plan, sequence)
      .for_each_run(sequence.keys, block,
                    [&](const Tokens& run, bool /*all*/) { count += run.count; });
  return count;
}

/// Split-KV, as in Flash-Decoding: calls visit(keys) at least once, for ranges that each hold
/// `task_keys` keys that may be visible.
template <class Visit>
void for_each_split(const Viewers& viewers, const Tiling& tiling, const Visit& visit) {
  const Tokens& all = viewers.sequence.keys;
  if (tiling.task_keys >= all.count) return visit(all);
  if (tiling.gathers) {
    for (Index skip = 0; skip < all.count; skip += tiling.task_keys)
      visit(all.slice(skip, std::min(tiling.task_keys, all.count - skip)));
    return;
  }
  Tokens split = all.slice(0, 0);
  Index held = 0;
  viewers.for_each_run(all, tiling.key_block, [&](Tokens run, bool /*all*/) {
    while (run.count > 0) {
      if (held == tiling.task_keys) visit(split);
      if (held % tiling.task_keys == 0) {
        split = run;
        held = 0;
      }
      const Index taken = std::min(run.count, tiling.task_keys - held);
      held += taken;
      run = run.slice(taken, run.count - taken);
      split.count = run.index - split.index;
    }
  });
  visit(split);
}

/// Few rows make few tasks, so the keys that they see are split too.
inline Tiling with_splits(Tiling tiling, const Plan& plan, const Sequence& sequence) {
  const Index queries = sequence.queries.count;
  if (sequence.keys.count < 2 * tuning::shortest_split(queries)) return tiling;
  const bool is_one_step = tiling.decode && tiling.task_queries == queries;
  const Index wanted = tuning::most_splits /
                       (is_one_step ? 1 : ceil_div(queries * plan.call.heads(), 4 * panel_lanes));
  const Index keys = wanted > 1 ? visible_keys(plan, sequence, tiling.key_block) : 0;
  const Index splits = std::min(wanted, keys / tuning::shortest_split(queries));
  if (splits > 1) tiling.task_keys = round_up(ceil_div(keys, splits), tiling.key_block);
  return tiling;
}

}  // namespace flashway::detail
