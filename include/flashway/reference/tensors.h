// Tensors of doubles, and how they are read from and written to a caller's.
#pragma once

#include <array>
#include <vector>

#include "flashway/detail/call.h"

namespace flashway::detail {

inline float round_to(ElementType type, double value) {
  return visit_element(type, [&]<class T>(T rounded) {
    store_float(static_cast<float>(value), &rounded);
    return load_float(&rounded);
  });
}

/// A contiguous tensor of doubles, which starts as zeros.
struct Doubles {
  std::array<Index, 4> sizes{};
  std::vector<double> values{};

  Doubles() = default;
  explicit Doubles(const std::array<Index, 4>& shape)
      : sizes(shape), values(to_size(shape[0] * shape[1] * shape[2] * shape[3])) {}

  /// An axis of size 1 broadcasts.
  double& operator()(Index a, Index b, Index c, Index d) {
    const std::array<Index, 4> at{a, b, c, d};
    Index flat = 0;
    for (std::size_t axis = 0; axis < 4; ++axis) {
      flat = flat * sizes[axis] + (sizes[axis] == 1 ? 0 : at[axis]);
    }
    return values[to_size(flat)];
  }
};

/// Calls visit(index, place in contiguous order).
template <class Visit>
void for_each_index(const std::array<Index, 4>& sizes, const Visit& visit) {
  const Index count = sizes[0] * sizes[1] * sizes[2] * sizes[3];
  for (Index flat = 0; flat < count; ++flat) {
    const Index row = flat / sizes[3];
    visit(std::array{row / sizes[2] / sizes[1], row / sizes[2] % sizes[1], row % sizes[2],
                     flat % sizes[3]},
          to_size(flat));
  }
}

template <class Shape>
Doubles read_all(const Erased<Shape>& tensor) {
  Doubles all(as_array(tensor.shape));
  for_each_index(all.sizes, [&](const std::array<Index, 4>& at, std::size_t flat) {
    all.values[flat] = tensor.load(at[0], at[1], at[2], at[3]);
  });
  return all;
}

template <class Shape>
void write_all(const Doubles& all, const Erased<Shape>& tensor) {
  for_each_index(as_array(tensor.shape), [&](const std::array<Index, 4>& at, std::size_t flat) {
    store_float(static_cast<float>(all.values[flat]), tensor.address(at[0], at[1], at[2], at[3]),
                tensor.type);
  });
}

/// A list as a contiguous tensor of these sizes; no tensor if the list is empty.
inline Tensor as_tensor(Span<const float> list, const std::array<Index, 4>& sizes) {
  return list.empty() ? Tensor() : erase(bshd(list.data(), sizes[0], sizes[1], sizes[2], sizes[3]));
}

}  // namespace flashway::detail
