// What differs in saved caches of version 1: their checksum, and their slabs of quantised keys.
// docs/saved-caches.md defines both.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "flashway/detail/page_layout.h"

namespace flashway::detail::version_1 {

/// `size` is a multiple of 64.
inline std::uint64_t checksum(const void* bytes, Index size) {
  const auto mix = [](std::uint64_t x) { return x ^ x >> 29; };
  std::array<std::uint64_t, 8> states{1, 2, 3, 4, 5, 6, 7, 8}, sums{}, words{};
  for (Index line = 0; line < size; line += cache_line) {
    std::memcpy(words.data(), static_cast<const std::byte*>(bytes) + line, cache_line);
    for (std::size_t lane = 0; lane < words.size(); ++lane)
      sums[lane] += states[lane] = mix(states[lane]) + words[lane];
  }
  std::uint64_t all = 0;
  for (const auto& lanes : {states, sums}) {
    for (const std::uint64_t lane : lanes) all = mix(all) * 0x9e3779b97f4a7c15 + lane;
  }
  return all;
}

inline Index slab_bytes(const SlabLayout& layout) {
  return layout.flags_start() + (layout.has_centres() ? 2 * layout.centre_bytes() : 0) + cache_line;
}

inline Index page_bytes(const CachedKeys& layout, Index heads) {
  return heads * (slab_bytes(layout.keys) + slab_bytes(layout.values));
}

/// Its two centres came before the flags, and served the tokens 0 to 15 and 16 to 63.
inline void upgrade_keys(const SlabLayout& layout, const std::byte* old, std::byte* slab) {
  std::fill(std::copy_n(old, layout.flags_start(), slab), slab + layout.bytes(), std::byte{0});
  std::array<std::uint64_t, 2> flags{};
  std::memcpy(flags.data(), old + slab_bytes(layout) - cache_line, sizeof flags);
  layout.not_finite(slab) = flags[0];
  for (const Index centre : {0, 1}) {
    layout.members(slab, centre) = flags[1] & (centre == 0 ? low_bits(16) : ~low_bits(16));
    if (layout.members(slab, centre) == 0) continue;
    std::copy_n(old + layout.flags_start() + centre * layout.centre_bytes(), layout.centre_bytes(),
                reinterpret_cast<std::byte*>(layout.centre(slab, centre)));
  }
}

inline void upgrade_page(const CachedKeys& layout, Index heads, const std::byte* old,
                         std::byte* page) {
  for (const SlabLayout& side : {layout.keys, layout.values}) {
    for (Index head = 0; head < heads; ++head, old += slab_bytes(side)) {
      if (side.has_centres()) {
        upgrade_keys(side, old, side.slab(page, head));
      } else {
        std::copy_n(old, side.bytes(), side.slab(page, head));
      }
    }
  }
}

}  // namespace flashway::detail::version_1
