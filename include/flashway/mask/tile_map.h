// A picture of a mask, tile by tile.
#pragma once

#include <algorithm>
#include <cmath>
#include <ostream>
#include <vector>

#include "flashway/blocks.h"
#include "flashway/detail/erased_mask.h"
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
    const auto erased =
        detail::erase_mask(mask, {options.batch, options.batch, options.heads, queries, keys});
    const MaskTile all{
        options.row, options.row, options.head, {0, options.query_offset, queries}, {0, 0, keys}};
    double skipped_pairs = 0;
    detail::for_each_part(all, size, [&](const MaskTile& tile) {
      if (tile.keys.index == 0) tiles_.emplace_back();
      tiles_.back().push_back(detail::exact_visibility(erased, tile));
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
  std::vector<std::vector<Visibility>> tiles_;
  double skipped_ = 0;
};

}  // namespace flashway
