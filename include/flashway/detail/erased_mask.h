// A mask with its type erased, as the kernels and the reference see it.
#pragma once

#include <algorithm>
#include <array>

#include "flashway/blocks.h"
#include "flashway/detail/row_bits.h"
#include "flashway/mask/concept.h"

namespace flashway::detail {

/// A prepared mask of any type. The kernels ask it once a tile, so the virtual call costs nothing
/// measurable, and a new mask type compiles no kernel code.
class ErasedMask {
 public:
  virtual ~ErasedMask() = default;
  virtual Visibility classify(const MaskTile& tile) const = 0;
  virtual void fill(const MaskTile& tile, KeyBits bits) const = 0;
  virtual void fill_row(const MaskTile& tile, RowBits& row) const {
    fill_row_by_tiles(*this, tile, row.data());
  }
};

/// `M` may be a reference.
template <class M>
class ErasedMaskFor final : public ErasedMask {
 public:
  explicit ErasedMaskFor(M mask) : mask_(static_cast<M&&>(mask)) {}
  Visibility classify(const MaskTile& tile) const override { return mask_.classify(tile); }
  void fill(const MaskTile& tile, KeyBits bits) const override { mask_.fill(tile, bits); }
  void fill_row(const MaskTile& tile, RowBits& row) const override { read_row(mask_, tile, row); }

 private:
  M mask_;
};

template <Mask M>
auto erase_mask(const M& mask, const MaskExtent& extent) {
  return ErasedMaskFor<decltype(prepared(mask, extent))>(prepared(mask, extent));
}

/// Calls visit(MaskTile) for the parts of `all`, row by row.
template <class Visit>
void for_each_part(const MaskTile& all, BlockSizes size, const Visit& visit) {
  MaskTile tile = all;
  for (Index query = 0; query < all.queries.count; query += tile.queries.count) {
    tile.queries = all.queries.slice(query, std::min(size.q, all.queries.count - query));
    for (Index key = 0; key < all.keys.count; key += tile.keys.count) {
      tile.keys = all.keys.slice(key, std::min(size.kv, all.keys.count - key));
      visit(tile);
    }
  }
}

/// Like the kernels, reads the bits where the mask is unsure.
inline Visibility exact_visibility(const ErasedMask& mask, const MaskTile& tile) {
  const Visibility claimed = mask.classify(tile);
  if (claimed != Visibility::partial) return claimed;
  bool none = true;
  bool all = true;
  for_each_part(tile, {word_bits, word_bits}, [&](const MaskTile& part) {
    std::array<std::uint64_t, word_bits> words{};
    const KeyBits bits(words.data(), to_size(part.keys.count));
    mask.fill(part, bits);
    const Visibility found = visibility_of(bits, part.queries.count);
    none &= found == Visibility::hidden;
    all &= found == Visibility::full;
  });
  return visibility(none, all);
}

}  // namespace flashway::detail
