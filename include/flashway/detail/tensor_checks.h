// The checks of single tensors and lists, which every kind of call needs.
#pragma once

#include <initializer_list>

#include "flashway/detail/call.h"

namespace flashway::detail {

template <class Shape>
void check_input(const char* name, const Erased<Shape>& tensor) {
  check_layout(name, tensor.data, tensor.shape, tensor.strides, size_of(tensor.type));
}

template <class Shape>
void check_input(const char* name, const Erased<Shape>& tensor, const Shape& expected) {
  require(tensor.shape == expected, name, " has shape ", tensor.shape, "; expected ", expected);
  check_input(name, tensor);
}

template <class Shape>
void check_output(const char* name, const Erased<Shape>& tensor, const Shape& expected) {
  check_input(name, tensor, expected);
  const auto sizes = as_array(tensor.shape);
  const auto steps = as_array(tensor.strides);
  for (std::size_t axis = 0; axis < sizes.size() && !is_empty(tensor.shape); ++axis) {
    require(sizes[axis] == 1 || steps[axis] != 0, name,
            " is written, so it may not broadcast, but ", "it has shape ", tensor.shape,
            " and strides ", tensor.strides);
  }
}

inline void check_list(const char* name, Span<const float> list, Index size, const char* layout) {
  require(list.size() == size, name, " has ", list.size(), " values; expected ", size, ", ",
          layout);
  require(list.data() != nullptr || size == 0, name, " is a null pointer with ", size, " values");
}

inline void check_per_row(const char* name, Span<const float> list, const Axes& shape) {
  check_list(name, list, shape.batch * shape.heads * shape.seq, "[batch, heads, queries]");
}

/// Where an argument's memory starts; null if it has none.
struct Start {
  const char* name;
  const void* address;

  template <class Shape>
  Start(const char* label, const Erased<Shape>& tensor)
      : name(label), address(is_empty(tensor.shape) ? nullptr : tensor.data) {}
  Start(const char* label, Span<const float> list)
      : name(label), address(list.empty() ? nullptr : list.data()) {}
};

inline void check_apart(std::initializer_list<Start> outputs, std::initializer_list<Start> inputs) {
  for (const Start& output : outputs) {
    for (const auto& others : {outputs, inputs}) {
      for (const Start& other : others) {
        require(&other == &output || output.address == nullptr || output.address != other.address,
                output.name, " is written, but starts at the same address as ", other.name);
      }
    }
  }
}

/// The templates rule these out, but a binding has no templates.
inline void check_type(const char* name, ElementType type, ElementType expected, bool or_float) {
  require(type == expected || (or_float && type == ElementType::f32), name, " is ",
          format_of(type).name, "; expected ", format_of(expected).name, or_float ? " or f32" : "");
}

}  // namespace flashway::detail
