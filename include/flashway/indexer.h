// The indexer of top-k sparse attention, which chooses the keys that each query attends to:
//
//   score(query, key) = Σₕ weightₕ · max(qₕ · k, 0)
//
// The heads share their choice, so a mask sees a call with one head.
#pragma once

#include <cstdint>

#include "flashway/indexer/call.h"
#include "flashway/indexer/validate.h"
#include "flashway/mask/full.h"

#ifndef FLASHWAY_COMPILED
#include "flashway/indexer/definitions.h"
#endif

namespace flashway {

/// Overwrites `lists`, [batch, 1, queries, count], with each query's `count` visible keys of the
/// highest scores, as `BlockSparse(lists, {1, 1})` takes them: indices along k's seq axis, in
/// rising order, and then -1 in the places that are left. Of equal scores the lower index wins, and
/// NaN ranks above every number. Throws Error for a bad argument, before anything is written.
template <class T = float, class K = T, class W = float, Mask M = Full>
void top_keys(const IndexerInputs<T, K, W>& in, const PairView<std::int32_t>& lists,
              const M& mask = {}, const IndexerOptions& options = {}) {
  const detail::IndexerCall call = detail::describe(in, mask, options);
  detail::run_top_keys(call, lists, detail::erase_mask(mask, detail::validate(call, lists)));
}

/// Overwrites `scores`, [batch, 1, queries, keys], with the very numbers that top_keys() ranks, and
/// with -∞ for each hidden pair.
template <class T = float, class K = T, class W = float, Mask M = Full>
void key_scores(const IndexerInputs<T, K, W>& in, const PairView<float>& scores, const M& mask = {},
                const IndexerOptions& options = {}) {
  const detail::IndexerCall call = detail::describe(in, mask, options);
  detail::run_key_scores(call, scores, detail::erase_mask(mask, detail::validate(call, scores)));
}

}  // namespace flashway
