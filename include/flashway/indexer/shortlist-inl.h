// Keeps the best of a stream of keys, without sorting them.
//
// A key that does not beat a threshold is dropped at the cost of one lane of a comparison. The
// others are appended, and when they are twice too many, the worse half goes and the threshold
// rises. On scores in random order that happens about log₂(keys / count) times.
#ifndef FLASHWAY_INDEXER_SHORTLIST_INL_H
#define FLASHWAY_INDEXER_SHORTLIST_INL_H

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/simd/integers-inl.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// An integer in the order of the scores, in which both zeros are equal and every NaN is highest.
using Rank = std::int32_t;
using Ranks = hn::Vec<decltype(di)>;

/// Below the rank of any score, -∞ included.
inline constexpr Rank no_rank = std::numeric_limits<Rank>::min();

HWY_INLINE Ranks ranks_of(Vector scores) {
  const Ranks bits = hn::BitCast(di, scores);
  const Ranks highest = hn::Set(di, std::numeric_limits<Rank>::max());
  const Ranks size = hn::And(bits, highest);
  const auto is_nan = hn::Gt(size, hn::BitCast(di, splat(infinity)));
  return hn::IfThenElse(is_nan, highest, hn::IfNegativeThenElse(bits, hn::Neg(size), size));
}

/// Keys have to come in rising order of index, and they stay in it. A later key therefore loses a
/// tie by failing to beat the threshold.
class Shortlist {
 public:
  /// For the best `count` of at most `keys` keys.
  Shortlist(Arena& arena, Index count, Index keys)
      : count_(count),
        limit_(2 * std::min(count, keys)),
        // An offer may pass the limit by a tile, and a search pads to a whole vector.
        ranks_(arena.take<Rank>(std::min(limit_, keys) + word_bits + widest_vector)),
        keys_(arena.take<std::int32_t>(std::min(limit_, keys) + word_bits)) {}

  void clear() {
    size_ = 0;
    threshold_ = no_rank;
  }

  /// Offers those of 64 keys whose bits are set in `visible`.
  void offer(Index first_key, std::uint64_t visible, const float* scores) {
    alignas(64) Rank ranks[word_bits];
    for (Index i = 0; i < word_bits; i += vector_lanes)
      hn::Store(ranks_of(load(scores + i)), di, ranks + i);
    append(ranks, word_bits, visible, [&](Index i) { return first_key + i; });
  }

  /// Offers all keys of a list that has been cut.
  void offer(const Shortlist& later) {
    for (Index skip = 0; skip < later.size_; skip += word_bits) {
      const Index count = std::min(word_bits, later.size_ - skip);
      append(later.ranks_ + skip, count, low_bits(count),
             [&](Index i) { return later.keys_[skip + i]; });
    }
  }

  /// Leaves only the best `count` keys.
  void cut() {
    if (size_ <= count_) return;
    std::fill(ranks_ + size_, ranks_ + round_up(size_, vector_lanes), no_rank);
    threshold_ = last_rank_kept();
    Index ties = count_ - count_above(threshold_);
    Index kept = 0;
    for (Index i = 0, size = size_; i < size; ++i) {  // Without branches, which would be guesses.
      const Rank rank = ranks_[i];
      ranks_[kept] = rank;
      keys_[kept] = keys_[i];
      const Index is_kept_tie = Index{rank == threshold_} & Index{ties > 0};
      ties -= is_kept_tie;
      kept += Index{rank > threshold_} + is_kept_tie;
    }
    size_ = kept;
  }

  Span<const std::int32_t> keys() const { return {keys_, size_}; }

 private:
  template <class KeyAt>
  HWY_INLINE void append(const Rank* ranks, Index count, std::uint64_t offered,
                         const KeyAt& key_at) {
    std::uint64_t better = 0;
    for (Index i = 0; i < count; i += vector_lanes) {
      const auto beats = hn::Gt(hn::Load(di, ranks + i), hn::Set(di, threshold_));
      better |= bits_of(hn::RebindMask(df, beats)) << i;
    }
    for (better &= offered; better != 0; better &= better - 1, ++size_) {
      const int i = std::countr_zero(better);
      ranks_[size_] = ranks[i];
      keys_[size_] = static_cast<std::int32_t>(key_at(i));
    }
    if (size_ > limit_) cut();
  }

  Index count_above(Rank rank) const {
    Ranks counts = hn::Zero(di);
    for (Index i = 0; i < size_; i += vector_lanes) {
      const auto above = hn::Gt(hn::Load(di, ranks_ + i), hn::Set(di, rank));
      counts = hn::Sub(counts, hn::VecFromMask(di, above));
    }
    return hn::ReduceSum(di, counts);
  }

  /// The lowest rank that fewer than `count` keys are above, by bisection: 32 passes of vector
  /// comparisons take less time than the branches of a quickselect, and the same on any data.
  Rank last_rank_kept() const {
    Index low = no_rank;
    Index high = std::numeric_limits<Rank>::max();
    while (low < high) {
      const Index middle = low + (high - low) / 2;
      if (count_above(static_cast<Rank>(middle)) < count_) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return static_cast<Rank>(low);
  }

  Index count_;
  Index limit_;
  Rank* ranks_;
  std::int32_t* keys_;
  Index size_ = 0;
  Rank threshold_ = no_rank;
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_INDEXER_SHORTLIST_INL_H
#include "flashway/indexer/shortlist-inl.h"
#endif
#endif
