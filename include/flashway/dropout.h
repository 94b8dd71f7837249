// Dropout from a counter-based generator: no state, so no stored mask and no order of evaluation.
#pragma once

#include <cstdint>
#include <optional>

#include "flashway/index.h"

namespace flashway {
namespace detail {

/// The SplitMix64 step: a bijection in which every output bit depends on every input bit.
constexpr std::uint64_t scramble(std::uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// Each query and each key gets a well-mixed 64-bit tag. That leaves a few 32-bit operations for
// each pair, which simd/logits-inl.h does a vector at a time.

constexpr std::uint64_t query_tag(std::uint64_t seed, Index batch, Index head, Index position) {
  std::uint64_t tag = scramble(seed);
  for (const Index part : {batch, head, position}) {
    tag = scramble(tag ^ static_cast<std::uint64_t>(part));
  }
  return tag;
}

constexpr std::uint64_t key_tag(Index position) {
  return scramble(static_cast<std::uint64_t>(position));
}

inline constexpr std::uint32_t draw_multipliers[] = {0x7feb352d, 0x846ca68b};

/// A uniform 32-bit number for one pair.
constexpr std::uint32_t draw(std::uint64_t query, std::uint64_t key) {
  const std::uint64_t both = query ^ key;
  std::uint32_t bits = static_cast<std::uint32_t>(both) * draw_multipliers[0];
  bits = (bits ^ (bits >> 15)) + static_cast<std::uint32_t>(both >> 32);
  return (bits ^ (bits >> 16)) * draw_multipliers[1];
}

/// Draws below this value are dropped. `rate` is in [0, 1).
constexpr std::uint32_t drop_threshold(float rate) {
  return static_cast<std::uint32_t>(rate * 0x1p32f);
}

[[noreturn]] inline void refuse_dropout_without_seed() {
  refuse("Dropout has a rate but no seed; expected one that differs for each layer and each step");
}

}  // namespace detail

/// Zeroes each attention weight with probability `rate`, and scales the rest by 1 / (1 - rate).
struct Dropout {
  float rate = 0.0f;  ///< From 0 up to, but not including, 1.
  /// Needed with a rate. Each layer and each step should have its own, and backward forward's.
  std::optional<std::uint64_t> seed{};

  /// Whether a weight survives: a pure function of the arguments, the rate and the seed.
  constexpr bool keeps(Index batch, Index head, Index query_position, Index key_position) const {
    if (rate > 0 && !seed) detail::refuse_dropout_without_seed();
    return detail::draw(detail::query_tag(seed.value_or(0), batch, head, query_position),
                        detail::key_tag(key_position)) >= detail::drop_threshold(rate);
  }
};

}  // namespace flashway
