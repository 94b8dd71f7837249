// The compact form of a dense mask that no segment ids give.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "flashway/mask/detail/bit_rows.h"

namespace flashway::detail {

/// Transposes a 64 × 64 bit matrix by swapping ever smaller off-diagonal blocks.
inline void transpose_bits(std::array<std::uint64_t, word_bits>& words) {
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

/// Holds, for each band of 64 queries, a word for each key, as the kernels want them. Running
/// counts of the hidden and the full blocks classify any key range of a band in constant time.
class BlockBits {
 public:
  explicit BlockBits(const BitRows& rows)
      : shape_(rows.shape()), bands_(ceil_div(shape_.queries, word_bits)), blocks_(rows.words()) {
    if (is_empty(shape_)) return;
    const Index all_bands = shape_.batch * shape_.heads * bands_;
    words_.reserve(to_size(all_bands * blocks_ * word_bits));
    counts_.reserve(to_size(all_bands * blocks_ + 1));
    counts_.emplace_back();
    for (Index band = 0; band < all_bands; ++band) {
      const Index plane = band / bands_;
      for (Index block = 0; block < blocks_; ++block) {
        append_block(rows, plane / shape_.heads, plane % shape_.heads, band % bands_, block);
      }
    }
  }

  Visibility classify(const MaskTile& tile) const {
    const Index first_block = tile.keys.index / word_bits;
    const Index end_block = ceil_div(tile.keys.index + tile.keys.count, word_bits);
    const Index end_band = ceil_div(tile.queries.index + tile.queries.count, word_bits);
    bool none = true;
    bool all = true;
    for (Index band = tile.queries.index / word_bits; band < end_band; ++band) {
      const Counts& before = counts_[to_size(band_start(tile, band) + first_block)];
      const Counts& after = counts_[to_size(band_start(tile, band) + end_block)];
      none &= after.hidden - before.hidden == end_block - first_block;
      all &= after.full - before.full == end_block - first_block;
    }
    return visibility(none, all);
  }

  void fill(const MaskTile& tile, KeyBits bits) const {
    const Index shift = tile.queries.index % word_bits;
    const std::uint64_t* word = &words_[to_size(
        band_start(tile, tile.queries.index / word_bits) * word_bits + tile.keys.index)];
    const bool straddles = shift + tile.queries.count > word_bits;
    for (std::uint64_t& result : bits) {
      result = *word >> shift;
      if (straddles) result |= word[blocks_ * word_bits] << (word_bits - shift);
      ++word;
    }
  }

 private:
  struct Counts {
    Index hidden = 0;
    Index full = 0;
  };

  /// The number of a band's first 64 × 64 block.
  Index band_start(const MaskTile& tile, Index band) const {
    return ((tile.batch * shape_.heads + tile.head) * bands_ + band) * blocks_;
  }

  void append_block(const BitRows& rows, Index batch, Index head, Index band, Index block) {
    const std::uint64_t real_keys = low_bits(shape_.keys - block * word_bits);
    const Index queries = std::min(word_bits, shape_.queries - band * word_bits);
    std::array<std::uint64_t, word_bits> square{};
    std::uint64_t any = 0;
    std::uint64_t every = real_keys;
    for (Index i = 0; i < queries; ++i) {
      const std::uint64_t keys = rows.row(batch, head, band * word_bits + i)[to_size(block)];
      square[to_size(i)] = keys;
      any |= keys;
      every &= keys;
    }
    if (any != 0) transpose_bits(square);
    words_.insert(words_.end(), square.begin(), square.end());
    counts_.push_back(
        {counts_.back().hidden + Index{any == 0}, counts_.back().full + Index{every == real_keys}});
  }

  PairAxes shape_;
  Index bands_;
  Index blocks_;
  std::vector<std::uint64_t> words_;
  std::vector<Counts> counts_;  ///< Entry n counts the blocks before block n.
};

}  // namespace flashway::detail
