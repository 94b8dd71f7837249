// Each format that numbers are stored in, described once.
#pragma once

#include <array>
#include <cstddef>

#include "flashway/element.h"
#include "flashway/index.h"

namespace flashway::detail {

/// A row of numbers is a run of *blocks*. In a float format a block is one number, and a tensor's
/// strides count blocks.
struct Format {
  const char* name;
  Index block_numbers;
  Index block_bytes;
  /// Whether the numbers are integer codes, with a scale for each token.
  bool is_quantised = false;
  /// Whether a token gets a Hadamard transform before it is stored.
  bool is_transformed = false;

  constexpr Index bits() const { return 8 * block_bytes / block_numbers; }
  /// For a whole number of blocks.
  constexpr Index bytes_for(Index numbers) const { return numbers / block_numbers * block_bytes; }
};

/// In the order of CacheType.
inline constexpr std::array formats{
    Format{"f32", 1, 4},
    Format{"bf16", 1, 2},
    Format{"f16", 1, 2},
    Format{.name = "int8",
           .block_numbers = 1,
           .block_bytes = 1,
           .is_quantised = true,
           .is_transformed = true},
    Format{.name = "int4",
           .block_numbers = 2,
           .block_bytes = 1,
           .is_quantised = true,
           .is_transformed = true},
};

/// The formats that a caller's tensor may have, numbered as in CacheType.
enum class ElementType { f32, bf16, f16 };

template <Element T>
inline constexpr ElementType element_type = std::same_as<T, float>  ? ElementType::f32
                                            : std::same_as<T, bf16> ? ElementType::bf16
                                                                    : ElementType::f16;

/// Calls visit(T{}) with the type that an ElementType stands for.
template <class Visit>
constexpr decltype(auto) visit_element(ElementType type, const Visit& visit) {
  if (type == ElementType::bf16) return visit(bf16{});
  if (type == ElementType::f16) return visit(f16{});
  return visit(float{});
}

constexpr const Format& format_of(CacheType type) {
  return formats[static_cast<std::size_t>(type)];
}
constexpr const Format& format_of(ElementType type) {
  return formats[static_cast<std::size_t>(type)];
}

/// The bytes that a stride of 1 stands for.
constexpr Index size_of(ElementType type) { return format_of(type).block_bytes; }

/// A bias at or below this value hides its pair.
constexpr float hiding_bias(ElementType type) {
  return type == ElementType::f16 ? -65504.0f : -1e30f;
}

}  // namespace flashway::detail
