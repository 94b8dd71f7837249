// The compact form of any mask: a bit for each pair, but only in the squares that need them.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "flashway/detail/bit_rows.h"
#include "flashway/detail/row_bits.h"

namespace flashway::detail {

/// Cuts the pairs into squares of 64 × 64, and lists for each *band* of 64 queries those that are
/// not hidden. A partial square has a word for each key, as the kernels want them.
class BlockBits {
 public:
  static constexpr std::size_t full = ~std::size_t{0};

  /// One partial square, or all the full ones that lie side by side.
  struct Run {
    Range keys;
    std::size_t square;  ///< Its place in squares(), or `full`.

    bool is_full() const { return square == full; }
  };

  /// `mask` is asked by index, about whole squares.
  template <AnswersTiles M>
  BlockBits(const PairAxes& shape, const M& mask)
      : shape_(shape), bands_(ceil_div(shape.queries, word_bits)) {
    for (Index plane = 0; !is_empty(shape) && plane < shape.batch * shape.heads; ++plane) {
      const Index batch = plane / shape.heads;
      for (Index query = 0; query < shape.queries; query += word_bits) {
        const Tokens queries{query, query, std::min(word_bits, shape.queries - query)};
        append(mask, {batch, batch, plane % shape.heads, queries, {0, 0, shape.keys}});
        band_starts_.push_back(std::ssize(runs_));
      }
    }
  }

  const PairAxes& shape() const { return shape_; }
  std::span<const BitSquare> squares() const { return squares_; }

  /// The bands count on through the heads and the batch.
  std::span<const Run> runs_of(Index band) const {
    return {runs_.begin() + band_starts_[to_size(band)],
            runs_.begin() + band_starts_[to_size(band + 1)]};
  }

  Visibility classify(const MaskTile& tile) const {
    const Index end = tile.keys.index + tile.keys.count;
    const Index end_band = ceil_div(tile.queries.index + tile.queries.count, word_bits);
    bool none = true;
    bool all = true;
    for (Index band = tile.queries.index / word_bits; band < end_band && (none || all); ++band) {
      const std::span<const Run> runs = runs_from(tile, band);
      none = none && hides_all(tile, band, runs);
      all &= !runs.empty() && runs[0].is_full() && runs[0].keys.begin <= tile.keys.index &&
             runs[0].keys.end >= end;
    }
    return visibility(none, all);
  }

  void fill(const MaskTile& tile, KeyBits bits) const {
    std::fill(bits.begin(), bits.end(), 0);
    const Index end = tile.keys.index + tile.keys.count;
    const Index end_band = ceil_div(tile.queries.index + tile.queries.count, word_bits);
    for (Index band = tile.queries.index / word_bits; band < end_band; ++band) {
      const Index shift = band * word_bits - tile.queries.index;
      for (const Run& run : runs_from(tile, band)) {
        if (run.keys.begin >= end) break;
        const Index last = std::min(end, run.keys.end) - 1;
        for (Index key = std::max(tile.keys.index, run.keys.begin); key <= last; ++key) {
          const std::uint64_t word =
              run.is_full() ? all_bits : squares_[run.square][to_size(key - run.keys.begin)];
          bits[to_size(key - tile.keys.index)] |= shift > 0 ? word << shift : word >> -shift;
        }
      }
    }
  }

  void fill_row(const MaskTile& tile, RowBits& row) const {
    row.fill(0);
    const Index query = tile.queries.index % word_bits;
    for (const Run& run : runs_from(tile, tile.queries.index / word_bits)) {
      const Index first = run.keys.begin - tile.keys.index;
      if (first >= tile.keys.count) break;
      if (run.is_full()) {
        show_keys({std::max<Index>(first, 0), std::min(first + run.keys.size(), tile.keys.count)},
                  row);
        continue;
      }
      const std::uint64_t seen = bit_of_each_word(squares_[run.square], query);
      const Index shift = first & (word_bits - 1);
      const Index word = (first - shift) / word_bits;
      if (word >= 0) row[to_size(word)] |= seen << shift;
      if (shift > 0 && word + 1 < row_words) row[to_size(word + 1)] |= seen >> (word_bits - shift);
    }
  }

 private:
  static std::uint64_t bit_of_each_word(const BitSquare& square, Index bit) {
    std::uint64_t found = 0;
#pragma GCC unroll 8
    for (std::size_t key = square.size(); key-- > 0;) found = 2 * found + (square[key] >> bit & 1);
    return found;
  }

  /// A band's runs, from the first that ends after the tile's first key.
  std::span<const Run> runs_from(const MaskTile& tile, Index band) const {
    const auto runs = runs_of((tile.batch * shape_.heads + tile.head) * bands_ + band);
    return {std::partition_point(runs.begin(), runs.end(),
                                 [&](const Run& run) { return run.keys.end <= tile.keys.index; }),
            runs.end()};
  }

  /// Exact, so that the keys are split as for the same pairs in another form. The form is chosen
  /// for a whole batch, and must not change a row's bits.
  bool hides_all(const MaskTile& tile, Index band, std::span<const Run> runs) const {
    const Index first_query = tile.queries.index - band * word_bits;
    const std::uint64_t queries =
        low_bits(first_query + tile.queries.count) & ~low_bits(first_query);
    const Index end = tile.keys.index + tile.keys.count;
    for (const Run& run : runs) {
      if (run.keys.begin >= end) break;
      if (run.is_full()) return false;
      for (Index key = std::max(tile.keys.index, run.keys.begin); key < std::min(end, run.keys.end);
           ++key) {
        if ((squares_[run.square][to_size(key - run.keys.begin)] & queries) != 0) return false;
      }
    }
    return true;
  }

  template <class M>
  void append(const M& mask, const MaskTile& tile) {
    const Visibility claimed = mask.classify(tile);
    if (claimed == Visibility::hidden) return;
    const Range keys{tile.keys.index, tile.keys.index + tile.keys.count};
    if (claimed == Visibility::full) return append_full(keys);
    if (keys.size() > word_bits) {
      const Index half = ceil_div(keys.size(), word_bits) / 2 * word_bits;
      MaskTile part = tile;
      for (const Tokens& some :
           {tile.keys.slice(0, half), tile.keys.slice(half, keys.size() - half)}) {
        part.keys = some;
        append(mask, part);
      }
      return;
    }

    BitSquare square{};
    const KeyBits words = KeyBits(square).first(to_size(keys.size()));
    mask.fill(tile, words);
    const Visibility found = visibility_of(words, tile.queries.count);
    if (found == Visibility::full) append_full(keys);
    if (found != Visibility::partial) return;
    runs_.push_back({keys, squares_.size()});
    squares_.push_back(square);
  }

  void append_full(Range keys) {
    if (std::ssize(runs_) > band_starts_.back() && runs_.back().is_full() &&
        runs_.back().keys.end == keys.begin) {
      runs_.back().keys.end = keys.end;
    } else {
      runs_.push_back({keys, full});
    }
  }

  PairAxes shape_;
  Index bands_;
  std::vector<Index> band_starts_{0};  ///< Where each band's runs begin.
  std::vector<Run> runs_;
  std::vector<BitSquare> squares_;
};

}  // namespace flashway::detail
