// Keeps a step's mask from forward until backward.
#pragma once

#include "flashway/detail/entry.h"
#include "flashway/mask/any_mask.h"
#include "flashway/mask/dense_mask.h"
#include "flashway/mask/detail/by_index.h"

namespace flashway::detail {

/// A mask's answers, under its own traits. Backward then cuts its tiles as forward did.
struct StoredAnswers {
  DenseMask answers;
  MaskTraits own;

  Visibility classify(const MaskTile& tile) const { return answers.classify(tile); }
  void fill(const MaskTile& tile, KeyBits bits) const { answers.fill(tile, bits); }
  void fill_row(const MaskTile& tile, RowBits& row) const { answers.fill_row(tile, row); }
  MaskTraits traits() const { return own; }
};

/// A mask may read the caller's memory, such as segment ids, or a function's captures. Such a mask
/// is asked now, since that memory may be refilled before backward.
inline AnyMask lasting_mask(const Call& call, const AnyMask& mask) {
  if (mask.borrows_nothing()) return mask;
  const MaskExtent extent = validate_inputs(call);
  PairAxes shape = pairs_of(extent);
  if (!call.mask_traits.reads_head) shape.heads = 1;
  const auto erased = erase_mask(mask, extent);
  return StoredAnswers{DenseMask(BlockBits(shape, MaskByIndex(call, erased))), call.mask_traits};
}

}  // namespace flashway::detail
