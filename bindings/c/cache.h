// The handle of a paged cache, which the Python package shares with the C interface.
#pragma once

#include "flashway/c_api.h"
#include "flashway/paged/calls.h"
#include "flashway/paged/load.h"
#include "flashway/paged/save.h"

struct flashway_cache {  // NOLINT(readability-identifier-naming): C's name.
  flashway::detail::HeldSequences held;
};

namespace flashway::c {

/// Behaves as flashway_cache_save().
inline void save(detail::CacheWriter&& writer, void* bytes, Index capacity, Index* size) {
  detail::require(size != nullptr, "the place for the size is null");
  if (bytes != nullptr || capacity != 0)
    writer.write_to({static_cast<std::byte*>(bytes), capacity});
  *size = writer.size();
}

}  // namespace flashway::c
