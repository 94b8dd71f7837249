// What a mask is: a type that answers two questions about a tile of queries and keys.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <numeric>
#include <span>

#include "flashway/blocks.h"

namespace flashway {

/// Consecutive tokens of one sequence.
struct Tokens {
  Index index = 0;     ///< The first one's index along the tensors' seq axis.
  Index position = 0;  ///< The first one's position.
  Index count = 0;     ///< At least 1.

  constexpr Index last_position() const { return position + count - 1; }

  /// `size` of these tokens, after skipping `skip`.
  constexpr Tokens slice(Index skip, Index size) const {
    return {index + skip, position + skip, size};
  }
};

/// A rectangle of (query, key) pairs of one head.
struct MaskTile {
  Index batch = 0;     ///< The index along the tensors' batch axis: 0 for packed sequences.
  Index sequence = 0;  ///< The number of the sequence: the same as `batch`, unless packed.
  Index head = 0;      ///< The query head.
  Tokens queries{};
  Tokens keys{};
};

/// How much of a tile is visible. `partial` is always a right answer, only a slower one.
enum class Visibility { hidden, partial, full };

/// A word for each key of a tile, whose bit i says that the tile's query i sees that key.
using KeyBits = std::span<std::uint64_t>;

/// What a mask depends on. The defaults are always safe.
struct MaskTraits {
  bool reads_query_positions = true;  ///< Then unequal lengths need Options::positions.
  bool reads_head = true;             ///< If not, the heads of a group share its answers.
  /// If not 0: the heads are this many equal runs, and those of a run share its answers.
  Index distinct_heads = 0;
  /// If not 0: it shows and hides whole blocks of this size, so tiles are best cut to match.
  BlockSizes blocks{};
  /// A query's visible keys may lie scattered. Calls then check whether gathering them is faster.
  bool scatters = false;
};

/// The sizes of a call, for a mask to check its own data against.
struct MaskExtent {
  Index batch = 0;
  Index sequences = 0;
  Index heads = 0;
  Index queries = 0;
  Index keys = 0;
};

namespace detail {

template <class M>
concept AnswersTiles = requires(const M& mask, const MaskTile& tile, KeyBits bits) {
  { mask.classify(tile) } -> std::same_as<Visibility>;
  mask.fill(tile, bits);
};

/// A mask that first builds, for one call, the object that answers in its place.
template <class M>
concept NeedsPreparing = requires(const M& mask, const MaskExtent& extent) {
  { mask.prepare(extent) } -> AnswersTiles;
};

}  // namespace detail

/// A mask has these const members, which several threads call at once:
///
///   Visibility classify(const MaskTile&);       for a tile of any size
///   void fill(const MaskTile&, KeyBits bits);   for at most 64 queries and 64 keys; sets every
///                                               word, and bits past the last query are ignored
///   MaskTraits traits();                        optional
///   void check(const MaskExtent&);              optional; throws if the mask does not fit the call
///   bool borrows_nothing();                     optional; a layer then keeps a copy for backward
///
/// In place of the first two it may have `auto prepare(const MaskExtent&)`, which is called once
/// for each call and returns an object that has them.
template <class M>
concept Mask = detail::AnswersTiles<M> || detail::NeedsPreparing<M>;

namespace detail {

inline constexpr Index word_bits = 64;
inline constexpr std::uint64_t all_bits = ~std::uint64_t{0};

/// A word with its lowest `count` bits set; `count` may be outside [0, 64].
constexpr std::uint64_t low_bits(Index count) {
  if (count <= 0) return 0;
  return count >= word_bits ? all_bits : (std::uint64_t{1} << count) - 1;
}

constexpr Visibility visibility(bool none, bool all) {
  if (none) return Visibility::hidden;
  return all ? Visibility::full : Visibility::partial;
}

/// Of the words that `fill` wrote for so many queries.
inline Visibility visibility_of(KeyBits bits, Index queries) {
  std::uint64_t any = 0;
  std::uint64_t every = all_bits;
  for (const std::uint64_t word : bits) {
    any |= word;
    every &= word;
  }
  return visibility((any & low_bits(queries)) == 0, (~every & low_bits(queries)) == 0);
}

/// The visibility of two tiles taken together.
constexpr Visibility joined(Visibility a, Visibility b) { return a == b ? a : Visibility::partial; }

/// The traits of a mask that asks two others.
constexpr MaskTraits joined(const MaskTraits& a, const MaskTraits& b) {
  const auto runs = [](const MaskTraits& of) { return of.reads_head ? of.distinct_heads : 1; };
  // Runs that do not nest count as unknown.
  const auto [fewer, more] = std::minmax({runs(a), runs(b)});
  const auto common = [](Index x, Index y) {
    return std::gcd(std::max<Index>(x, 0), std::max<Index>(y, 0));
  };
  return {a.reads_query_positions || b.reads_query_positions,
          a.reads_head || b.reads_head,
          fewer > 0 && more % fewer == 0 ? more : 0,
          {common(a.blocks.q, b.blocks.q), common(a.blocks.kv, b.blocks.kv)},
          a.scatters || b.scatters};
}

template <class M>
MaskTraits traits_of(const M& mask) {
  if constexpr (requires(M& any) { any.traits(); }) {
    static_assert(requires { mask.traits(); }, "flashway: a mask's traits() must be const");
    return mask.traits();
  } else {
    return {};
  }
}

/// Whether a copy of the mask stays as it is, whatever the caller does to its own memory.
template <class M>
bool is_self_contained(const M& mask) {
  if constexpr (requires { mask.borrows_nothing(); }) return mask.borrows_nothing();
  return false;
}

/// Checks a mask against a call. Returns what answers for it: mostly a reference to the mask.
template <Mask M>
decltype(auto) prepared(const M& mask, const MaskExtent& extent) {
  if constexpr (requires(M& any) { any.check(extent); }) {
    static_assert(requires { mask.check(extent); }, "flashway: a mask's check() must be const");
    mask.check(extent);
  }
  if constexpr (NeedsPreparing<M>) {
    return mask.prepare(extent);
  } else {
    return mask;
  }
}

}  // namespace detail
}  // namespace flashway
