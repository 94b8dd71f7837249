// How a PagedCache lays out its pages. Saved caches hold them so; see saved_format.h.
//
// A page has 64 tokens: a *slab* of keys for each KV head, then one of values for each. A slab is a
// ready operand of the micro-kernel, with its *words* along the lanes. A word holds the numbers
// that are neighbours along the axis that the matmul sums over, the first in its lowest bits:
//
//   keys    [channel word][token]      so a score needs no sum across lanes
//   values  [token word][channel]
//
// A quantised format holds a token's Hadamard transform, which spreads an outlier channel over all
// channels. A number is then its code's codebook value times the token's scale. A value's mean is
// subtracted before the transform.
//
// Keys may share a vector that dwarfs the rest of them, such as a projection's bias. So a quantised
// slab of keys has room for a few *centres*. A key that lies near one is its *member*, and its
// codes hold the difference. A centre without members is all zeros.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "flashway/detail/buffer.h"
#include "flashway/detail/format.h"
#include "flashway/mask/concept.h"

namespace flashway::detail {

inline constexpr Index page_tokens = 64;

/// One for an attention sink, one for the other keys, and one for their mean.
inline constexpr Index slab_centres = 3;

/// What a quantised slab keeps for each token.
struct TokenScales {
  std::array<float, page_tokens> scale;
  std::array<float, page_tokens> offset;  ///< A key's sum of codebook values, or a value's mean.
};

/// The slabs of the keys, or those of the values.
struct SlabLayout {
  CacheType type = CacheType::f32;
  Index dim = 0;
  bool of_keys = false;
  Index start = 0;  ///< Of the first head's, within a page.

  const Format& format() const { return format_of(type); }
  bool is_quantised() const { return format().is_quantised; }
  bool has_centres() const { return of_keys && is_quantised(); }
  Index bits() const { return format().bits(); }
  /// f16 is widened as it is loaded, so its words are 16 bits. The others' are 32.
  Index per_word() const { return type == CacheType::f16 ? 1 : 32 / bits(); }
  /// The channels with their padding, which is zero before any transform.
  Index width() const { return round_up(dim, 16); }
  Index word_bytes() const { return format().bytes_for(page_tokens * width()); }
  Index flags_start() const {
    return word_bytes() + (is_quantised() ? Index{sizeof(TokenScales)} : 0);
  }
  Index centre_bytes() const { return width() * Index{sizeof(bf16)}; }
  Index bytes() const {
    return flags_start() + cache_line +
           (has_centres() ? round_up(slab_centres * centre_bytes(), cache_line) : 0);
  }

  std::byte* slab(std::byte* page, Index head) const { return page + start + head * bytes(); }

  TokenScales& scales(std::byte* slab) const {
    return *reinterpret_cast<TokenScales*>(slab + word_bytes());
  }

  /// A bit for each token that has a NaN or an infinity. In a quantised format, all of it is then
  /// NaN.
  std::uint64_t& not_finite(std::byte* slab) const {
    return *reinterpret_cast<std::uint64_t*>(slab + flags_start());
  }

  /// A bit for each key that is stored as its difference from this centre.
  std::uint64_t& members(std::byte* slab, Index centre) const {
    return (&not_finite(slab))[1 + centre];
  }

  /// Transformed, as the keys are. Any vector would do, so rounding it to bf16 costs nothing.
  bf16* centre(std::byte* slab, Index number) const {
    return reinterpret_cast<bf16*>(slab + flags_start() + cache_line) + number * width();
  }

  /// Frees a centre if that leaves it no member.
  void remove_members(std::byte* slab, Index number, std::uint64_t keys) const {
    std::uint64_t& left = members(slab, number);
    if (left == 0) return;
    left &= ~keys;
    if (left == 0) std::fill_n(centre(slab, number), width(), bf16{});
  }

  /// Where a number starts, in bits from the start of its slab.
  Index bit_of(Index token, Index channel) const {
    const Index along = of_keys ? channel : token;
    const Index word =
        along / per_word() * (of_keys ? page_tokens : width()) + (of_keys ? token : channel);
    return (word * per_word() + along % per_word()) * bits();
  }
};

/// A sequence's pages, from the first that it still holds.
struct PageList {
  std::byte* const* pages = nullptr;
  Index first = 0;

  std::byte* of_token(Index position) const { return pages[position / page_tokens - first]; }
};

/// What makes a Call read a PagedCache. Its `k` and `v` then only give sizes, and a key's index is
/// its position in its sequence.
struct CachedKeys {
  SlabLayout keys, values;
  const PageList* sequences = nullptr;
};

}  // namespace flashway::detail
