// A PagedCache's settings, and the error of a full one.
#pragma once

#include <stdexcept>

#include "flashway/element.h"
#include "flashway/index.h"

namespace flashway {

struct PagedCacheConfig {
  Index kv_heads = 0;
  Index dim = 0;
  Index v_dim = 0;  ///< 0 means the same as `dim`.
  CacheType keys = CacheType::as_given;
  CacheType values = CacheType::as_given;
  /// The size of the pool, from which each sequence takes whole pages of 64 tokens. With 0 it grows
  /// as needed.
  Index max_tokens = 0;
  /// If not 0, a query sees at most this many keys up to its own, and older pages are freed.
  Index window = 0;
  /// With a window, a sequence can always go back to this many tokens short of its longest.
  Index roll_back_depth = 64;
};

/// The pool has too few free pages. Nothing has changed, so release a sequence and try again.
class CacheFull : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace flashway
