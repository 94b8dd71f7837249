// An array of any framework, and the library's views of it.
#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "flashway/flashway.h"

namespace flashway::python {

using detail::require;

/// In the order of `_TYPES` in _native.py. The first three are ElementType's.
enum class Type { f32, bf16, f16, f64, i8, u8, i16, u16, i32, u32, i64 };

constexpr Index size_of(Type type) {
  constexpr std::array<Index, 11> sizes{4, 2, 2, 8, 1, 1, 2, 2, 4, 4, 8};
  return sizes[static_cast<std::size_t>(type)];
}

/// Fewer than four axes get leading ones of size 1, as in broadcasting. Strides are in elements.
struct Array {
  std::byte* data = nullptr;
  Type type = Type::f32;
  std::array<Index, 4> shape{1, 1, 1, 1};
  std::array<Index, 4> strides{};

  Index count() const { return shape[0] * shape[1] * shape[2] * shape[3]; }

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

  /// For an array that the package has made contiguous.
  template <class T>
  Span<T> span() const {
    return {reinterpret_cast<T*>(data), count()};
  }

  /// Lists are short, so a copy frees them from any rule on strides and types.
  template <class T>
  std::vector<T> copied() const {
    std::vector<T> values(detail::to_size(count()));
    for (Index flat = 0; flat < std::ssize(values); ++flat) {
      Index offset = 0;
      Index rest = flat;
      for (std::size_t axis = 4; rest > 0; rest /= shape[axis]) {
        --axis;
        offset += rest % shape[axis] * strides[axis];
      }
      values[detail::to_size(flat)] = element<T>(data + offset * size_of(type));
    }
    return values;
  }

 private:
  static PairAxes pair_axes(const std::array<Index, 4>& of) { return {of[0], of[1], of[2], of[3]}; }

  detail::ElementType element_type() const {
    require(type <= Type::f16, "a tensor is not float32, bfloat16 or float16");
    return static_cast<detail::ElementType>(type);
  }

  template <class T>
  T element(const std::byte* address) const {
    const auto load = [&]<class Stored>(Stored value) {
      std::memcpy(static_cast<void*>(&value), address, sizeof value);
      return hwy::ConvertScalarTo<T>(value);
    };
    switch (type) {
      case Type::f32:
        return load(float{});
      case Type::bf16:
        return load(bf16{});
      case Type::f16:
        return load(f16{});
      case Type::f64:
        return load(double{});
      case Type::i8:
        return load(std::int8_t{});
      case Type::u8:
        return load(std::uint8_t{});
      case Type::i16:
        return load(std::int16_t{});
      case Type::u16:
        return load(std::uint16_t{});
      case Type::i32:
        return load(std::int32_t{});
      case Type::u32:
        return load(std::uint32_t{});
      default:
        return load(std::int64_t{});
    }
  }
};

}  // namespace flashway::python
