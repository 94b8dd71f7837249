// A stored mask as two arrays, which every framework can carry. `tiles` is [batch, heads, rows,
// columns], for squares of 64 × 64 pairs: 0 is hidden, 1 is full, and n is row n - 2 of `squares`.
// Such a row has two 32-bit words for each key, with a bit for each query.
#pragma once

#include <vector>

#include "program.h"

namespace flashway::python {

struct StoredArrays {
  std::vector<std::int32_t> tiles;
  std::vector<detail::BitSquare> squares;

  StoredArrays(const DenseMask& mask, const PairAxes& shape) {
    for (Index plane = 0; plane < shape.batch * shape.heads; ++plane) {
      const MaskTile all{
          plane / shape.heads, 0, plane % shape.heads, {0, 0, shape.queries}, {0, 0, shape.keys}};
      detail::for_each_part(all, {detail::word_bits, detail::word_bits}, [&](const MaskTile& tile) {
        const Visibility visibility = mask.classify(tile);
        tiles.push_back(visibility == Visibility::full ? 1 : 0);
        if (visibility != Visibility::partial) return;
        tiles.back() = static_cast<std::int32_t>(squares.size() + 2);
        mask.fill(tile, KeyBits(squares.emplace_back()).first(detail::to_size(tile.keys.count)));
      });
    }
  }
};

/// Answers for whole squares.
struct StoredSquares {
  PairView<const std::int32_t> tiles;
  PairView<const std::int32_t> squares;

  const std::int32_t* entry(const MaskTile& tile, Index skip = 0) const {
    return tiles.address(tile.batch, tile.head, tile.queries.index / detail::word_bits,
                         (tile.keys.index + skip) / detail::word_bits);
  }

  Visibility classify(const MaskTile& tile) const {
    bool none = true;
    bool all = true;
    for (Index skip = 0; skip < tile.keys.count && (none || all); skip += detail::word_bits) {
      none &= *entry(tile, skip) == 0;
      all &= *entry(tile, skip) == 1;
    }
    return detail::visibility(none, all);
  }

  void fill(const MaskTile& tile, KeyBits bits) const {
    const Index row = Index{*entry(tile)} - 2;
    require(0 <= row && row < squares.shape().queries,
            "a stored mask names a square that it lacks");
    const auto half = [&](Index at) {
      return std::uint64_t{static_cast<std::uint32_t>(*squares.address(0, 0, row, at))};
    };
    for (Index key = 0; std::uint64_t& word : bits) {
      word = half(2 * key) | half(2 * key + 1) << 32;
      ++key;
    }
  }
};

inline DenseMask read_stored_mask(Program& program) {
  const Index queries = program.number();
  const Index keys = program.number();
  const Array& tiles = program.array();
  const Array& squares = program.array();
  require(tiles.type == Type::i32 && squares.type == Type::i32 &&
              tiles.shape[2] == detail::ceil_div(queries, detail::word_bits) &&
              tiles.shape[3] == detail::ceil_div(keys, detail::word_bits) &&
              squares.shape[3] == 2 * detail::word_bits,
          "a stored mask's arrays are not those that flashway.stored made");
  return DenseMask(detail::BlockBits(
      {tiles.shape[0], tiles.shape[1], queries, keys},
      StoredSquares{tiles.pair_view<std::int32_t>(), squares.pair_view<std::int32_t>()}));
}

}  // namespace flashway::python
