// Defines what entry.h declares: for each header-only user, or once in flashway::compiled.
#pragma once

#include "flashway/kernel/backward.h"
#include "flashway/kernel/entry.h"
#include "flashway/kernel/forward.h"
#include "flashway/kernel/merge.h"
#include "flashway/kernel/validate.h"
#include "flashway/simd/dispatch.h"

namespace flashway::detail {

template <Element KV>
Engine select_engine() {
  return best_engine<KV>();
}

}  // namespace flashway::detail
