// A DenseMask from a tensor whose element type is known only at run time.
#pragma once

#include "flashway/c_api.h"
#include "flashway/mask/dense_mask.h"

namespace flashway::c {

/// Only the size of an element matters, since it is visible unless all its bits are 0. `policy` is
/// one of the C interface's constants.
inline DenseMask dense_mask(const void* data, Index element_bytes, const PairAxes& shape,
                            const PairAxes& strides, Index policy) {
  const auto of = [&]<class T>(T) {
    const PairView<const T> view(static_cast<const T*>(data), shape, strides);
    if (policy == FLASHWAY_KEEP_DENSE) return DenseMask(view, KeepDense{});
    if (policy == FLASHWAY_REQUIRE_SEGMENTS) return DenseMask(view, RequireSegments{});
    detail::require(policy == FLASHWAY_PREFER_SEGMENTS, "the dense mask's policy is ", policy,
                    "; expected one of its constants");
    return DenseMask(view);
  };
  if (element_bytes == 1) return of(std::uint8_t{});
  if (element_bytes == 2) return of(std::uint16_t{});
  return element_bytes == 4 ? of(std::uint32_t{}) : of(std::uint64_t{});
}

}  // namespace flashway::c
