// Quantised K and V that a caller owns, in the block formats of ggml and of GGUF files.
//
// A block holds 32 neighbouring channels of one head of one token. Number i of a block with
// `nibbles` has the low four bits of byte i, or from 16 on the high four bits of byte i - 16.
#pragma once

#include <array>
#include <cstdint>

#include "flashway/element.h"
#include "flashway/index.h"

namespace flashway {

// NOLINTBEGIN(readability-identifier-naming): these are the formats' own names.

/// A number is scale · code.
struct q8_0 {
  f16 scale;
  std::array<std::int8_t, 32> codes;
};

/// A number is scale · (nibble - 8).
struct q4_0 {
  f16 scale;
  std::array<std::uint8_t, 16> nibbles;
};

/// A number is scale · nibble + offset.
struct q4_1 {
  f16 scale, offset;
  std::array<std::uint8_t, 16> nibbles;
};

/// Number i is scale · (nibble + 16 · bit i of `fifth_bits` - 16).
struct q5_0 {
  f16 scale;
  std::array<std::uint8_t, 4> fifth_bits;
  std::array<std::uint8_t, 16> nibbles;
};

/// Number i is scale · (nibble + 16 · bit i of `fifth_bits`) + offset.
struct q5_1 {
  f16 scale, offset;
  std::array<std::uint8_t, 4> fifth_bits;
  std::array<std::uint8_t, 16> nibbles;
};

/// A number is scale · codebook[nibble].
struct iq4_nl {
  alignas(16) static constexpr std::array<std::int8_t, 16> codebook{
      -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

  f16 scale;
  std::array<std::uint8_t, 16> nibbles;
};

/// Floats of 8 bits, as OCP's E4M3 defines them. They need no scale: a block is only 32 of them.
struct f8_e4m3 {
  std::array<std::uint8_t, 32> codes;
};

// NOLINTEND(readability-identifier-naming)

template <class T>
concept BlockFormat = std::same_as<T, q8_0> || std::same_as<T, q4_0> || std::same_as<T, q4_1> ||
                      std::same_as<T, q5_0> || std::same_as<T, q5_1> || std::same_as<T, iq4_nl> ||
                      std::same_as<T, f8_e4m3>;

namespace detail {

inline constexpr Index block_numbers = 32;

/// How many of a tensor's numbers one T holds.
template <class T>
inline constexpr Index numbers_in = BlockFormat<std::remove_const_t<T>> ? block_numbers : 1;

template <class Block>
concept HasOffset = requires { &Block::offset; };

template <class Block>
concept HasFifthBits = requires { &Block::fifth_bits; };

/// The code that stands for 0.
template <BlockFormat Block>
inline constexpr int zero_code = std::same_as<Block, q4_0>   ? 8
                                 : std::same_as<Block, q5_0> ? 16
                                                             : 0;

}  // namespace detail
}  // namespace flashway
