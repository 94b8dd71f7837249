// A mask as one call sees it, asked by the tokens' indices alone.
#pragma once

#include <algorithm>
#include <vector>

#include "flashway/detail/bit_rows.h"
#include "flashway/detail/sequences.h"

namespace flashway::detail {

/// A pair that is in no sequence is hidden.
class MaskByIndex {
 public:
  MaskByIndex(const Call& call, const ErasedMask& mask) : mask_(mask) {
    for (Index number = 0; number < call.sequences(); ++number) {
      sequences_.push_back(sequence_at(call, number));
    }
  }

  Visibility classify(const MaskTile& tile) const {
    bool none = true;
    bool all = false;
    for_each_sequence(tile, [&](const MaskTile& part) {
      const Visibility claimed = mask_.classify(part);
      none &= claimed == Visibility::hidden;
      all = claimed == Visibility::full && part.queries.count == tile.queries.count &&
            part.keys.count == tile.keys.count;
    });
    return visibility(none, all);
  }

  void fill(const MaskTile& tile, KeyBits bits) const {
    std::fill(bits.begin(), bits.end(), 0);
    for_each_sequence(tile, [&](const MaskTile& part) {
      BitSquare words{};
      mask_.fill(part, KeyBits(words).first(to_size(part.keys.count)));
      for (Index key = 0; key < part.keys.count; ++key) {
        bits[to_size(part.keys.index - tile.keys.index + key)] |=
            (words[to_size(key)] & low_bits(part.queries.count))
            << (part.queries.index - tile.queries.index);
      }
    });
  }

 private:
  static Tokens within(const Tokens& sequence, const Tokens& tile) {
    const Index first = std::max(sequence.index, tile.index);
    const Index end = std::min(sequence.index + sequence.count, tile.index + tile.count);
    return sequence.slice(first - sequence.index, end - first);
  }

  /// Calls visit(MaskTile) for each sequence's part of the tile, with its positions.
  template <class Visit>
  void for_each_sequence(const MaskTile& tile, const Visit& visit) const {
    const auto lies_before = [&](const Sequence& sequence) {
      return std::pair(sequence.batch, sequence.queries.index + sequence.queries.count) <=
             std::pair(tile.batch, tile.queries.index);
    };
    for (auto at = std::partition_point(sequences_.begin(), sequences_.end(), lies_before);
         at != sequences_.end() && at->batch == tile.batch &&
         at->queries.index < tile.queries.index + tile.queries.count;
         ++at) {
      const MaskTile part{at->batch, at->number, tile.head, within(at->queries, tile.queries),
                          within(at->keys, tile.keys)};
      if (part.queries.count > 0 && part.keys.count > 0) visit(part);
    }
  }

  const ErasedMask& mask_;
  std::vector<Sequence> sequences_;
};

}  // namespace flashway::detail
