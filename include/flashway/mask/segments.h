#pragma once

#include "flashway/mask/detail/segment_index.h"

namespace flashway {

/// A query sees the keys that have its id, unless that id is padding. The ids are [batch, seq], or
/// [seq] for all rows, indexed like the tensors. They need not be sorted or contiguous.
struct Segments {
  Ints q{};
  Ints kv{};
  PaddingId padding = PaddingId::negative;

  static MaskTraits traits() { return {.reads_query_positions = false, .reads_head = false}; }

  /// Called by the library at the start of each call.
  detail::SegmentIndex prepare(const MaskExtent& extent) const {
    detail::require(padding >= PaddingId::negative && padding <= PaddingId::none,
                    "Segments::padding is ", static_cast<int>(padding), "; expected a PaddingId");
    const auto list = [&](const char* name, Ints ids, Index seq) {
      const Index all = detail::checked_product({extent.batch, seq}, "the number of segment ids");
      detail::require(ids.size() == seq || ids.size() == all, name, " has ", ids.size(),
                      " ids; expected ", seq, " (seq) or ", all, " (batch × seq)");
      return detail::IdList(ids, seq, padding);
    };
    detail::SegmentIndex index{list("Segments::q", q, extent.queries),
                               list("Segments::kv", kv, extent.keys)};
    // A few queries have few tiles to skip, and renumbering would cost more than asking.
    if (extent.queries <= detail::word_bits || !index.kv.is_shuffled(extent.keys)) return index;
    return detail::renumbered(index, extent);
  }
};

}  // namespace flashway
