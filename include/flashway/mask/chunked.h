#pragma once

#include <algorithm>

#include "flashway/mask/concept.h"

namespace flashway {

/// Cuts the positions into chunks of `size`; a query sees the keys of its own chunk.
struct Chunked {
  Index size = 0;

  Visibility classify(const MaskTile& tile) const {
    const Index first_query = start(tile.queries.position);
    const Index last_query = start(tile.queries.last_position());
    const Index first_key = start(tile.keys.position);
    const Index last_key = start(tile.keys.last_position());
    return detail::visibility(last_key < first_query || last_query < first_key,
                              first_query == last_key && first_key == last_query);
  }

  void fill(const MaskTile& tile, KeyBits bits) const {
    Index key = tile.keys.position;
    for (std::uint64_t& word : bits) {
      const Index first = start(key++) - tile.queries.position;
      word = detail::low_bits(first + span()) & ~detail::low_bits(first);
    }
  }

  static bool borrows_nothing() { return true; }

  static MaskTraits traits() { return {.reads_head = false}; }

  void check(const MaskExtent& /*extent*/) const {
    detail::require(size >= 1, "Chunked has size ", size, "; expected 1 or more");
  }

 private:
  /// A larger size makes the same chunks of the legal positions, but could overflow.
  Index span() const { return std::min(size, 2 * detail::max_position); }

  /// Where the chunk of a position begins. Positions may be negative.
  Index start(Index position) const {
    const Index remainder = position % span();
    return position - (remainder < 0 ? remainder + span() : remainder);
  }
};

}  // namespace flashway
