// An array of any framework, and the library's views of it.
#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <vector>

#include "flashway/flashway.h"

namespace flashway::python {

using detail::Range;
using detail::require;

constexpr int type_code(int dlpack_code, int bits) { return dlpack_code << 16 | bits; }

enum class Type {
  float32 = type_code(kDLFloat, 32),
  bfloat16 = type_code(kDLBfloat, 16),
  float16 = type_code(kDLFloat, 16),
  float64 = type_code(kDLFloat, 64),
  int32 = type_code(kDLInt, 32),
  uint64 = type_code(kDLUInt, 64),
  boolean = type_code(kDLBool, 8),
};

/// Calls visit(T{}) with the C++ type that has the same bits.
template <class Visit>
auto visit_type(Type type, const Visit& visit) {
  const auto is = [&](int code, int bits) { return type == Type{type_code(code, bits)}; };
  if (type == Type::float32) return visit(float{});
  if (type == Type::bfloat16) return visit(bf16{});
  if (type == Type::float16) return visit(f16{});
  if (type == Type::float64) return visit(double{});
  if (is(kDLInt, 8)) return visit(std::int8_t{});
  if (is(kDLInt, 16)) return visit(std::int16_t{});
  if (is(kDLInt, 32)) return visit(std::int32_t{});
  if (is(kDLInt, 64)) return visit(std::int64_t{});
  if (is(kDLUInt, 16)) return visit(std::uint16_t{});
  if (is(kDLUInt, 32)) return visit(std::uint32_t{});
  if (is(kDLUInt, 64)) return visit(std::uint64_t{});
  require(is(kDLUInt, 8) || type == Type::boolean, "an array has a type that flashway cannot read");
  return visit(std::uint8_t{});
}

inline Index size_of(Type type) {
  return visit_type(type, [](auto element) { return Index{sizeof element}; });
}

/// Fewer than four axes get leading ones of size 1, as in broadcasting. Strides are in elements.
struct Array {
  std::byte* data = nullptr;
  Type type = Type::float32;
  std::array<Index, 4> shape{1, 1, 1, 1};
  std::array<Index, 4> strides{};
  Index rank = 4;
  /// Whether it is PyTorch's, whose threads a call then runs on.
  bool is_tensor = false;

  Index count() const { return shape[0] * shape[1] * shape[2] * shape[3]; }

  bool is_contiguous() const {
    Index expected = 1;
    for (std::size_t axis = 4; axis-- > 0; expected *= shape[axis]) {
      if (shape[axis] > 1 && strides[axis] != expected) return false;
    }
    return true;
  }

  detail::Tensor tensor(bool heads_first) const {
    const std::size_t seq = heads_first ? 2 : 1;
    const auto axes = [&](const auto& of) { return Axes{of[0], of[seq], of[3 - seq], of[3]}; };
    return detail::erase(data, element_type(), axes(shape), axes(strides));
  }

  detail::PairTensor pairs() const {
    return detail::erase(data, element_type(), pair_axes(shape), pair_axes(strides));
  }

  template <class T>
  PairView<const T> pair_view() const {
    return {reinterpret_cast<const T*>(data), pair_axes(shape), pair_axes(strides)};
  }

  /// For a contiguous array of that type.
  template <class T>
  Span<T> span() const {
    return {reinterpret_cast<T*>(data), count()};
  }

  /// The elements in row-major order, whatever their strides and type.
  template <class T>
  std::vector<T> copied() const {
    std::vector<T> values;
    values.reserve(detail::to_size(count()));
    visit_type(type, [&]<class Stored>(Stored) {
      for (Index row = 0; std::ssize(values) < count(); ++row) {
        const Index offset = row / shape[2] / shape[1] * strides[0] +
                             row / shape[2] % shape[1] * strides[1] + row % shape[2] * strides[2];
        for (Index i = 0; i < shape[3]; ++i) {
          values.push_back(converted<T>(reinterpret_cast<Stored*>(data) + offset + i * strides[3]));
        }
      }
    });
    return values;
  }

 private:
  static PairAxes pair_axes(const std::array<Index, 4>& of) { return {of[0], of[1], of[2], of[3]}; }

  detail::ElementType element_type() const {
    if (type == Type::bfloat16) return detail::ElementType::bf16;
    if (type == Type::float16) return detail::ElementType::f16;
    require(type == Type::float32, "a tensor is not float32, bfloat16 or float16");
    return detail::ElementType::f32;
  }

  template <class T, class Stored>
  static T converted(const Stored* address) {
    if constexpr (Element<Stored>) {
      return static_cast<T>(detail::load_float(address));
    } else {
      if constexpr (std::same_as<Stored, std::uint64_t> && std::same_as<T, Index>) {
        require(*address >> 63 == 0, "an array holds an unsigned integer from 2**63 up, ",
                "which only segment ids and a seed may");
      }
      return static_cast<T>(*address);
    }
  }
};

}  // namespace flashway::python
