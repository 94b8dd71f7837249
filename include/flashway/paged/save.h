// Writes sequences of a PagedCache as bytes.
#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <unordered_map>
#include <vector>

#include "flashway/paged/saved_format.h"
#include "flashway/paged/sequences.h"

namespace flashway::detail {

/// Zeroes all that a slab holds of its tokens from `first` on, which a roll-back may have left.
inline void clear_tokens(const SlabLayout& layout, std::byte* slab, Index first) {
  const Index word_bytes = layout.per_word() * layout.bits() / 8;
  if (layout.of_keys) {
    for (Index row = 0; row < layout.word_bytes(); row += page_tokens * word_bytes)
      std::memset(slab + row + first * word_bytes, 0, to_size((page_tokens - first) * word_bytes));
  } else {
    const Index whole = layout.bit_of(round_up(first, layout.per_word()), 0) / 8;
    std::memset(slab + whole, 0, to_size(layout.word_bytes() - whole));
    const Index kept_bits = first % layout.per_word() * layout.bits();
    for (Index byte = 0; kept_bits > 0 && byte < layout.width() * word_bytes; ++byte) {
      const Index kept = std::clamp<Index>(kept_bits - byte % word_bytes * 8, 0, 8);
      slab[whole - layout.width() * word_bytes + byte] &= static_cast<std::byte>((1 << kept) - 1);
    }
  }
  layout.not_finite(slab) &= low_bits(first);
  if (!layout.is_quantised()) return;
  for (auto* numbers : {&layout.scales(slab).scale, &layout.scales(slab).offset})
    std::fill(numbers->begin() + first, numbers->end(), 0.0f);
  for (Index centre = 0; layout.has_centres() && centre < slab_centres; ++centre)
    layout.remove_members(slab, centre, ~low_bits(first));
}

/// The cache may not change while this lives.
class CacheWriter {
 public:
  /// One sequence, under the id 0, so that equal sequences give equal bytes.
  CacheWriter(const HeldSequences& held, Index id) : CacheWriter(held, {{0, &held[id]}}, 1) {}

  /// All sequences, with their ids. A page that they share is written once.
  explicit CacheWriter(const HeldSequences& held)
      : CacheWriter(held, sequences_of(held), held.next_id()) {}

  Index size() const {
    return Index{sizeof header_} + header_.table_bytes + header_.pages * page_bytes_ +
           header_.trailer_bytes();
  }

  std::vector<std::byte> to_vector() {
    std::vector<std::byte> bytes;
    bytes.reserve(to_size(size()));  // Resizing it would write all its memory twice.
    write([&](const std::byte* piece, Index count, bool is_page) {
      bytes.insert(bytes.end(), piece, piece + count);
      return is_page ? crc32c(piece, count) : 0;
    });
    return bytes;
  }

  void write_to(Span<std::byte> bytes) {
    require(bytes.size() >= size() && bytes.data() != nullptr, "there is room for ",
            bytes.data() != nullptr ? bytes.size() : 0, " saved bytes; expected ", size());
    std::byte* next = bytes.data();
    write([&](const std::byte* piece, Index count, bool is_page) {
      std::byte* const to = std::exchange(next, next + count);
      if (!is_page) std::copy_n(piece, count, to);
      return is_page ? crc32c(piece, count, to) : 0;
    });
  }

 private:
  using ById = std::map<Index, const HeldSequence*>;

  struct Page {
    const std::byte* bytes;
    Index tokens;  ///< The most that one of the sequences has in it.
  };

  /// Calls put(bytes, their number, whether they are a page) for each piece, in order. That returns
  /// a page's checksum.
  template <class Put>
  void write(const Put& put) {
    std::vector<std::uint32_t> checksums;
    checksums.reserve(pages_.size());
    put(reinterpret_cast<const std::byte*>(&header_), Index{sizeof header_}, false);
    put(reinterpret_cast<const std::byte*>(table_.data()), header_.table_bytes, false);
    for (const Page& page : pages_) {
      checksums.push_back(
          put(page.tokens == page_tokens ? page.bytes : cleared(page), page_bytes_, true));
    }
    put(reinterpret_cast<const std::byte*>(checksums.data()), header_.trailer_bytes(), false);
  }

  static ById sequences_of(const HeldSequences& held) {
    ById all;
    for (const auto& [id, sequence] : held.all()) all.emplace(id, &sequence);
    return all;
  }

  CacheWriter(const HeldSequences& held, const ById& sequences, Index next_id)
      : held_(held),
        page_bytes_(held.pool().page_bytes()),
        spare_(buffer_.reserve(page_bytes_)),
        header_{.shape = SavedShape::of(held.config()),
                .sequences = std::ssize(sequences),
                .next_id = next_id} {
    std::unordered_map<const std::byte*, Index> numbers;
    for (const auto& [id, sequence] : sequences) {
      table_.insert(table_.end(), {id, sequence->length, sequence->first_page});
      Index left = sequence->length - sequence->first_token();
      for (const std::byte* page : sequence->pages) {
        const auto [found, is_new] = numbers.emplace(page, std::ssize(pages_));
        if (is_new) pages_.push_back({page, 0});
        Index& tokens = pages_[to_size(found->second)].tokens;
        tokens = std::max(tokens, std::min(left, page_tokens));
        table_.push_back(found->second);
        left -= page_tokens;
      }
    }
    header_.table_bytes = round_up(std::ssize(table_) * Index{sizeof(Index)}, cache_line);
    table_.resize(to_size(header_.table_bytes) / sizeof(Index));
    header_.pages = std::ssize(pages_);
    header_.table_checksum = header_.checksum_of(table_.data(), header_.table_bytes);
    header_.checksum = header_.right_checksum();
  }

  const std::byte* cleared(const Page& page) {
    std::memcpy(spare_, page.bytes, to_size(page_bytes_));
    for (const SlabLayout& side : {held_.layout().keys, held_.layout().values}) {
      for (Index head = 0; head < held_.config().kv_heads; ++head)
        clear_tokens(side, side.slab(spare_, head), page.tokens);
    }
    return spare_;
  }

  const HeldSequences& held_;
  Index page_bytes_;
  Buffer buffer_;
  std::byte* spare_;
  SavedHeader header_;
  std::vector<Index> table_;
  std::vector<Page> pages_;
};

}  // namespace flashway::detail
