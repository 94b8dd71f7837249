// A picture of a mask, tile by tile.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <ostream>
#include <vector>

#include "flashway/blocks.h"
#include "flashway/mask/concept.h"
#include "flashway/span.h"

namespace flashway {

/// Which part of a mask to look at.
struct TileMapOptions {
  BlockSizes tile{};       ///< A size that is left out is 64.
  Index query_offset = 0;  ///< The first query's position; keys - queries for bottom right.
  Index batch = 1;         ///< The sizes of the call that the mask is meant for.
  Index heads = 1;
  Index row = 0;  ///< The batch row and head to show.
  Index head = 0;
};

/// The visibility of each tile of a mask. Printing it shows `#` for a full tile, `+` for a partial
/// one and `.` for a hidden one, with queries going down, and then the share of work skipped.
class TileMap {
 public:
  /// Looks at the mask as a call with these lengths would.
  template <Mask M>
  TileMap(const M& mask, Index queries, Index keys, const TileMapOptions& options = {}) {
    using detail::require;
    require(0 <= std::min(queries, keys) && std::max(queries, keys) <= detail::max_seq,
            "TileMap has ", queries, " queries and ", keys, " keys; expected 0 to ",
            detail::max_seq);
    require(options.tile.q >= 0 && options.tile.kv >= 0, "TileMap has tiles of ", options.tile.q,
            " × ", options.tile.kv, "; expected positive sizes, or 0 for 64");
    const BlockSizes size{options.tile.q > 0 ? options.tile.q : 64,
                          options.tile.kv > 0 ? options.tile.kv : 64};
    require(0 <= options.row && options.row < options.batch && 0 <= options.head &&
                options.head < options.heads,
            "TileMap shows row ", options.row, " and head ", options.head,
            "; expected them within a batch of ", options.batch, " with ", options.heads, " heads");
    detail::check_values("TileMap's query_offset", options.query_offset, 1, -detail::max_position,
                         detail::max_position);
    const auto oracle =
        detail::make_oracle(mask, {options.batch, options.batch, options.heads, queries, keys});
    const MaskTile all{
        options.row, options.row, options.head, {0, options.query_offset, queries}, {0, 0, keys}};
    double skipped_pairs = 0;
    for_each_tile(all, size, [&](const MaskTile& tile) {
      if (tile.keys.index == 0) tiles_.emplace_back();
      tiles_.back().push_back(exact_visibility(oracle, tile));
      if (tiles_.back().back() != Visibility::hidden) return;
      skipped_pairs += static_cast<double>(tile.queries.count * tile.keys.count);
    });
    if (!tiles_.empty()) skipped_ = skipped_pairs / static_cast<double>(queries * keys);
  }

  /// [row of query tiles][column of key tiles]
  const std::vector<std::vector<Visibility>>& tiles() const { return tiles_; }

  /// The share of all pairs that lie in hidden tiles, from 0 to 1.
  double skipped() const { return skipped_; }

  friend std::ostream& operator<<(std::ostream& stream, const TileMap& map) {
    for (const auto& row : map.tiles_) {
      for (const Visibility tile : row) stream << ".+#"[static_cast<int>(tile)];
      stream << '\n';
    }
    return stream << std::lround(100 * map.skipped_) << "% skipped\n";
  }

 private:
  template <class Visit>
  static void for_each_tile(const MaskTile& all, BlockSizes size, const Visit& visit) {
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
  static Visibility exact_visibility(const detail::TileOracle& mask, const MaskTile& tile) {
    const Visibility claimed = mask.classify(tile);
    if (claimed != Visibility::partial) return claimed;
    bool none = true;
    bool all = true;
    for_each_tile(tile, {detail::word_bits, detail::word_bits}, [&](const MaskTile& part) {
      std::array<std::uint64_t, detail::word_bits> words{};
      const KeyBits bits(words.data(), detail::to_size(part.keys.count));
      mask.fill(part, bits);
      const std::uint64_t queries = detail::low_bits(part.queries.count);
      for (const std::uint64_t word : bits) {
        none &= (word & queries) == 0;
        all &= (word & queries) == queries;
      }
    });
    return detail::visibility(none, all);
  }

  std::vector<std::vector<Visibility>> tiles_;
  double skipped_ = 0;
};

}  // namespace flashway
