// Answers tile questions from sorted lists of key blocks.
#pragma once

#include <algorithm>
#include <bit>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "flashway/detail/row_bits.h"
#include "flashway/view.h"

namespace flashway::detail {

/// Each list in rising order, without repeats, one after another.
struct SortedLists {
  std::vector<std::int32_t> blocks;
  std::vector<Index> starts{0};

  void end_list() {
    const auto first = blocks.begin() + starts.back();
    if (std::adjacent_find(first, blocks.end(), std::greater_equal()) != blocks.end()) sort(first);
    starts.push_back(std::ssize(blocks));
  }

 private:
  /// Comparing a top-k list would take as long as attending to it, so it goes through a bitmap.
  void sort(std::vector<std::int32_t>::iterator first) {
    const Index words = *std::max_element(first, blocks.end()) / word_bits + 1;
    if (words > 16 * (blocks.end() - first)) {
      std::sort(first, blocks.end());
      blocks.erase(std::unique(first, blocks.end()), blocks.end());
      return;
    }
    marks_.assign(to_size(words), 0);
    for (const Index block : std::span(first, blocks.end()))
      marks_[to_size(block / word_bits)] |= std::uint64_t{1} << block % word_bits;
    for (Index word = 0; word < words; ++word) {
      for (std::uint64_t bits = marks_[to_size(word)]; bits != 0; bits &= bits - 1)
        *first++ = static_cast<std::int32_t>(word * word_bits + std::countr_zero(bits));
    }
    blocks.erase(first, blocks.end());
  }

  std::vector<std::uint64_t> marks_;
};

struct BlockLists {
  std::shared_ptr<const SortedLists> sorted;
  PairAxes shape;
  BlockSizes size;
  Index heads_per_list;

  Visibility classify(const MaskTile& tile) const {
    const Range keys = blocks_of(tile.keys, size.kv);
    const Range queries = blocks_of(tile.queries, size.q);
    bool none = true;
    bool all = true;
    for (Index block = queries.begin; block < queries.end && (none || all); ++block) {
      const Index seen = std::ssize(listed(tile, block, keys));
      none &= seen == 0;
      all &= seen == keys.size();
    }
    return visibility(none, all);
  }

  void fill(const MaskTile& tile, KeyBits bits) const {
    std::fill(bits.begin(), bits.end(), 0);
    const Range queries = blocks_of(tile.queries, size.q);
    for (Index block = queries.begin; block < queries.end; ++block) {
      const Index query = block * size.q - tile.queries.index;
      const std::uint64_t word = low_bits(query + size.q) & ~low_bits(query);
      for (const Index seen : listed(tile, block, blocks_of(tile.keys, size.kv))) {
        const Index first = seen * size.kv - tile.keys.index;
        const Index end = std::min(first + size.kv, tile.keys.count);
        for (Index key = std::max<Index>(first, 0); key < end; ++key) {
          bits[to_size(key)] |= word;
        }
      }
    }
  }

  void fill_row(const MaskTile& tile, RowBits& row) const {
    row.fill(0);
    const Index block = tile.queries.index / size.q;
    for (const Index seen : listed(tile, block, blocks_of(tile.keys, size.kv))) {
      const Index first = seen * size.kv - tile.keys.index;
      if (size.kv == 1) {
        row[to_size(first) / word_bits] |= std::uint64_t{1} << to_size(first) % word_bits;
      } else {
        show_keys({std::max<Index>(first, 0), std::min(first + size.kv, tile.keys.count)}, row);
      }
    }
  }

 private:
  static Range blocks_of(const Tokens& tokens, Index size) {
    return {tokens.index / size, ceil_div(tokens.index + tokens.count, size)};
  }

  /// The part of a query block's list that lies within `keys`.
  std::span<const std::int32_t> listed(const MaskTile& tile, Index query_block, Range keys) const {
    const Index plane =
        (shape.batch > 1 ? tile.batch : 0) * shape.heads + tile.head / heads_per_list;
    const auto list = to_size(plane * shape.queries + (shape.queries > 1 ? query_block : 0));
    const auto end = sorted->blocks.begin() + sorted->starts[list + 1];
    const auto first =
        std::lower_bound(sorted->blocks.begin() + sorted->starts[list], end, keys.begin);
    return {first, std::lower_bound(first, end, keys.end)};
  }
};

}  // namespace flashway::detail
