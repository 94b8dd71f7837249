// A mask as rows with one bit for each pair: what a dense mask or an additive mask is read into.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <concepts>
#include <cstdlib>
#include <cstring>
#include <span>
#include <vector>

#include "flashway/detail/bit_square.h"
#include "flashway/detail/layout_checks.h"
#include "flashway/detail/row_bits.h"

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
  /// Borrows room for words() in each row, which the caller fills.
  BitRows(const PairAxes& shape, std::uint64_t* room) : shape_(shape), bits_(room) {}
  BitRows(const BitRows&) = delete;
  BitRows& operator=(const BitRows&) = delete;

  template <MaskElement T>
  explicit BitRows(const PairView<T>& view) : shape_(view.shape()) {
    check_layout("the dense mask", view.data(), shape_, view.strides(), sizeof(T));
    require(shape_.queries <= max_seq && shape_.keys <= max_seq, "the dense mask has shape ",
            shape_, "; expected at most ", max_seq, " queries and keys");
    if (is_empty(shape_)) return;
    owned_.resize(to_size(shape_.batch * shape_.heads * shape_.queries * words()));
    bits_ = owned_.data();
    const PairAxes& strides = view.strides();
    const bool by_columns = std::min(shape_.queries, shape_.keys) > 1 &&
                            std::abs(strides.queries) < std::abs(strides.keys);
    for (Index plane = 0; plane < shape_.batch * shape_.heads; ++plane) {
      const T* const first = view.address(plane / shape_.heads, plane % shape_.heads, 0, 0);
      std::uint64_t* const rows = bits_ + plane * shape_.queries * words();
      by_columns ? read_columns(first, strides, rows) : read_rows(first, strides, rows);
    }
  }

  const PairAxes& shape() const { return shape_; }
  Index words() const { return ceil_div(shape_.keys, word_bits); }

  std::span<std::uint64_t> row(Index batch, Index head, Index query) const {
    const Index number = (batch * shape_.heads + head) * shape_.queries + query;
    return {bits_ + number * words(), to_size(words())};
  }

  static Visibility classify(const MaskTile& /*tile*/) { return Visibility::partial; }

  void fill(const MaskTile& tile, KeyBits bits) const {
    const std::uint64_t* const first = row(tile.batch, tile.head, tile.queries.index).data();
    if (tile.queries.count == 1) {  // One row needs no transposing. Each query gets its bit.
      const std::uint64_t seen = word_of(first, tile.keys);
      for (std::size_t key = 0; key < bits.size(); ++key) bits[key] = 0 - (seen >> key & 1);
      return;
    }
    BitSquare square{};
    std::uint64_t any = 0;
    for (Index i = 0; i < tile.queries.count; ++i)
      any |= square[to_size(i)] = word_of(first + i * words(), tile.keys);
    if (any != 0) transpose_bits(square);
    std::copy_n(square.begin(), bits.size(), bits.begin());
  }

  void fill_row(const MaskTile& tile, RowBits& bits) const {
    const std::uint64_t* const first = row(tile.batch, tile.head, tile.queries.index).data();
    for (Index key = 0; key < tile.keys.count; key += word_bits)
      bits[to_size(key / word_bits)] = word_of(first, tile.keys.slice(key, tile.keys.count - key));
  }

 private:
  /// A row's bits for up to the first 64 of these keys.
  static std::uint64_t word_of(const std::uint64_t* row, const Tokens& keys) {
    const Index word = keys.index / word_bits;
    const Index shift = keys.index % word_bits;
    const bool spills = shift > 0 && shift + keys.count > word_bits;
    return row[word] >> shift | (spills ? row[word + 1] << (word_bits - shift) : 0);
  }

  /// A bit for each of up to 64 elements.
  template <class T>
  static std::uint64_t read_word(const T* first, Index stride, Index count) {
    std::uint64_t word = 0;
    if (sizeof(T) == 1 && stride == 1 && count >= word_bits) {
#pragma GCC unroll 8
      for (Index j = 0; j < word_bits; j += 8) word |= nonzero_bytes(first + j) << j;
      return word;
    }
    for (Index j = 0; j < std::min(count, word_bits); ++j) {
      word |= std::uint64_t{first[j * stride] != T{}} << j;
    }
    return word;
  }

  template <class T>
  void read_rows(const T* first, const PairAxes& strides, std::uint64_t* rows) const {
    for (Index query = 0; query < shape_.queries; ++query) {
      for (Index key = 0; key < shape_.keys; key += word_bits) {
        *rows++ = read_word(first + query * strides.queries + key * strides.keys, strides.keys,
                            shape_.keys - key);
      }
    }
  }

  /// Reads long runs of 64 columns as they lie in memory, and transposes their squares.
  template <class T>
  void read_columns(const T* first, const PairAxes& strides, std::uint64_t* rows) const {
    std::vector<BitSquare> squares(to_size(ceil_div(shape_.queries, word_bits)));
    for (Index word = 0; word < words(); ++word) {
      for (Index j = 0; j < word_bits; ++j) {
        const Index key = word * word_bits + j;
        Index query = 0;
        for (BitSquare& square : squares) {
          square[to_size(j)] = key < shape_.keys
                                   ? read_word(first + query * strides.queries + key * strides.keys,
                                               strides.queries, shape_.queries - query)
                                   : 0;
          query += word_bits;
        }
      }
      for (Index query = 0; query < shape_.queries; query += word_bits) {
        BitSquare& square = squares[to_size(query / word_bits)];
        if (square == BitSquare{}) continue;
        transpose_bits(square);
        for (Index i = 0; i < std::min(word_bits, shape_.queries - query); ++i) {
          rows[(query + i) * words() + word] = square[to_size(i)];
        }
      }
    }
  }

  PairAxes shape_;
  std::vector<std::uint64_t> owned_;
  std::uint64_t* bits_ = nullptr;
};

}  // namespace flashway::detail
