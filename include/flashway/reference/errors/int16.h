// Precision::int16 in double: the operands as the kernels round them, and the errors of the factors
// that multiply those. docs/error-model.md derives each line.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "flashway/reference/errors/bounds.h"

namespace flashway::detail {

/// Each token's step, as a column.
inline Numbers int16_steps(const Numbers& rows) {
  Numbers steps(rows.rows(), 1);
  for (Index i = 0; i < rows.rows(); ++i) {
    const Eigen::ArrayXf token = rows.row(i).transpose().cast<float>();
    steps(i) = int16_step({token.data(), token.size()});
  }
  return steps;
}

/// Rounds each token's finite numbers, with no doubt: the kernels round an exact product once.
inline void round_to_int16(Numbers& rows) {
  const Numbers steps = int16_steps(rows);
  for (Index i = 0; i < rows.rows(); ++i) {
    const double factor = steps(i) > 0 ? round_to(ElementType::f32, 1 / steps(i)) : 0;
    for (double& number : rows.row(i)) {
      if (hwy::ScalarIsFinite(number)) number = std::nearbyint(number * factor) * steps(i);
    }
  }
}

/// For Q and K, of which a token that is not finite is NaN as a whole.
inline void spread_nan(Numbers& rows) {
  for (Index i = 0; i < rows.rows(); ++i) {
    if (hwy::ScalarIsFinite(rows.row(i).sum())) continue;
    rows.row(i) = std::numeric_limits<double>::quiet_NaN();
  }
}

/// The errors in `factors` · `terms` from rounding the factors. One step serves at most `run`
/// neighbours in a row of them, and with `has_other_heads` also terms that are not among these.
inline Errors int16_factor_errors(const Numbers& factors, const Numbers& terms, Index run,
                                  bool has_other_heads = false) {
  constexpr Index piece = 16;
  const Numbers tokens = finite_part(terms);
  const Numbers zeros = Numbers::Zero(factors.rows(), tokens.cols());
  if (factors.size() == 0) return {zeros, zeros};
  const auto longest = static_cast<double>(run);
  const Numbers steps = int16_steps(tokens).transpose().replicate(factors.rows(), 1);
  const Numbers sizes = finite_part(factors).abs();
  const Numbers folded = sizes * steps;
  const Numbers reach =
      sizes * tokens.abs().rowwise().maxCoeff().transpose().replicate(factors.rows(), 1) * 0x1p-15;

  // The tiles are unknown here, so a factor gets the step of all that could share one with it.
  Numbers half_steps(factors.rows(), factors.cols());
  Errors errors{zeros, zeros};
  for (Index first = 0; first < factors.cols(); first += piece) {
    const Index begin = std::max<Index>(0, first - run);
    const Index count = std::min(factors.cols(), first + piece + run) - begin;
    const Numbers by_code =
        folded.middleCols(begin, count).rowwise().maxCoeff() / double{int16_largest_code};
    const Numbers by_reach =
        reach.middleCols(begin, count).rowwise().sum() / double{int16_largest_reach};
    // Giving the largest factor a whole code widens the step by up to 0.2%.
    const Numbers half_step =
        0.501 * by_code.max(by_reach).max(double{std::numeric_limits<float>::min()});
    half_steps.middleCols(first, std::min(piece, factors.cols() - first)).colwise() =
        half_step.col(0);
    if (!has_other_heads) continue;
    errors.independent.colwise() +=
        longest * (half_step.col(0) * double{int16_largest_code}).square();
  }
  const Numbers most = finite_part(half_steps / steps);
  errors.independent += product(sizes.min(most).square(), tokens.square());
  // Factors below half a step may all be lost, and nearly equal ones round the same way.
  errors.aligned =
      product((sizes < most).select(sizes, 0), tokens.abs()) +
      product(finite_part(factors), tokens).abs() * (longest / 2 / int16_largest_reach);
  return errors;
}

}  // namespace flashway::detail
