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

FLASHWAY_ENTRY const char* name_of_target() { return select_engine().target; }

}  // namespace flashway::detail
