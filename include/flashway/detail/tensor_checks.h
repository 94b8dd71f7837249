// The checks of single tensors and lists, which every kind of call needs.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <utility>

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

inline void check_whole_blocks(const char* name, const Tensor& tensor) {
  if (!is_block_format(tensor.type)) return;
  const Format& format = format_of(tensor.type);
  require(tensor.shape.dim % format.block_numbers == 0 && tensor.strides.dim == 1, name, " is ",
          format.name, " with head size ", tensor.shape.dim, " and a last stride of ",
          tensor.strides.dim, "; expected a multiple of ", format.block_numbers, " and 1");
}

/// The bytes without a gap around an argument's first element: all of them, if it is contiguous in
/// any order. Its layout has been checked.
struct Memory {
  const char* name;
  std::uintptr_t begin, end;
  bool has_repeats = false;  ///< Whether two of its elements are known to share their bytes.

  Memory(const char* label, Span<const float> list)
      : name(label),
        begin(reinterpret_cast<std::uintptr_t>(list.data())),
        end(begin + to_size(list.size()) * sizeof(float)) {}

  template <class Shape>
  Memory(const char* label, const Erased<Shape>& tensor)
      : name(label), begin(reinterpret_cast<std::uintptr_t>(tensor.data)), end(begin) {
    if (tensor.data == nullptr || is_empty(tensor.shape)) return;
    auto sizes = as_array(tensor.shape);
    sizes.back() = ceil_div(sizes.back(), format_of(tensor.type).block_numbers);
    extend(sizes, as_array(tensor.strides), size_of(tensor.type));
  }

 private:
  void extend(std::array<Index, 4> sizes, const std::array<Index, 4>& strides, Index element) {
    Index run = 1;
    for (std::size_t turn = 0; turn < sizes.size(); ++turn) {
      for (std::size_t axis = sizes.size(); axis-- > 0;) {
        if (sizes[axis] == 1 || std::abs(strides[axis]) > run) continue;
        has_repeats |= std::abs(strides[axis]) < run;
        const Index span = strides[axis] * (std::exchange(sizes[axis], 1) - 1);
        run += std::abs(span);
        if (span < 0) begin -= to_size(-span * element);
      }
    }
    end = begin + to_size(run) * to_size(element);
  }
};

template <class Shape>
void check_output(const char* name, const Erased<Shape>& tensor, const Shape& expected) {
  check_input(name, tensor, expected);
  require(!Memory(name, tensor).has_repeats, name,
          " is written, so it may not broadcast or overlap itself, but it has shape ", tensor.shape,
          " and strides ", tensor.strides);
}

inline void check_list(const char* name, Span<const float> list, Index size, const char* layout) {
  require(list.size() == size, name, " has ", list.size(), " values; expected ", size, ", ",
          layout);
  require(list.data() != nullptr || size == 0, name, " is a null pointer with ", size, " values");
}

inline void check_per_row(const char* name, Span<const float> list, const Axes& shape) {
  check_list(name, list, shape.batch * shape.heads * shape.seq, "[batch, heads, queries]");
}

inline void check_apart(std::initializer_list<Memory> outputs,
                        std::initializer_list<Memory> inputs) {
  for (const Memory& output : outputs) {
    for (const auto& others : {outputs, inputs}) {
      for (const Memory& other : others) {
        if (&other == &output ||
            std::max(output.begin, other.begin) >= std::min(output.end, other.end))
          continue;
        refuse(output.name, " is written, but ",
               output.begin == other.begin ? "starts at the same address as " : "overlaps ",
               other.name);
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
