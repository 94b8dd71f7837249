// The units of the checker's error model, which docs/error-model.md derives.
#pragma once

#include <algorithm>
#include <cmath>

#include "flashway/reference/naive.h"

namespace flashway::detail {

/// The largest relative error of rounding to a type.
constexpr double roundoff(ElementType type) {
  if (type == ElementType::f32) return 0x1p-24;
  return type == ElementType::bf16 ? 0x1p-8 : 0x1p-11;
}

inline constexpr double float_roundoff = roundoff(ElementType::f32);
/// The relative error that each term of a long float sum takes, from exp and from the additions.
inline constexpr double float_term_error = 16 * float_roundoff;
/// The part of that error which may have one sign for all terms.
inline constexpr double float_term_drift = 8 * float_roundoff;
/// The kernels take weights below 2^-100 as 0, and the slope of a soft cap below this.
inline constexpr double flushed_weight = 0x1p-99;
inline constexpr double flushed_cap_derivative = 2e-10;
/// The squares are of largest errors, which makes this five to ten standard deviations.
inline constexpr double deviations = 3;

/// The relative error of a weight, or of its gradient, as a term of a matrix product.
constexpr double term_error(const Arithmetic& arithmetic) {
  return arithmetic.weights == Rounding::bf16 ? roundoff(ElementType::bf16) : float_term_error;
}

/// Bounds on the errors of an array's elements.
struct Errors {
  Numbers independent;  ///< The sum of the squares of errors whose signs are independent.
  Numbers aligned;      ///< The sum of errors that may all have one sign.

  Numbers bound() const { return deviations * independent.sqrt() + aligned; }

  Errors transposed() const { return {independent.transpose(), aligned.transpose()}; }

  Errors scaled(const Numbers& factors) const {
    return {independent * factors.square(), aligned * factors.abs()};
  }

  /// The errors of the matrix product of this array and exact `terms`.
  Errors times(const Numbers& terms) const {
    const Numbers sizes = finite_part(terms).abs();
    return {product(independent, sizes.square()), product(aligned, sizes)};
  }

  friend Errors operator+(const Errors& a, const Errors& b) {
    return {a.independent + b.independent, a.aligned + b.aligned};
  }
};

/// The error of each row of `a` times each row of `b`. A sum of int16 products is exact, but its
/// way back to a float has four roundings.
inline Numbers dot_error(const Numbers& a, const Numbers& b, const Arithmetic& arithmetic) {
  const double in_float = 1 + std::sqrt(static_cast<double>(a.cols())) / 2;
  return float_roundoff * std::max(in_float, arithmetic.weights == Rounding::int16 ? 4.0 : 0.0) *
         product(finite_part(a).abs(), finite_part(b).abs().transpose());
}

}  // namespace flashway::detail
