// A dense mask read into one bit for each pair.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstring>
#include <span>
#include <vector>

#include "flashway/detail/layout_checks.h"
#include "flashway/mask/concept.h"

namespace flashway::detail {

template <class T>
concept MaskElement = std::integral<T>;

/// Bit i of the result says that byte i of the eight at `bytes` is nonzero.
inline std::uint64_t nonzero_bytes(const void* bytes) {
  static_assert(std::endian::native == std::endian::little, "flashway needs a little-endian CPU");
  constexpr std::uint64_t low_seven = 0x7f7f7f7f7f7f7f7f;
  std::uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  const std::uint64_t top_bits = (((word & low_seven) + low_seven) | word) & ~low_seven;
  return (top_bits * 0x0002040810204081) >> 56;  // Moves bit 8i + 7 to bit 56 + i.
}

/// [batch, heads, queries] rows of bits, in which bit j is key j.
class BitRows {
 public:
  template <MaskElement T>
  explicit BitRows(const PairView<T>& view) : shape_(view.shape()) {
    check_layout("the dense mask", view.data(), shape_, view.strides(), sizeof(T));
    require(shape_.queries <= max_seq && shape_.keys <= max_seq, "the dense mask has shape ",
            shape_, "; expected at most ", max_seq, " queries and keys");
    if (is_empty(shape_)) return;
    bits_.reserve(to_size(shape_.batch * shape_.heads * shape_.queries * words()));
    for (Index batch = 0; batch < shape_.batch; ++batch) {
      for (Index head = 0; head < shape_.heads; ++head) {
        for (Index query = 0; query < shape_.queries; ++query) {
          append_row(view.address(batch, head, query, 0), view.strides().keys);
        }
      }
    }
  }

  const PairAxes& shape() const { return shape_; }
  Index words() const { return ceil_div(shape_.keys, word_bits); }

  std::span<const std::uint64_t> row(Index batch, Index head, Index query) const {
    const Index number = (batch * shape_.heads + head) * shape_.queries + query;
    return {bits_.data() + number * words(), to_size(words())};
  }

 private:
  template <class T>
  void append_row(const T* row, Index stride) {
    for (Index first = 0; first < shape_.keys; first += word_bits) {
      const Index count = std::min(word_bits, shape_.keys - first);
      std::uint64_t word = 0;
      if (sizeof(T) == 1 && stride == 1 && count == word_bits) {
#pragma GCC unroll 8
        for (Index j = 0; j < word_bits; j += 8) word |= nonzero_bytes(row + first + j) << j;
      } else {
        for (Index j = 0; j < count; ++j) {
          word |= std::uint64_t{row[(first + j) * stride] != T{}} << j;
        }
      }
      bits_.push_back(word);
    }
  }

  PairAxes shape_;
  std::vector<std::uint64_t> bits_;
};

}  // namespace flashway::detail
