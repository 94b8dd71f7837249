// Defines what call.h declares: for each header-only user, or once in flashway::compiled.
#pragma once

#include "flashway/cpu/simd/dispatch.h"
#include "flashway/indexer/tasks.h"
#include "flashway/indexer/workers-inl.h"

namespace flashway::detail {

FLASHWAY_ENTRY void run_top_keys(const IndexerCall& call, const PairView<std::int32_t>& lists,
                                 const ErasedMask& mask) {
  if (is_empty(lists.shape())) return;
  const FloatMode mode;
  const IndexerPlan plan(call, mask);
  on_best_target([&](auto target) { top_keys_on(target, plan, lists); });
}

FLASHWAY_ENTRY void run_key_scores(const IndexerCall& call, const PairView<float>& scores,
                                   const ErasedMask& mask) {
  if (is_empty(scores.shape())) return;
  const FloatMode mode;
  const IndexerPlan plan(call, mask);
  on_best_target([&](auto target) { key_scores_on(target, plan, scores); });
}

}  // namespace flashway::detail
