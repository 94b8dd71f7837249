// The parts of a saved cache, which docs/saved-caches.md describes: a header, a table of sequences,
// the pages as they lie in memory, and a checksum of each page.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "flashway/paged/config.h"
#include "flashway/paged/crc32c.h"
#include "flashway/paged/version_1.h"

namespace flashway::detail {

static_assert(std::endian::native == std::endian::little);

/// A change to these parts, or to a page's layout or meaning, needs a new version, and a reader
/// that still loads the earlier ones.
inline constexpr Index saved_version = 2;

/// What a cache and the bytes that it loads have to agree on.
struct SavedShape {
  Index kv_heads, dim, v_dim, keys, values, window, roll_back_depth;

  /// Without a window, the depth has no effect.
  static SavedShape of(const PagedCacheConfig& config) {
    return {config.kv_heads,
            config.dim,
            config.v_dim,
            static_cast<Index>(config.keys),
            static_cast<Index>(config.values),
            config.window,
            config.window > 0 ? config.roll_back_depth : 0};
  }
};

struct SavedHeader {
  std::array<char, 16> magic{'f', 'l', 'a', 's', 'h', 'w', 'a',  'y',
                             ' ', 'c', 'a', 'c', 'h', 'e', '\r', '\n'};
  Index version = saved_version;
  SavedShape shape{};
  Index sequences = 0;
  Index next_id = 0;
  Index table_bytes = 0;
  Index pages = 0;
  std::uint64_t table_checksum = 0;
  std::uint64_t checksum = 0;

  /// The checksum that this version gives a header or a table.
  std::uint64_t checksum_of(const void* bytes, Index size) const {
    return version == 1 ? version_1::checksum(bytes, size) : crc32c(bytes, size);
  }

  /// Of the header with 0 as its `checksum`.
  std::uint64_t right_checksum() const {
    SavedHeader plain = *this;
    plain.checksum = 0;
    return checksum_of(&plain, sizeof plain);
  }

  /// Of the pages' checksums. Version 1 has one of 64 bits for them all.
  Index trailer_bytes() const { return version == 1 ? 8 : 4 * pages; }
};

static_assert(sizeof(SavedHeader) == 128);

}  // namespace flashway::detail
