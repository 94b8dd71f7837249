// Defines what detail/entry.h declares: for each header-only user, or once in flashway::compiled.
#pragma once

#include "flashway/cpu/backward.h"
#include "flashway/cpu/copy.h"
#include "flashway/cpu/forward.h"
#include "flashway/cpu/merge.h"
#include "flashway/cpu/simd/dispatch.h"
#include "flashway/cpu/weights.h"
#include "flashway/detail/validate.h"

namespace flashway::detail {

FLASHWAY_ENTRY Engine select_engine() {
  return on_best_target([](auto target) { return engine_of(target); });
}

FLASHWAY_ENTRY Arithmetic backward_arithmetic(const Call& call) {
  return Arithmetic::all(panel_routines(call, select_engine()).rounds_operands() ? Rounding::bf16
                                                                                 : Rounding::none);
}

FLASHWAY_ENTRY Arithmetic forward_arithmetic(const Call& call, const Sequence& sequence) {
  const Engine engine = select_engine();
  if (forward_decodes(call, sequence)) {
    return {.queries = DecodeProducts::in_pairs(call, panel_routines(call, engine))
                           ? Rounding::bf16
                           : Rounding::none};
  }
  if (call.options.precision == Precision::int8 && engine.bytes != nullptr)
    return Arithmetic::all(Rounding::int8);
  return backward_arithmetic(call);
}

FLASHWAY_ENTRY const char* name_of_target() { return select_engine().target; }

}  // namespace flashway::detail
