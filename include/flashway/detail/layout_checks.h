// Checks that a strided tensor's shape and strides can be used at all.
#pragma once

#include <algorithm>
#include <array>

#include "flashway/view.h"

namespace flashway::detail {

inline std::array<Index, 4> as_array(const Axes& axes) {
  return {axes.batch, axes.seq, axes.heads, axes.dim};
}

inline std::array<Index, 4> as_array(const PairAxes& axes) {
  return {axes.batch, axes.heads, axes.queries, axes.keys};
}

template <class Shape>
bool is_empty(const Shape& shape) {
  const auto sizes = as_array(shape);
  return sizes[0] == 0 || sizes[1] == 0 || sizes[2] == 0 || sizes[3] == 0;
}

/// The shape with size 1 along each axis of stride 0, so that repeats are not read or stored.
inline PairAxes without_repeats(PairAxes shape, const PairAxes& strides) {
  for (const auto axis :
       {&PairAxes::batch, &PairAxes::heads, &PairAxes::queries, &PairAxes::keys}) {
    if (strides.*axis == 0) shape.*axis = std::min<Index>(shape.*axis, 1);
  }
  return shape;
}

/// After this check, no element count and no byte offset of the tensor overflows.
template <class Shape>
void check_layout(const char* name, const void* data, const Shape& shape, const Shape& strides,
                  Index element_size) {
  const auto sizes = as_array(shape);
  const auto steps = as_array(strides);
  Index elements = 1;
  Index reach = 0;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    require(sizes[axis] >= 0, name, " has shape ", shape, "; expected sizes from 0 up");
    if (sizes[axis] <= 1) continue;
    Index span = 0;
    const bool overflows =
        __builtin_mul_overflow(elements, sizes[axis], &elements) ||
        __builtin_mul_overflow(steps[axis], sizes[axis] - 1, &span) ||
        __builtin_mul_overflow(span, span < 0 ? -element_size : element_size, &span) ||
        __builtin_add_overflow(reach, span, &reach);
    require(!overflows, name, " with shape ", shape, " and strides ", strides,
            " overflows 63 bits");
  }
  require(data != nullptr || is_empty(shape), name, " is a null pointer with shape ", shape);
}

/// Throws unless each axis has size 1 or the call's size.
inline void check_broadcast(const char* name, const PairAxes& shape, const PairAxes& call) {
  const auto sizes = as_array(shape);
  const auto expected = as_array(call);
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    require(sizes[axis] == 1 || sizes[axis] == expected[axis], name, " has shape ", shape,
            "; expected ", call, ", or 1 for any axis");
  }
}

}  // namespace flashway::detail
