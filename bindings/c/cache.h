// The handle of a paged cache, which the Python package shares with the C interface.
#pragma once

#include "flashway/c_api.h"
#include "flashway/paged/calls.h"

struct flashway_cache {  // NOLINT(readability-identifier-naming): C's name.
  flashway::detail::HeldSequences held;
};
