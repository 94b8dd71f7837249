// Precision::int8 in double: the operands as the kernels quantise them, and the errors that remain.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "flashway/reference/errors/bounds.h"

namespace flashway::detail {

/// Pads each row with zeros to a multiple of 16 channels, and gives it the Hadamard transform with
/// fixed signs. A width that is no power of two takes two transforms, which overlap.
inline Numbers hadamard_transformed(const Numbers& rows) {
  const Index width = round_up(rows.cols(), 16);
  const auto size = static_cast<Index>(std::bit_floor(to_size(width)));
  Numbers result = Numbers::Zero(rows.rows(), width);
  result.leftCols(rows.cols()) = rows;
  for (Index turn = 0; turn < (size == width ? 1 : 2); ++turn) {
    auto part = result.middleCols(turn * (width - size), size);
    for (Index c = 0; c < size; ++c) {
      part.col(c) *= hadamard_sign(c) / std::sqrt(static_cast<double>(size));
    }
    for (Index apart = 1; apart < size; apart *= 2) {
      for (Index c = 0; c < size; ++c) {
        if ((c & apart) != 0) continue;
        const Numbers first = part.col(c);
        part.col(c) += part.col(c + apart);
        part.col(c + apart) = first - part.col(c + apart);
      }
    }
  }
  return result;
}

/// Rounds each row's finite numbers to 127 steps of its largest. The kernels see each number, and
/// that largest, off by up to the row's `float_error`. Returns how far their result may then lie
/// from this one: a number that they may round either way gets the middle, and half a step.
inline Numbers quantise(Numbers& rows, const Numbers& float_error) {
  const Numbers largest = finite_part(rows).abs().rowwise().maxCoeff();
  Numbers doubt = Numbers::Zero(rows.rows(), rows.cols());
  for (Index i = 0; i < rows.rows(); ++i) {
    const double step = std::max<double>(largest(i) / 127, std::numeric_limits<float>::min());
    const double error = float_error(i) + 4 * float_roundoff * largest(i);
    for (Index c = 0; c < rows.cols(); ++c) {
      if (!hwy::ScalarIsFinite(rows(i, c))) continue;
      const double low = std::floor((rows(i, c) - 2 * error) / step + 0.5);
      const double high = std::floor((rows(i, c) + 2 * error) / step + 0.5);
      rows(i, c) = (low + high) / 2 * step;
      doubt(i, c) = (high - low) / 2 * step + error * std::abs(low + high) / 254;
    }
  }
  return doubt;
}

/// For Q or K. A token that is not finite becomes NaN in all channels, as in the kernels.
inline Numbers quantise_transformed(Numbers& rows) {
  const Numbers norms = rows.square().rowwise().sum().sqrt();
  rows = hadamard_transformed(finite_part(rows));
  // Each of the transform's steps is orthogonal, and adds at most one rounding of the norm.
  const auto width = to_size(rows.cols());
  const auto steps =
      static_cast<double>(std::bit_width(width) + 1) * (std::has_single_bit(width) ? 1 : 2);
  Numbers doubt = quantise(rows, steps * float_roundoff * finite_part(norms));
  for (Index i = 0; i < rows.rows(); ++i) {
    if (!hwy::ScalarIsFinite(norms(i))) rows.row(i) = std::numeric_limits<double>::quiet_NaN();
  }
  return doubt;
}

/// Takes the kernels' centres off the keys, and keeps their products with the unrounded queries.
/// Any centres give the same logits, so following the kernels here hides no fault. Returns the
/// errors of those products.
inline Numbers take_centres_off(NaiveHead& h) {
  using Group = Eigen::Array<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  Numbers centres(h.k.rows(), h.k.cols());
  for (Index first = 0; first < h.k.rows(); first += centred_group_keys) {
    const Index count = std::min(centred_group_keys, h.k.rows() - first);
    Group group = h.k.middleRows(first, count).cast<float>();
    int8_centres({group.data(), group.size()}, group.cols());
    centres.middleRows(first, count) = group.cast<double>();
  }
  h.k = (h.k - centres).cast<float>().cast<double>();
  h.products_with_centres = product(finite_part(h.q), centres.transpose());
  return dot_error(h.q, centres, {});
}

/// How far the kernels' quantised operands may lie from those in a NaiveHead.
struct QuantisedDoubts {
  Numbers by_centres, q, k, v;

  explicit QuantisedDoubts(NaiveHead& h)
      : by_centres(take_centres_off(h)),
        q(quantise_transformed(h.q)),
        k(quantise_transformed(h.k)),
        v(quantise(h.v, Numbers::Zero(h.v.rows(), 1))) {}

  Numbers of_products(const NaiveHead& h) const {
    return by_centres + product(q, (finite_part(h.k).abs() + k).transpose()) +
           product(finite_part(h.q).abs(), k.transpose());
  }

  /// The output's errors from the values' doubts, and from quantising the weights `p`.
  ///
  /// The kernels multiply each weight by its value's largest number, and round that up or down to
  /// 255 steps of the largest in its tile, so that the errors of a tile cancel.
  Errors of_output(const NaiveHead& h, const Numbers& p) const {
    constexpr Index piece = 16;
    const Numbers values = finite_part(h.v);
    const Numbers zeros = Numbers::Zero(p.rows(), values.cols());
    if (p.size() == 0) return {zeros, zeros};
    const Numbers sizes = values.abs().rowwise().maxCoeff().transpose().replicate(p.rows(), 1);
    const Numbers folded = p * sizes;

    // The tiles are unknown here, so a weight gets the step of all that could share one with it.
    Numbers steps(p.rows(), p.cols());
    for (Index first = 0; first < p.cols(); first += piece) {
      const Index begin = std::max<Index>(0, first - int8_longest_sum);
      const Index end = std::min(p.cols(), first + piece + int8_longest_sum);
      steps.middleCols(first, std::min(piece, p.cols() - first)).colwise() =
          (folded.middleCols(begin, end - begin).rowwise().maxCoeff() / 255)
              .max(double{int8_least_weight_step});
    }
    // A product that clearly leads its row is exactly 255 steps.
    const Numbers leads =
        (folded > 0.95 * folded.rowwise().maxCoeff().replicate(1, p.cols())).cast<double>();
    const Numbers leaders = leads.rowwise().sum().replicate(1, p.cols());
    steps = (p > 0 && (leads == 0 || leaders > 1)).select(steps, 0);
    const Numbers squares = finite_part(steps * (steps * 2 / 3).min(4 * folded) / sizes.square());
    // Among very faint weights a whole step is rare, and so lies beyond their deviation.
    const Numbers likely =
        product(squares, values.square())
            .max((2 * steps.rowwise().maxCoeff().square()).replicate(1, values.cols()));
    const Numbers possible = product(finite_part(steps / sizes), values.abs());
    return {likely.min((possible / deviations).square()), product(p, v)};
  }
};

}  // namespace flashway::detail
