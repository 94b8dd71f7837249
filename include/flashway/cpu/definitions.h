// Defines what entry.h declares: for each header-only user, or once in flashway::compiled.
#pragma once

#include "flashway/cpu/backward.h"
#include "flashway/cpu/forward.h"
#include "flashway/cpu/merge.h"
#include "flashway/cpu/simd/dispatch.h"
#include "flashway/detail/entry.h"
#include "flashway/detail/validate.h"

namespace flashway::detail {

template <Element KV>
Engine select_engine() {
  return best_engine<KV>();
}

}  // namespace flashway::detail
