#pragma once

#include "flashway/mask/concept.h"

namespace flashway {

/// A query sees the keys at or before its own position.
struct Causal {
  static Visibility classify(const MaskTile& tile) {
    return detail::visibility(tile.keys.position > tile.queries.last_position(),
                              tile.keys.last_position() <= tile.queries.position);
  }

  static void fill(const MaskTile& tile, KeyBits bits) {
    Index earlier_queries = tile.keys.position - tile.queries.position;
    for (std::uint64_t& word : bits) word = ~detail::low_bits(earlier_queries++);
  }

  static bool borrows_nothing() { return true; }

  static MaskTraits traits() { return {.reads_head = false}; }
};

}  // namespace flashway
