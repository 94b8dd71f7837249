// Each format that numbers are stored in, described once.
#pragma once

#include <array>
#include <cstddef>

#include "flashway/block_formats.h"
#include "flashway/element.h"
#include "flashway/index.h"

namespace flashway::detail {

/// A row of numbers is a run of *blocks*. In a float format a block is one number, and a tensor's
/// strides count blocks.
struct Format {
  const char* name;
  Index block_numbers;
  Index block_bytes;
  /// Whether the numbers are integer codes, with a scale for each token that is kept apart.
  bool is_quantised = false;
  /// Whether a token gets a Hadamard transform before it is stored.
  bool is_transformed = false;

  constexpr Index bits() const { return 8 * block_bytes / block_numbers; }
  /// For a whole number of blocks.
  constexpr Index bytes_for(Index numbers) const { return numbers / block_numbers * block_bytes; }
};

/// In the order of CacheType, and then the block formats in that of ElementType.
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
    Format{"q8_0", block_numbers, sizeof(q8_0)},
    Format{"q4_0", block_numbers, sizeof(q4_0)},
    Format{"q4_1", block_numbers, sizeof(q4_1)},
    Format{"q5_0", block_numbers, sizeof(q5_0)},
    Format{"q5_1", block_numbers, sizeof(q5_1)},
    Format{"iq4_nl", block_numbers, sizeof(iq4_nl)},
    Format{"f8_e4m3", block_numbers, sizeof(f8_e4m3)},
};

/// The formats that a caller's tensor may have, by their places in `formats`. Only K and V may have
/// the block formats, from q8_0 on.
enum class ElementType {
  f32 = 0,
  bf16 = 1,
  f16 = 2,
  q8_0 = 5,
  q4_0 = 6,
  q4_1 = 7,
  q5_0 = 8,
  q5_1 = 9,
  iq4_nl = 10,
  f8_e4m3 = 11
};

template <class T>
concept Storable = Element<T> || BlockFormat<T>;

template <Storable T>
inline constexpr ElementType element_type = [] {
  if (std::same_as<T, float>) return ElementType::f32;
  if (std::same_as<T, bf16>) return ElementType::bf16;
  if (std::same_as<T, f16>) return ElementType::f16;
  if (std::same_as<T, q8_0>) return ElementType::q8_0;
  if (std::same_as<T, q4_0>) return ElementType::q4_0;
  if (std::same_as<T, q4_1>) return ElementType::q4_1;
  if (std::same_as<T, q5_0>) return ElementType::q5_0;
  if (std::same_as<T, f8_e4m3>) return ElementType::f8_e4m3;
  return std::same_as<T, q5_1> ? ElementType::q5_1 : ElementType::iq4_nl;
}();

constexpr bool is_block_format(ElementType type) { return type >= ElementType::q8_0; }

/// Calls visit(T{}) with the Element that an ElementType stands for.
template <class Visit>
constexpr decltype(auto) visit_element(ElementType type, const Visit& visit) {
  if (type == ElementType::bf16) return visit(bf16{});
  if (type == ElementType::f16) return visit(f16{});
  return visit(float{});
}

/// The same for the block formats too. If `Known` is an Element, it is that, and nothing is
/// compiled for the others.
template <class Known = void, class Visit>
constexpr decltype(auto) visit_stored(ElementType type, const Visit& visit) {
  if constexpr (Element<Known>) {
    return visit(Known{});
  } else {
    if (type == ElementType::q8_0) return visit(q8_0{});
    if (type == ElementType::q4_0) return visit(q4_0{});
    if (type == ElementType::q4_1) return visit(q4_1{});
    if (type == ElementType::q5_0) return visit(q5_0{});
    if (type == ElementType::q5_1) return visit(q5_1{});
    if (type == ElementType::iq4_nl) return visit(iq4_nl{});
    if (type == ElementType::f8_e4m3) return visit(f8_e4m3{});
    return visit_element(type, visit);
  }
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
