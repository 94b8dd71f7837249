// The visibility of a tile, where `partial` is not good enough as a guess.
#pragma once

#include <algorithm>
#include <array>

#include "flashway/blocks.h"
#include "flashway/mask/concept.h"

namespace flashway::detail {

/// Calls visit(MaskTile) for the parts of `all`, row by row.
template <class Visit>
void for_each_part(const MaskTile& all, BlockSizes size, const Visit& visit) {
  MaskTile tile = all;
  for (Index query = 0; query < all.queries.count; query += tile.queries.count) {
    tile.queries = all.queries.slice(query, std::min(size.q, all.queries.count - query));
    for (Index key = 0; key < all.keys.count; key += tile.keys.count) {
      tile.keys = all.keys.slice(key, std::min(size.kv, all.keys.count - key));
      visit(tile);
    }
  }
}

/// Like the kernels, reads the bits where the mask is unsure.
inline Visibility exact_visibility(const TileOracle& mask, const MaskTile& tile) {
  const Visibility claimed = mask.classify(tile);
  if (claimed != Visibility::partial) return claimed;
  bool none = true;
  bool all = true;
  for_each_part(tile, {word_bits, word_bits}, [&](const MaskTile& part) {
    std::array<std::uint64_t, word_bits> words{};
    const KeyBits bits(words.data(), to_size(part.keys.count));
    mask.fill(part, bits);
    const std::uint64_t queries = low_bits(part.queries.count);
    for (const std::uint64_t word : bits) {
      none &= (word & queries) == 0;
      all &= (word & queries) == queries;
    }
  });
  return visibility(none, all);
}

}  // namespace flashway::detail
