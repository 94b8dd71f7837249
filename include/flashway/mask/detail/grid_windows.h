// Answers tile questions for windows on a row-major grid.
#pragma once

#include <algorithm>
#include <array>

#include "flashway/mask/concept.h"

namespace flashway::detail {

/// One axis. With dilation it falls apart into interleaved *strands*, each with plain windows.
struct WindowAxis {
  Index size = 1;
  Index window = 1;
  Index dilation = 1;

  /// The first and the last query that see a key. So does every one of its strand between them.
  Range seers(Index key) const {
    const Index strand = key % dilation;
    const Index step = key / dilation;
    const Index steps = ceil_div(size - strand, dilation);
    const Index first = step < window ? 0 : step - (window - 1) / 2;
    const Index last = step >= steps - window ? steps - 1 : step + window / 2;
    return {strand + first * dilation, strand + last * dilation + 1};
  }

  bool sees(Index query, Index key) const {
    return (query - key) % dilation == 0 && seers(key).overlaps({query, query + 1});
  }

  Visibility classify(Range queries, Range keys) const {
    if (queries.size() == 1 && keys.size() == 1) {
      return sees(queries.begin, keys.begin) ? Visibility::full : Visibility::hidden;
    }
    // A window reaches furthest where the edge has shifted it.
    const Index span = window * dilation;
    const Range reach{std::min(queries.begin - window / 2 * dilation, size - span),
                      std::max(queries.end + (window - 1) / 2 * dilation, span)};
    return visibility(!reach.overlaps(keys), dilation == 1 &&
                                                 seers(keys.end - 1).begin <= queries.begin &&
                                                 seers(keys.begin).end >= queries.end);
  }
};

class GridWindows {
 public:
  /// A grid with fewer axes has leading ones of size 1.
  explicit GridWindows(const std::array<WindowAxis, 3>& axes)
      : axes_(axes), row_(axes[2].size), tokens_(axes[0].size * axes[1].size * row_) {
    for (Index bit = 0; bit < word_bits; bit += axes[2].dilation)
      strand_bits_ |= std::uint64_t{1} << bit;
  }

  Visibility classify(const MaskTile& tile) const {
    const Range queries = on_grid(tile.queries);
    const Range keys = on_grid(tile.keys);
    if (queries.size() <= 0 || keys.size() <= 0) return Visibility::hidden;
    bool all = queries.size() == tile.queries.count && keys.size() == tile.keys.count;
    Index stride = tokens_;
    for (const WindowAxis& axis : axes_) {
      stride /= axis.size;
      const Visibility along = axis.classify(coordinates(queries, stride, axis.size),
                                             coordinates(keys, stride, axis.size));
      if (along == Visibility::hidden) return along;
      all &= along == Visibility::full;
    }
    return visibility(false, all);
  }

  /// Takes a row of the grid's queries against a row of its keys at a time.
  void fill(const MaskTile& tile, KeyBits bits) const {
    std::fill(bits.begin(), bits.end(), 0);
    for_each_row(on_grid(tile.queries), [&](Index query_row, Range queries) {
      for_each_row(on_grid(tile.keys), [&](Index key_row, Range keys) {
        const Index rows = axes_[1].size;
        if (!axes_[0].sees(query_row / rows, key_row / rows) ||
            !axes_[1].sees(query_row % rows, key_row % rows)) {
          return;
        }
        const Index first_bit = query_row * row_ + queries.begin - tile.queries.position;
        for (Index key = keys.begin; key < keys.end; ++key) {
          bits[to_size(key_row * row_ + key - tile.keys.position)] |= seen_by(queries, key)
                                                                      << first_bit;
        }
      });
    });
  }

 private:
  Range on_grid(const Tokens& tokens) const {
    return {std::max<Index>(0, tokens.position), std::min(tokens_, tokens.position + tokens.count)};
  }

  /// A range that holds the coordinate of each of some tokens along one axis.
  static Range coordinates(Range tokens, Index stride, Index size) {
    const Index first = tokens.begin / stride;
    const Index last = (tokens.end - 1) / stride;
    return first / size == last / size ? Range{first % size, last % size + 1} : Range{0, size};
  }

  /// Calls visit(the row's number, the tokens' columns in it).
  template <class Visit>
  void for_each_row(Range tokens, const Visit& visit) const {
    for (Index token = tokens.begin; token < tokens.end; token = (token / row_ + 1) * row_) {
      const Index row = token / row_;
      visit(row, Range{token % row_, std::min(row_, tokens.end - row * row_)});
    }
  }

  /// A bit for each of these columns whose window has the key's column.
  std::uint64_t seen_by(Range queries, Index key) const {
    const auto [first, end] = axes_[2].seers(key);
    const Index skip = first - queries.begin;
    const Index shift = skip >= 0 ? skip : round_up(-skip, axes_[2].dilation) + skip;
    if (shift >= word_bits) return 0;
    return strand_bits_ << shift & low_bits(std::min(end, queries.end) - queries.begin);
  }

  std::array<WindowAxis, 3> axes_;
  Index row_;
  Index tokens_;
  std::uint64_t strand_bits_ = 0;
};

}  // namespace flashway::detail
