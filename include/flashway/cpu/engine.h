// Which routines a call runs on.
#pragma once

#include "flashway/cpu/simd/routines.h"
#include "flashway/detail/entry.h"

namespace flashway::detail {

FLASHWAY_ENTRY Engine select_engine();

/// The routines for the products that have queries along the lanes.
inline const Routines& panel_routines(const Call& call, const Engine& engine) {
  const bool may_round =
      call.q.type == ElementType::bf16 || call.options.precision != Precision::tensor;
  return may_round ? *engine.bf16_pairs : *engine.floats;
}

}  // namespace flashway::detail
