#pragma once

#include <algorithm>
#include <limits>

#include "flashway/mask/concept.h"

namespace flashway {

/// A query at position p sees the keys from p - left to p + right, both included.
struct Window {
  /// The size of a side that is left out.
  static constexpr Index unbounded = std::numeric_limits<Index>::max();

  Index left = unbounded;
  Index right = unbounded;

  /// The last `keys` keys, the query's own included.
  static Window causal(Index keys) {
    detail::require(keys >= 1, "Window::causal was given ", keys, " keys; expected 1 or more");
    return {.left = keys - 1, .right = 0};
  }

  Visibility classify(const MaskTile& tile) const {
    // The range of key position - query position over the tile.
    const Index lowest = tile.keys.position - tile.queries.last_position();
    const Index highest = tile.keys.last_position() - tile.queries.position;
    return detail::visibility(highest < -left || lowest > right,
                              lowest >= -left && highest <= right);
  }

  void fill(const MaskTile& tile, KeyBits bits) const {
    constexpr Index beyond_any_distance = 4 * detail::max_position;
    const Index level_query = tile.keys.position - tile.queries.position;
    Index first = level_query - std::min(right, beyond_any_distance);
    Index last = level_query + std::min(left, beyond_any_distance);
    for (std::uint64_t& word : bits) word = detail::low_bits(++last) & ~detail::low_bits(first++);
  }

  static bool borrows_nothing() { return true; }

  static MaskTraits traits() { return {.reads_head = false}; }

  void check(const MaskExtent& /*extent*/) const {
    detail::require(left >= 0 && right >= 0, "Window has left ", left, " and right ", right,
                    "; expected 0 or more (leave a side out to make it unbounded)");
  }
};

}  // namespace flashway
