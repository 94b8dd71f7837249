#pragma once

#include <limits>

#include "flashway/mask/concept.h"
#include "flashway/span.h"

namespace flashway {

/// Every query sees the keys at positions below `length`. `Causal{} | Prefix{n}` is a prefix LM.
struct Prefix {
  PerRow length{};

  Visibility classify(const MaskTile& tile) const {
    const Index end = length[tile.sequence];
    return detail::visibility(tile.keys.position >= end, tile.keys.last_position() < end);
  }

  void fill(const MaskTile& tile, KeyBits bits) const {
    const Index end = length[tile.sequence];
    Index key = tile.keys.position;
    for (std::uint64_t& word : bits) word = key++ < end ? detail::all_bits : 0;
  }

  static MaskTraits traits() { return {.reads_query_positions = false, .reads_head = false}; }

  void check(const MaskExtent& extent) const {
    detail::check_values("Prefix::length", length, extent.sequences, 0,
                         std::numeric_limits<Index>::max());
  }
};

}  // namespace flashway
