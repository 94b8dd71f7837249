// Finds the keys that some queries may see, without asking the mask about each.
#pragma once

#include <algorithm>

#include "flashway/detail/sequences.h"

namespace flashway::detail {

/// Some queries of some heads, and the mask that they look through.
struct Viewers {
  const Call& call;
  const ErasedMask& mask;
  const Sequence& sequence;
  Range heads;
  Tokens queries;

  MaskTile tile(Index head, const Tokens& keys) const {
    return {sequence.batch, sequence.number, head, queries, keys};
  }

  /// The first head after this one that may get other answers, or the end.
  Index next_head(Index head) const {
    if (!call.mask_traits.reads_head) return heads.end;
    return std::min(heads.end, round_up(head + 1, call.heads_alike()));
  }

  Visibility classify(const Tokens& keys) const {
    Visibility all = mask.classify(tile(heads.begin, keys));
    for (Index head = next_head(heads.begin); head < heads.end && all != Visibility::partial;
         head = next_head(head)) {
      all = joined(all, mask.classify(tile(head, keys)));
    }
    return all;
  }

  /// Calls visit(keys, whether all their pairs are visible), in order, for runs of whole blocks
  /// that hold every visible pair. Bisection keeps a narrow window over a long sequence from
  /// costing quadratic time.
  template <class Visit>
  void for_each_run(const Tokens& keys, Index block, const Visit& visit) const {
    if (keys.count == 0) return;
    const Visibility visibility = classify(keys);
    if (visibility == Visibility::hidden) return;
    if (visibility == Visibility::full || keys.count <= block) {
      return visit(keys, visibility == Visibility::full);
    }
    const Index half = ceil_div(keys.count, block) / 2 * block;
    for_each_run(keys.slice(0, half), block, visit);
    for_each_run(keys.slice(half, keys.count - half), block, visit);
  }
};

}  // namespace flashway::detail
