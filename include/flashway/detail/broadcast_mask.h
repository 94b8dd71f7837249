// Asks a stored mask, whose axes of size 1 stand for all of a call's.
#pragma once

#include <algorithm>

#include "flashway/detail/row_bits.h"
#include "flashway/view.h"

namespace flashway::detail {

/// The tile with each axis of size 1 in `shape` cut down to its one stored element.
constexpr MaskTile stored_part(MaskTile tile, const PairAxes& shape) {
  if (shape.batch == 1) tile.batch = 0;
  if (shape.heads == 1) tile.head = 0;
  if (shape.queries == 1) tile.queries = {.count = 1};
  if (shape.keys == 1) tile.keys = {.count = 1};
  return tile;
}

template <AnswersTiles Stored>
void fill_broadcast(const Stored& mask, const PairAxes& shape, const MaskTile& tile, KeyBits bits) {
  const MaskTile part = stored_part(tile, shape);
  mask.fill(part, bits.first(to_size(part.keys.count)));
  if (shape.keys == 1) std::fill(bits.begin() + 1, bits.end(), bits[0]);
  if (shape.queries > 1) return;
  for (std::uint64_t& word : bits) word = 0 - (word & 1);
}

template <AnswersTiles Stored>
void fill_broadcast_row(const Stored& mask, const PairAxes& shape, const MaskTile& tile,
                        RowBits& row) {
  mask.fill_row(stored_part(tile, shape), row);
  if (shape.keys == 1) row.fill(0 - (row[0] & 1));
}

}  // namespace flashway::detail
