// Which tokens of a sequence each rank holds.
#pragma once

#include <algorithm>
#include <vector>

#include "flashway/index.h"

namespace flashway::mpi {

/// How a sequence is dealt out to n ranks.
enum class Layout {
  contiguous,  ///< Rank r holds chunk r of n.
  balanced,    ///< Rank r holds chunks r and 2n - 1 - r of 2n: equal work under a causal mask.
};

/// Consecutive tokens that a rank holds.
struct Chunk {
  Index global = 0;  ///< The first one's index in the whole sequence.
  Index local = 0;   ///< Its index in the rank's tensors.
  Index count = 0;
};

/// A sequence's length, dealt out to the ranks. Chunks differ in size by at most one token.
class Sharding {
 public:
  /// The arguments are checked on use, where an error can reach every rank.
  Sharding(Index length, int ranks, Layout layout = Layout::balanced)
      : length_(length), ranks_(ranks), layout_(layout) {}

  Index length() const { return length_; }
  int ranks() const { return ranks_; }
  Layout layout() const { return layout_; }

  /// A rank's chunks that are not empty, in the order of its tensors.
  std::vector<Chunk> chunks(int rank) const {
    detail::require(0 <= length_ && length_ <= detail::max_seq, "the Sharding has length ", length_,
                    "; expected 0 to ", detail::max_seq);
    detail::require(0 <= rank && rank < ranks_, "the Sharding has ", ranks_, " ranks, and no rank ",
                    rank);
    detail::require(layout_ == Layout::contiguous || layout_ == Layout::balanced,
                    "the Sharding has layout ", static_cast<int>(layout_), "; expected a Layout");
    const Index all = layout_ == Layout::balanced ? 2 * Index{ranks_} : ranks_;
    const auto start = [&](Index chunk) {
      return chunk * (length_ / all) + std::min(chunk, length_ % all);
    };
    std::vector<Chunk> held;
    const auto hold = [&](Index chunk) {
      const Index count = start(chunk + 1) - start(chunk);
      if (count > 0) held.push_back({start(chunk), held.empty() ? 0 : held[0].count, count});
    };
    hold(rank);
    if (layout_ == Layout::balanced) hold(all - 1 - rank);
    return held;
  }

  /// The length of a rank's tensors.
  Index tokens(int rank) const {
    const std::vector<Chunk> held = chunks(rank);
    return held.empty() ? 0 : held.back().local + held.back().count;
  }

  /// The index in the whole sequence of a rank's token number `local`.
  Index global_index(int rank, Index local) const {
    for (const Chunk& chunk : chunks(rank)) {
      if (chunk.local <= local && local < chunk.local + chunk.count)
        return chunk.global + local - chunk.local;
    }
    detail::refuse("rank ", rank, " holds ", tokens(rank), " tokens, and no token ", local);
  }

 private:
  Index length_;
  int ranks_;
  Layout layout_;
};

}  // namespace flashway::mpi
