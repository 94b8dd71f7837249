// ggml's tensors as flashway's. It uses only ggml's public header.
#pragma once

#include <ggml.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "flashway/flashway.h"

namespace flashway::ggml {

using detail::ElementType;
using detail::require;

inline ElementType type_of(const ggml_tensor& tensor) {
  // By its name, which an older ggml's header lacks. ggml counts its numbers one by one.
  if (ggml_type_name(tensor.type) == std::string_view("f8_e4m3")) {
    require(ggml_type_size(tensor.type) == 1 && ggml_blck_size(tensor.type) == 1 &&
                tensor.nb[0] == 1 && tensor.ne[0] % detail::block_numbers == 0,
            "a row of f8_e4m3 is not a run of bytes whose length is a multiple of ",
            detail::block_numbers);
    return ElementType::f8_e4m3;
  }
  const ElementType type = [&] {
    switch (tensor.type) {
      case GGML_TYPE_F32:
        return ElementType::f32;
      case GGML_TYPE_BF16:
        return ElementType::bf16;
      case GGML_TYPE_F16:
        return ElementType::f16;
      case GGML_TYPE_Q8_0:
        return ElementType::q8_0;
      case GGML_TYPE_Q4_0:
        return ElementType::q4_0;
      case GGML_TYPE_Q4_1:
        return ElementType::q4_1;
      case GGML_TYPE_Q5_0:
        return ElementType::q5_0;
      case GGML_TYPE_Q5_1:
        return ElementType::q5_1;
      case GGML_TYPE_IQ4_NL:
        return ElementType::iq4_nl;
      default:
        detail::refuse("there is no kernel for the type ", ggml_type_name(tensor.type));
    }
  }();
  require(std::cmp_equal(ggml_type_size(tensor.type), size_of(type)) &&
              ggml_blck_size(tensor.type) == format_of(type).block_numbers,
          "this ggml's ", ggml_type_name(tensor.type), " has blocks of another size");
  return type;
}

/// ggml counts axes from the innermost, and strides in bytes. `axes` names four of its axes in the
/// order of Shape's fields.
template <class Shape>
detail::Erased<Shape> tensor_of(const ggml_tensor& tensor, const std::array<int, 4>& axes) {
  const ElementType type = type_of(tensor);
  const auto size = [&](std::size_t field) { return Index{tensor.ne[axes[field]]}; };
  const auto stride = [&](std::size_t field) {
    if (type == ElementType::f8_e4m3 && axes[field] == 0) return Index{1};
    const auto bytes = static_cast<Index>(tensor.nb[axes[field]]);
    require(bytes % size_of(type) == 0, "a stride of ", bytes, " bytes is no whole number of ",
            format_of(type).name);
    return bytes / size_of(type);
  };
  return detail::erase(tensor.data, type, Shape{size(0), size(1), size(2), size(3)},
                       Shape{stride(0), stride(1), stride(2), stride(3)});
}

/// `count` places of one axis, from `first` on.
template <class Shape>
void narrow(detail::Erased<Shape>& tensor, Index Shape::* axis, Index first, Index count = 1) {
  require(first + count <= tensor.shape.*axis, "a tensor of shape ", tensor.shape,
          " is too small for the call");
  tensor.data += first * tensor.strides.*axis * size_of(tensor.type);
  tensor.shape.*axis = count;
  if (count == 1) tensor.strides.*axis = 0;
}

inline void refuse_what_is_new(const ggml_tensor& op, int known_sources, int known_parameters) {
  const auto is_set = [](auto value) { return value != decltype(value){}; };
  require(std::none_of(op.src + known_sources, std::end(op.src), is_set) &&
              std::none_of(op.op_params + known_parameters, std::end(op.op_params), is_set),
          "the operation has an input or a parameter that is new in this ggml");
}

}  // namespace flashway::ggml
