// Tells _core/unfused.py what a call does to each pair that has no derivative.
#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>

#include "request.h"

namespace flashway::python {

/// Writes two contiguous arrays of [batch, heads, a chunk of queries, keys]: ALiBi's term, and the
/// bits of codes::PairBit. Both are 0 for a hidden pair, and for a query beyond the call's last.
class PairWriter {
 public:
  PairWriter(const detail::Call& call, Index first_query, const Array& alibi, const Array& bits)
      : call_(call),
        chunk_{first_query, first_query + bits.shape[2]},
        keys_(detail::key_axis(call)),
        alibi_(alibi.span<float>()),
        bits_(bits.span<std::int32_t>()) {
    const std::array shape{call.q.shape.batch, call.heads(), chunk_.size(), keys_};
    require(first_query >= 0 && alibi.shape == shape && bits.shape == shape &&
                alibi.type == Type::float32 && bits.type == Type::int32,
            "the operator's arguments are not those that flashway.attention made");
    require(!call.bias_before || call.bias.shape.keys <= 1 << 29,
            "the table of a relative bias has ", call.bias.shape.keys,
            " entries; this derivative takes at most 2**29");
  }

  void write(const detail::ErasedMask& mask) const {
    std::ranges::fill(alibi_, 0.0f);
    std::ranges::fill(bits_, 0);
    for (Index number = 0; number < call_.sequences(); ++number) {
      const detail::Sequence sequence = detail::sequence_at(call_, number);
      const Tokens& all = sequence.queries;
      const Index begin = std::max(chunk_.begin, all.index);
      const Index end = std::min(chunk_.end, all.index + all.count);
      const Tokens queries = all.slice(begin - all.index, end - begin);
      for (Index head = 0; head < call_.heads(); ++head) {
        detail::for_each_part({sequence.batch, number, head, queries, sequence.keys},
                              {detail::word_bits, detail::word_bits},
                              [&](const MaskTile& tile) { write_tile(mask, tile); });
      }
    }
  }

 private:
  static constexpr Index bit(codes::PairBit which) { return static_cast<Index>(which); }

  void write_tile(const detail::ErasedMask& mask, const MaskTile& tile) const {
    detail::BitSquare words{};
    mask.fill(tile, KeyBits(words).first(detail::to_size(tile.keys.count)));
    const float slope = call_.alibi_slope(tile.sequence, tile.head);
    const std::uint32_t threshold = detail::drop_threshold(call_.options.dropout.rate);
    for (Index i = 0; i < tile.queries.count; ++i) {
      const Tokens query = tile.queries.slice(i, 1);
      const std::uint64_t tag = call_.dropout_tag(tile.sequence, tile.head, query.position);
      const Index row =
          (tile.batch * call_.heads() + tile.head) * chunk_.size() + query.index - chunk_.begin;
      for (Index j = 0; j < tile.keys.count; ++j) {
        const Tokens key = tile.keys.slice(j, 1);
        const Index distance = key.position - query.position;
        const Index entry = call_.bias_before ? call_.bias_entry(distance) : 0;
        if ((words[detail::to_size(j)] >> i & 1) == 0) continue;
        if (bias_hides(tile, query.index, call_.bias_before ? entry : key.index)) continue;
        const bool kept =
            threshold == 0 || detail::draw(tag, detail::key_tag(key.position)) >= threshold;
        alibi_[row * keys_ + key.index] = -slope * static_cast<float>(std::abs(distance));
        bits_[row * keys_ + key.index] = static_cast<std::int32_t>(
            bit(codes::PairBit::visible) + (kept ? bit(codes::PairBit::kept) : 0) +
            entry * bit(codes::PairBit::first_of_entry));
      }
    }
  }

  bool bias_hides(const MaskTile& tile, Index query, Index column) const {
    return call_.bias.given() &&
           detail::load_float(call_.bias.address(tile.batch, tile.head, query, column),
                              call_.bias.type) <= call_.hiding_bias();
  }

  const detail::Call& call_;
  Range chunk_;
  Index keys_;
  Span<float> alibi_;
  Span<std::int32_t> bits_;
};

}  // namespace flashway::python
