// Reads and writes one element of any type as a float.
#pragma once

#include <bit>
#include <cstring>
#include <limits>

#include "flashway/detail/format.h"

namespace flashway::detail {

/// Where Highway widens f16 in software, infinities and NaNs come out as finite numbers from this
/// value up. Setting all their exponent bits mends them.
inline constexpr float f16_overflow = 65536.0f;

// Elements are copied as bytes, because the memory may hold another type with the same bits.

template <Element T>
float load_float(const T* address) {
  T value;
  std::memcpy(static_cast<void*>(&value), address, sizeof value);
  const auto wide = hwy::ConvertScalarTo<float>(value);
  if (!std::same_as<T, f16> || (-f16_overflow < wide && wide < f16_overflow)) return wide;
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(wide) | 0x7f800000U);
}

template <Element T>
void store_float(float value, T* address) {
  const T rounded = hwy::ConvertScalarTo<T>(value);
  std::memcpy(static_cast<void*>(address), &rounded, sizeof rounded);
}

/// Number `place` of a block.
template <BlockFormat Block>
float load_float(const Block* address, Index place) {
  Block block;
  std::memcpy(static_cast<void*>(&block), address, sizeof block);
  int level = 0;
  if constexpr (std::same_as<Block, q8_0>) {
    level = int{block.codes[to_size(place)]};
  } else {
    level = block.nibbles[to_size(place % 16)] >> (place / 16 * 4) & 15;
  }
  if constexpr (HasFifthBits<Block>) {
    level += 16 * (block.fifth_bits[to_size(place / 8)] >> place % 8 & 1);
  }
  if constexpr (std::same_as<Block, iq4_nl>) level = int{iq4_nl::codebook[to_size(level)]};
  const float scaled = load_float(&block.scale) * static_cast<float>(level - zero_code<Block>);
  if constexpr (HasOffset<Block>) return scaled + load_float(&block.offset);
  return scaled;
}

inline float load_float(const f8_e4m3* address, Index place) {
  const int code = reinterpret_cast<const std::uint8_t*>(address)[place];
  const int exponent = code >> 3 & 15, fraction = code & 7;
  if (exponent == 15 && fraction == 7) return std::numeric_limits<float>::quiet_NaN();
  const int units = exponent == 0 ? fraction : (8 + fraction) << (exponent - 1);
  return static_cast<float>(units) * (code < 128 ? 0x1p-9f : -0x1p-9f);
}

/// Number `place` of the block at an address. In the other formats that is 0.
inline float load_float(const std::byte* address, ElementType type, Index place = 0) {
  return visit_stored(type, [&]<class T>(T) {
    if constexpr (BlockFormat<T>) {
      return load_float(reinterpret_cast<const T*>(address), place);
    } else {
      return load_float(reinterpret_cast<const T*>(address));
    }
  });
}

inline void store_float(float value, std::byte* address, ElementType type) {
  visit_element(type, [&]<class T>(T) { store_float(value, reinterpret_cast<T*>(address)); });
}

}  // namespace flashway::detail
