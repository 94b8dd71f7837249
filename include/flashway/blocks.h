// Block-size policies. They change speed and rounding, never the meaning of a call.
#pragma once

#include <concepts>

#include "flashway/index.h"

namespace flashway {

/// Block sizes chosen at run time. A field that is 0 is chosen as by AutoBlocks. Masks also use
/// this pair of numbers, for blocks of their own.
struct BlockSizes {
  Index q = 0;   ///< The queries of a task, which share each key block with their group's heads.
  Index kv = 0;  ///< The keys that are packed and multiplied at a time.

  constexpr BlockSizes block_sizes() const { return *this; }
  friend bool operator==(const BlockSizes&, const BlockSizes&) = default;
};

/// Derives the sizes from the shape, the type and the CPU's caches.
struct AutoBlocks {
  static constexpr BlockSizes block_sizes() { return {}; }
};

/// Block sizes fixed at compile time.
template <Index Q, Index KV>
struct FixedBlocks {
  static_assert(Q > 0 && KV > 0, "flashway: FixedBlocks<Q, KV> needs two positive sizes");
  static constexpr BlockSizes block_sizes() { return {.q = Q, .kv = KV}; }
};

/// A type with `BlockSizes block_sizes() const`.
template <class B>
concept BlockPolicy = requires(const B& policy) {
  { policy.block_sizes() } -> std::same_as<BlockSizes>;
};

/// The channels that the kernel's own tiles reserve for a head size. Callers never pad, and the
/// matmuls stop at the last real channel.
constexpr Index padded_head_dim(Index dim) { return detail::round_up(dim, 128); }

}  // namespace flashway
