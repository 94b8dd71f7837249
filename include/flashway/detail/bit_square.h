// A bit for each pair of 64 queries and 64 keys.
#pragma once

#include <array>
#include <cstdint>

#include "flashway/mask/concept.h"

namespace flashway::detail {

using BitSquare = std::array<std::uint64_t, word_bits>;

/// Transposes a 64 × 64 bit matrix by swapping ever smaller off-diagonal blocks.
inline void transpose_bits(BitSquare& words) {
  std::uint64_t low_halves = low_bits(32);
#pragma GCC unroll 6
  for (std::size_t width = 32; width > 0; width /= 2) {
    for (std::size_t block = 0; block < words.size(); block += 2 * width) {
      for (std::size_t i = block; i < block + width; ++i) {
        const std::uint64_t difference = ((words[i] >> width) ^ words[i + width]) & low_halves;
        words[i] ^= difference << width;
        words[i + width] ^= difference;
      }
    }
    low_halves ^= low_halves << (width / 2);
  }
}

}  // namespace flashway::detail
