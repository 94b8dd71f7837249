// The integer type of all sizes, and arithmetic on it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "flashway/error.h"

namespace flashway {

/// Sizes, strides, indices and positions.
using Index = std::int64_t;

namespace detail {

inline constexpr Index max_head_dim = 8192;
inline constexpr Index max_seq = (Index{1} << 31) - 1;
/// Leaves room to subtract two positions and add a window side without overflow.
inline constexpr Index max_position = Index{1} << 60;

constexpr Index ceil_div(Index value, Index step) { return (value + step - 1) / step; }
constexpr Index round_up(Index value, Index step) { return ceil_div(value, step) * step; }
constexpr std::size_t to_size(Index value) { return static_cast<std::size_t>(value); }

/// The product of the factors; `what` names it in the error if it overflows.
inline Index checked_product(std::initializer_list<Index> factors, const char* what) {
  Index product = 1;
  for (const Index factor : factors) {
    require(!__builtin_mul_overflow(product, factor, &product), what, " overflows 63 bits");
  }
  return product;
}

/// The indices from `begin` up to, but not including, `end`.
struct Range {
  Index begin = 0;
  Index end = 0;

  constexpr Index size() const { return end - begin; }
  constexpr bool overlaps(Range other) const { return begin < other.end && other.begin < end; }
};

/// Lets the library read what a public class keeps private.
struct Access {
  template <class Class>
  static auto& state(Class& object) {
    return object.state_;
  }
};

}  // namespace detail
}  // namespace flashway
