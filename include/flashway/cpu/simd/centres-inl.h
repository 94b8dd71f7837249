// Centring takes a vector that keys share off them before they are quantised, so that it no longer
// sets their steps. Its product with each query, in float, goes back into their scores. So the
// logits are the same, as a soft cap, sinks and lse need.
#ifndef FLASHWAY_SIMD_CENTRES_INL_H
#define FLASHWAY_SIMD_CENTRES_INL_H

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// A key is centred if that leaves less than this share of its squared norm. Keys that share little
/// are then stored on their own.
inline constexpr float most_left_by_centring = 0.5f;

/// Calls visit(number) for each bit that is set.
template <class Visit>
HWY_INLINE void for_each_bit(std::uint64_t bits, const Visit& visit) {
  for (; bits != 0; bits &= bits - 1) visit(Index{std::countr_zero(bits)});
}

/// Finds up to two centres for a group of keys, and takes them off. Returns which keys each has.
///
/// A centre is the mean of the keys like the first, the last or the middle one. So padding, a sink
/// or another document at either end, whatever it holds, does not keep the others from their
/// centre.
inline std::array<std::uint64_t, 2> centre_group(Matrix keys, Index count, Index width,
                                                 Matrix centres) {
  std::array<float, centred_group_keys> norms;
  std::uint64_t left = 0;
  for (Index key = 0; key < count; ++key) {
    const float norm = norms[to_size(key)] = squared_norm(keys.row(key), width);
    left |= std::uint64_t{norm > 0 && norm < infinity} << key;
  }
  const auto those_near = [&](const float* row, const auto& most_distance) HWY_ATTR {
    std::uint64_t found = 0;
    for_each_bit(left, [&](Index key) HWY_ATTR {
      const float distance = squared_distance(keys.row(key), row, width);
      found |= std::uint64_t{distance < most_distance(norms[to_size(key)])} << key;
    });
    return found;
  };
  std::array<std::uint64_t, 2> members{};
  std::size_t found = 0;
  for (int turn = 0; turn < 3 && found < 2 && left != 0; ++turn) {
    const Index first = std::countr_zero(left);
    const Index last = 63 - std::countl_zero(left);
    const Index middle = std::countr_zero(left & ~low_bits((first + last) / 2));
    const Index model = std::array{first, last, middle}[to_size(turn)];
    // Two keys are twice as far from each other, squared, as from their mean.
    const std::uint64_t alike = those_near(keys.row(model), [&](float norm) {
      return 2 * most_left_by_centring * std::min(norm, norms[to_size(model)]);
    });
    // A sequence's last group may be too short to show what its keys share.
    if (std::popcount(alike) < (count > 2 ? 2 : 1)) continue;
    float* const centre = centres.row(static_cast<Index>(found));
    const Vector share = splat(1 / static_cast<float>(std::popcount(alike)));
    for (Index i = 0; i < width; i += vector_lanes) {
      Vector sum = hn::Zero(df);
      for_each_bit(alike, [&](Index key) HWY_ATTR { sum = hn::Add(sum, load(keys.row(key) + i)); });
      store(hn::Mul(sum, share), centre + i);
    }
    members[found] = those_near(centre, [](float norm) { return most_left_by_centring * norm; });
    left &= ~members[found];
    for_each_bit(members[found++], [&](Index key) HWY_ATTR {
      for (Index i = 0; i < width; i += vector_lanes)
        store(hn::Sub(load(keys.row(key) + i), load(centre + i)), keys.row(key) + i);
    });
  }
  return members;
}

/// For the checker.
inline std::array<std::uint64_t, 2> centre_group_on(Target /*target*/, Matrix keys, Index count,
                                                    Index width, Matrix centres) {
  return centre_group(keys, count, width, centres);
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_CENTRES_INL_H
#include "flashway/cpu/simd/centres-inl.h"
#endif
#endif
