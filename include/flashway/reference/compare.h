// Finds where two tensors differ most, and how much they may.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <ostream>
#include <string>
#include <vector>

#include "flashway/reference/naive.h"

namespace flashway {
namespace reference {

/// The largest error in one tensor.
struct Difference {
  std::string tensor{};
  /// Infinite where only one side is finite. NaNs and infinities otherwise match each other.
  double error = 0;
  std::array<Index, 4> index{};  ///< In the order of the tensor's axes.
  double got = 0;
  double want = 0;
  double tolerance = 0;  ///< The contract's, from check_forward() and check_backward(); else 0.

  /// Whether the error is within the tolerance.
  bool ok() const { return error <= tolerance; }

  friend std::ostream& operator<<(std::ostream& stream, const Difference& d) {
    return stream << d.tensor << ": largest error " << d.error << " at [" << d.index[0] << ", "
                  << d.index[1] << ", " << d.index[2] << ", " << d.index[3] << "], got " << d.got
                  << ", want " << d.want << ", tolerance " << d.tolerance;
  }
};

/// A Difference for each tensor that was checked.
struct Report {
  std::vector<Difference> tensors;

  /// Whether every tensor is within its tolerance.
  bool ok() const {
    return std::all_of(tensors.begin(), tensors.end(), [](const Difference& d) { return d.ok(); });
  }

  friend std::ostream& operator<<(std::ostream& stream, const Report& report) {
    for (const Difference& d : report.tensors)
      stream << (d.ok() ? "ok    " : "WRONG ") << d << '\n';
    return stream;
  }
};

}  // namespace reference

namespace detail {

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
    all.values[flat] = load_float(tensor.address(at[0], at[1], at[2], at[3]), tensor.type);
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

inline double largest_finite(const Doubles& tensor) {
  double largest = 0;
  for (const double value : tensor.values) {
    if (hwy::ScalarIsFinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

/// `got` is of `type`, which may be too narrow for `want`. In lse, -inf matches only itself.
inline reference::Difference difference(const std::string& name, const Doubles& got,
                                        const Doubles& want, ElementType type) {
  const bool is_lse = name == "lse";
  const auto is_empty_row = [](double value) { return hwy::ScalarIsInf(value) && value < 0; };
  reference::Difference worst{name};
  for_each_index(got.sizes, [&](const std::array<Index, 4>& at, std::size_t flat) {
    const double a = got.values[flat];
    const double b = want.values[flat];
    double error = std::numeric_limits<double>::infinity();
    if (hwy::ScalarIsFinite(a) && hwy::ScalarIsFinite(b)) {
      error = std::abs(a - b);
    } else if (!hwy::ScalarIsFinite(a) && !hwy::ScalarIsFinite(round_to(type, b)) &&
               (!is_lse || is_empty_row(a) == is_empty_row(b))) {
      error = 0;
    }
    if (error > worst.error || flat == 0) worst = {name, error, at, a, b};
  });
  return worst;
}

/// Holds a call's results against the contract's bound on their error.
class Checker {
 public:
  Checker(const Call& call, const GradientCall* d, const TileOracle& mask)
      : narrow_(call.options.precision == Precision::bf16 ? ElementType::bf16 : call.k.type),
        factor_(d != nullptr || call.options.soft_cap > 0 ? 3 : 2),
        exact_(NaiveAttention<double>(call, d, mask).run()),
        naive_(NaiveAttention<float>(call, d, mask, narrow_).run()),
        gradient_size_(std::max({largest_finite(exact_.d_q), largest_finite(exact_.d_k),
                                 largest_finite(exact_.d_v)})) {}

  const NaiveResults& exact() const { return exact_; }
  const reference::Report& report() const { return report_; }

  template <class Shape>
  void check(const char* name, const Erased<Shape>& tensor, Doubles NaiveResults::* result) {
    if (!tensor.given()) return;
    const Doubles& want = exact_.*result;
    double naive_error = 0;
    for (std::size_t i = 0; i < want.values.size(); ++i) {
      const double error = std::abs((naive_.*result).values[i] - want.values[i]);
      if (hwy::ScalarIsFinite(error)) naive_error = std::max(naive_error, error);
    }
    report_.tensors.push_back(difference(name, read_all(tensor), want, tensor.type));
    report_.tensors.back().tolerance =
        factor_ * naive_error + floor() * std::max({1.0, gradient_size_, largest_finite(want)});
  }

 private:
  /// 32 epsilons of float, or 2 of a 16-bit type.
  double floor() const {
    if (narrow_ == ElementType::f32) return 32 * 0x1p-23;
    return 2 * (narrow_ == ElementType::bf16 ? 0x1p-7 : 0x1p-10);
  }

  ElementType narrow_;
  double factor_;
  NaiveResults exact_;
  NaiveResults naive_;
  double gradient_size_;
  reference::Report report_;
};

}  // namespace detail
}  // namespace flashway
