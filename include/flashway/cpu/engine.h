// Which routines a call runs on.
#pragma once

#include "flashway/cpu/simd/routines.h"
#include "flashway/detail/entry.h"
#include "flashway/detail/page_layout.h"

namespace flashway::detail {

FLASHWAY_ENTRY Engine select_engine();

/// The routines for the products that have queries along the lanes.
inline const Routines& panel_routines(const Call& call, const Engine& engine) {
  const bool may_round =
      call.q.type == ElementType::bf16 || call.options.precision != Precision::tensor;
  return may_round ? *engine.bf16_pairs : *engine.floats;
}

/// Whether a PagedCache's words are the cells of these routines, or widen to them. A prompt then
/// takes the usual products, which spares it the transposing of each tile.
inline bool fits_panels(const CachedKeys& cache, const Routines& simd) {
  const auto fits = [&](const SlabLayout& slabs) {
    return !slabs.is_integer() && slabs.per_word() == simd.per_cell;
  };
  return fits(cache.keys) && fits(cache.values);
}

}  // namespace flashway::detail
