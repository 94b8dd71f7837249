// The question that gathering asks of a mask: which of these keys does one query see?
#pragma once

#include <algorithm>
#include <array>

#include "flashway/mask/concept.h"

namespace flashway::detail {

inline constexpr Index row_words = 64;
inline constexpr Index row_keys = row_words * word_bits;

/// Bit j says that a tile's one query sees its key j. Bits past the last key are ignored.
using RowBits = std::array<std::uint64_t, row_words>;

inline std::size_t words_of(const Tokens& keys) { return to_size(ceil_div(keys.count, word_bits)); }

/// Shows the keys of a range that counts from the row's first key.
inline void show_keys(Range keys, RowBits& row) {
  for (Index word = keys.begin / word_bits; word * word_bits < keys.end; ++word) {
    row[to_size(word)] |=
        low_bits(keys.end - word * word_bits) & ~low_bits(keys.begin - word * word_bits);
  }
}

/// Any mask can answer through its two members, by bisection.
template <AnswersTiles M>
void fill_row_by_tiles(const M& mask, MaskTile tile, std::uint64_t* words) {
  const Tokens keys = tile.keys;
  if (const Visibility visibility = mask.classify(tile); visibility != Visibility::partial) {
    std::fill_n(words, words_of(keys), visibility == Visibility::full ? all_bits : 0);
  } else if (keys.count <= word_bits) {
    std::uint64_t by_key[word_bits];
    mask.fill(tile, KeyBits(by_key, to_size(keys.count)));
    *words = 0;
    for (Index key = 0; key < keys.count; ++key) *words |= (by_key[key] & 1) << key;
  } else {
    const Index half = ceil_div(keys.count, word_bits) / 2 * word_bits;
    tile.keys = keys.slice(0, half);
    fill_row_by_tiles(mask, tile, words);
    tile.keys = keys.slice(half, keys.count - half);
    fill_row_by_tiles(mask, tile, words + half / word_bits);
  }
}

/// For a tile of one query and at most `row_keys` keys. The masks that scatter know a faster way.
template <AnswersTiles M>
void read_row(const M& mask, const MaskTile& tile, RowBits& row) {
  if constexpr (requires { mask.fill_row(tile, row); }) {
    mask.fill_row(tile, row);
  } else {
    fill_row_by_tiles(mask, tile, row.data());
  }
}

}  // namespace flashway::detail
