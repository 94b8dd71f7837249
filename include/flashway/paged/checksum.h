// The checksum of saved caches. docs/saved-caches.md defines it, so it never changes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "flashway/detail/buffer.h"

namespace flashway::detail {

/// Fletcher's two running sums in eight lanes, with a shift between the words so that their high
/// bits reach the low ones. It runs at about a copy's speed. Each step can be undone, so a change
/// to one word always shows. It is no defence against forgery.
class Checksum {
 public:
  /// `size` is a multiple of 64.
  void add(const std::byte* bytes, Index size) { pass<false>(bytes, size, nullptr); }

  /// The same, in one pass with a copy.
  void add_and_copy(const std::byte* bytes, Index size, std::byte* to) {
    pass<true>(bytes, size, to);
  }

  std::uint64_t value() const {
    std::uint64_t all = 0;
    for (const Lanes& lanes : {states_, sums_}) {
      for (const Pair& pair : lanes) {
        for (const int lane : {0, 1}) all = (all ^ all >> 29) * 0x9e3779b97f4a7c15 + pair[lane];
      }
    }
    return all;
  }

 private:
  /// Every CPU that flashway runs on has vectors of this size, so it needs no dispatch.
  using Pair [[gnu::vector_size(16)]] = std::uint64_t;
  struct Lanes {
    Pair pairs[4];
    const Pair* begin() const { return pairs; }
    const Pair* end() const { return pairs + 4; }
  };

  template <bool Copies>
  void pass(const std::byte* bytes, Index size, [[maybe_unused]] std::byte* to) {
    Lanes states = states_;  // Local copies, which the bytes cannot alias.
    Lanes sums = sums_;
    for (std::size_t line = 0; line < to_size(size); line += cache_line) {
#pragma GCC unroll 4
      for (std::size_t i = 0; i < 4; ++i) {
        Pair words;
        std::memcpy(&words, bytes + line + sizeof words * i, sizeof words);
        if constexpr (Copies) std::memcpy(to + line + sizeof words * i, &words, sizeof words);
        states.pairs[i] = (states.pairs[i] ^ states.pairs[i] >> 29) + words;
        sums.pairs[i] += states.pairs[i];
      }
    }
    states_ = states;
    sums_ = sums;
  }

  Lanes states_{{{1, 2}, {3, 4}, {5, 6}, {7, 8}}};
  Lanes sums_{};
};

}  // namespace flashway::detail
