// How far rounding may take each element of a result from its exact value.
//
// Every rounding that the promises allow is followed to the results, to first order. Independent
// errors add as squares, and those that may all point one way add as they are. Nothing here is an
// absolute size, apart from underflow, so scaling V or dO scales the tolerances with it.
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

class Tolerances {
 public:
  /// `rounded` says that the heads' operands are rounded copies of the call's.
  Tolerances(const Call& call, const Extras& extras, bool rounded)
      : call_(call),
        backward_(extras.d != nullptr),
        rounded_(rounded),
        in_bytes_(call.options.precision == Precision::int8),
        narrow_(call.options.precision != Precision::tensor ? ElementType::bf16 : call.q.type),
        term_(std::max(float_sum, roundoff(narrow_))),
        squares_(call, extras),
        sums_(call, extras),
        shifts_(call, extras) {}

  void add(const NaiveHead& h) {
    const Numbers p = finite_part(h.weights);
    const Numbers lse = finite_part(h.lse).abs();
    // Backward takes an lse up to this size as given, with its rounding.
    const Numbers lse_error = unit * lse.min(256);
    largest_lse_error_ = std::max(largest_lse_error_, lse_error.maxCoeff());

    // A logit's error moves its own weight, and through the denominator all others.
    const Numbers x_error = std::abs(h.scale) * (dot_error(h.q, h.k) + byte_dot_error(h));
    const Numbers unscored_error = finite_part(x_error * steepest_cap(h, x_error) +
                                               unit * (2 * h.unscored.abs() + 2 * h.addends));
    const ScoreErrors scored = through_score_function(h, unscored_error);
    Numbers logit_error =
        finite_part(scored.value + unit * (h.logits.colwise() - h.lse.col(0)).abs());
    if (in_bytes_) {
      // A query's own error moves all its logits together, and these are too large to be linear.
      sums_.add(&NaiveResults::lse, h, (p * logit_error).rowwise().sum());
      logit_error = logit_error.min(50).expm1();
      sums_.add(&NaiveResults::weights, h, p * (1 - p) * logit_error);
      // Against the sinks, a move of all logits does not cancel.
      const Numbers by_sinks = finite_part(h.sink_weights.rowwise().sum() *
                                           (p * logit_error).rowwise().sum() / p.rowwise().sum());
      sums_.add(&NaiveResults::out, h, finite_part(h.out).abs().colwise() * by_sinks.col(0));
      add(&NaiveResults::out, h, byte_sum_errors(h, p * h.dropout));
    }
    const Numbers moved = (p * logit_error).square();
    const Numbers lse_variance = moved.rowwise().sum();
    const Numbers by_others = ((-moved).colwise() + lse_variance.col(0)).max(0);
    const Numbers p_variance = p.square() * (((1 - p) * logit_error).square() + by_others);
    squares_.add(&NaiveResults::lse, h, lse_variance);

    const Errors kept{(p_variance + (term_ * p).square()) * h.dropout.square(),
                      (float_drift * p + flushed_weight) * h.dropout};
    const Errors out = kept.times(h.v);
    add(&NaiveResults::out, h, out);
    const Numbers p_error = p * lse_error.replicate(1, p.cols());
    // The weights are never rounded to 16 bits.
    add(&NaiveResults::weights, h,
        {p_variance + p_error.square() + (float_sum * p).square(),
         float_drift * p + flushed_weight});
    if (!backward_) return;

    const Errors kept_again{kept.squares + (p_error * h.dropout).square(), kept.sums};
    add(&NaiveResults::d_v, h, kept_again.transposed().times(h.d_out));
    add_score_gradients(h, p_variance + p_error.square(), x_error, scored.slope,
                        delta_shift(h, out));
    const Numbers sink_error = term_ + lse_variance.sqrt() + 128 * unit;
    squares_.add(&NaiveResults::d_sinks, h,
                 finite_part(h.sink_weights.colwise() * (h.delta * sink_error).col(0)).square());
  }

  /// For element `flat` of a result of `type`, whose exact value is `want`.
  double of(Doubles NaiveResults::* result, std::size_t flat, double want, ElementType type) const {
    const double size = hwy::ScalarIsFinite(want) ? std::abs(want) : 0;
    const double spread = deviations * std::sqrt((squares_.*result).values[flat]);
    if (result == &NaiveResults::lse)
      return spread + sums_.lse.values[flat] + 4 * unit * size + 4 * float_sum;
    if (result == &NaiveResults::weights) {
      return spread + sums_.weights.values[flat] + size * (4 * float_sum + largest_lse_error_);
    }
    return spread + (sums_.*result).values[flat] + 2 * std::abs((shifts_.*result).values[flat]) +
           size * relative(type) + (type == ElementType::f16 ? 0x1p-24 : 0x1p-120);
  }

 private:
  static constexpr double unit = roundoff(ElementType::f32);
  static constexpr double float_sum = 16 * unit;   ///< Of each term of a long sum in float.
  static constexpr double float_drift = 8 * unit;  ///< The same, where terms share a sign.
  static constexpr double flushed_weight = 0x1p-99;
  static constexpr double flushed_cap_slope = 2e-10;
  /// Squares are of largest errors, which makes this five to ten standard deviations.
  static constexpr double deviations = 3;

  struct Errors {
    Numbers squares;
    Numbers sums;

    Errors transposed() const { return {squares.transpose(), sums.transpose()}; }
    Errors scaled(const Numbers& factors) const {
      return {squares * factors.square(), sums * factors.abs()};
    }
    /// Those of a matrix product with exact terms.
    Errors times(const Numbers& terms) const {
      const Numbers sizes = finite_part(terms).abs();
      return {product(squares, sizes.square()), product(sums, sizes)};
    }
  };

  void add(Doubles NaiveResults::* result, const NaiveHead& h, const Errors& errors) {
    squares_.add(result, h, errors.squares);
    sums_.add(result, h, errors.sums);
  }

  /// The cap's largest slope within `error` of each product, where bytes may leave its flat part.
  Numbers steepest_cap(const NaiveHead& h, const Numbers& error) const {
    const double cap = call_.options.soft_cap;
    if (cap == 0 || !in_bytes_) return h.cap_slope;
    return (h.cap_slope.max(0x1p-52) * (2 / cap * error).min(50).exp()).min(1);
  }

  struct ScoreErrors {
    Numbers value;
    Numbers slope;
  };

  /// The function and its derivative are tried at both ends of their argument's error, and may
  /// round a few times themselves.
  ScoreErrors through_score_function(const NaiveHead& h, const Numbers& error) const {
    ScoreErrors found{error, 0 * error};
    for (Index at = 0; call_.options.score != nullptr && at < error.size(); ++at) {
      if (!h.visible(at)) continue;
      const auto scored = [&](double sign) {
        return score_of(call_, h, at % error.rows(), at / error.rows(),
                        h.unscored(at) + sign * error(at));
      };
      const Scored low = scored(-1);
      const Scored high = scored(1);
      found.value(at) = error(at) * std::max(std::abs(low.slope), std::abs(high.slope)) +
                        std::abs(high.value - low.value) / 2 + 4 * unit * std::abs(h.logits(at));
      found.slope(at) = std::abs(high.slope - low.slope) + 4 * unit * std::abs(h.score_slope(at));
    }
    return {finite_part(found.value), finite_part(found.slope)};
  }

  /// Equal weights all round the same way, and then the result is rounded.
  double relative(ElementType type) const {
    return 2 * term_ + roundoff(type) + largest_lse_error_;
  }

  /// Of each row of `a` times each row of `b`, summed in float.
  static Numbers dot_error(const Numbers& a, const Numbers& b) {
    return unit * (1 + std::sqrt(static_cast<double>(a.cols())) / 2) *
           product(finite_part(a).abs(), finite_part(b).abs().transpose());
  }

  /// After the rotation, a byte is off by at most 1/254 of its row's largest number, and so of its
  /// norm.
  Numbers byte_dot_error(const NaiveHead& h) const {
    const auto norms = [](const Numbers& rows) -> Numbers {
      return finite_part(rows).square().rowwise().sum().sqrt();
    };
    return product(norms(h.q), norms(h.k).transpose()) * (in_bytes_ ? std::sqrt(2.0) / 254 : 0);
  }

  /// Of the output, from rounding the values and the weights `p` to bytes.
  static Errors byte_sum_errors(const NaiveHead& h, const Numbers& p) {
    const Numbers largest = finite_part(h.v).abs().rowwise().maxCoeff();
    const Numbers out = finite_part(h.out).abs();
    if (p.size() == 0) return {0 * out, 0 * out};
    const Numbers sizes = largest.transpose().replicate(p.rows(), 1);
    // A weight times its value's size is rounded in steps of 1/255 of the largest such product.
    const Numbers half_step =
        finite_part((p * sizes).rowwise().maxCoeff().replicate(1, p.cols()) / sizes / 510);
    Errors errors = Errors{p.min(half_step).square(), (p < half_step).select(p, 0)}.times(h.v);
    // Where values are alike, so are their errors.
    const Numbers by_values =
        product(p.square(), largest.square()) + out.rowwise().maxCoeff().square();
    errors.squares.colwise() += by_values.col(0) / (254 * 254);
    return errors;
  }

  /// What Δ = dO · O takes over from the error in the O that backward is given, as far as that
  /// error is itself allowed.
  Numbers delta_shift(const NaiveHead& h, const Errors& out) const {
    Numbers error(h.out.rows(), h.out.cols());
    for (Index i = 0; i < error.rows(); ++i) {
      for (Index c = 0; c < error.cols(); ++c) {
        const Index token = h.sequence.queries.index + i;
        error(i, c) =
            load_float(call_.out.address(h.sequence.batch, token, h.head, c), call_.out.type) -
            h.out(i, c);
      }
    }
    const Numbers most = deviations * out.squares.sqrt() + out.sums +
                         finite_part(h.out).abs() * relative(call_.out.type) +
                         (call_.out.type == ElementType::f16 ? 0x1p-24 : 0);
    return (finite_part(error).min(most).max(-most) * finite_part(h.d_out)).rowwise().sum();
  }

  /// For each query and channel, how far a mean of its visible keys may lie from `weighted`.
  static Numbers distance_to_a_mean(const NaiveHead& h, const Numbers& shares,
                                    const Numbers& weighted) {
    const Numbers k = finite_part(h.k);
    const Numbers seen = h.visible.cast<double>();
    const Numbers plain = product(seen, k).colwise() / seen.rowwise().sum().max(1);
    const Numbers in_use = seen.colwise().maxCoeff().transpose().replicate(1, k.cols());
    const Numbers centre = (k * in_use).colwise().sum() / in_use.colwise().sum().max(1);
    const Numbers reach = ((k.rowwise() - centre.row(0)) * in_use).abs().colwise().maxCoeff();
    return (weighted - plain).abs() + 2 * product(shares.square().rowwise().sum().sqrt(), reach);
  }

  /// All that follows from dS = P ∘ (dP - Δ).
  void add_score_gradients(const NaiveHead& h, const Numbers& p_variance, const Numbers& x_error,
                           const Numbers& score_slope_error, const Numbers& shift) {
    const Numbers p = finite_part(h.weights);
    const Numbers d_p = finite_part(h.d_weights);
    const Numbers delta = finite_part(h.delta);
    const Numbers gap = h.visible.select((d_p.colwise() - delta.col(0)).abs(), 0);
    const Numbers by_d_p = (p * h.dropout * dot_error(h.d_out, h.v)).square();
    const Errors d_logits{(p_variance + (term_ * p).square()) * gap.square() + by_d_p,
                          (float_drift * p + flushed_weight) * gap};

    // Δ's error is the shift, which is known, and float's own.
    const Numbers out_terms = finite_part(h.d_out * h.out).abs();
    const Numbers float_variance =
        (p_variance * d_p.square() + d_logits.squares).rowwise().sum() +
        ((rounded_ ? term_ : float_sum) * out_terms).square().rowwise().sum() +
        (float_drift * (out_terms.rowwise().sum() + delta.abs())).square();
    const Numbers delta_variance = float_variance + shift.square();
    const Errors with_delta{d_logits.squares + p.square().colwise() * delta_variance.col(0),
                            d_logits.sums};
    const Numbers shifted = p.colwise() * shift.col(0);

    const Numbers sinks = finite_part(h.sink_weights);
    add(&NaiveResults::d_sinks, h,
        {sinks.square().colwise() * delta_variance.col(0),
         (float_drift * sinks + flushed_weight).colwise() * delta.abs().col(0) +
             sinks.colwise() * (flushed_weight * d_p.abs().rowwise().sum())});
    shifts_.add(&NaiveResults::d_sinks, h, sinks.colwise() * shift.col(0));
    if (p.size() == 0) return;

    const Numbers slope = finite_part(h.slope());
    const Numbers score_slope = finite_part(h.score_slope).abs();
    const double cap = call_.options.soft_cap;
    const Errors by_slope{(p * gap * (slope * x_error * (cap > 0 ? 2 / cap : 0))).square() +
                              (p * gap * score_slope_error * finite_part(h.cap_slope)).square(),
                          p * gap * score_slope * (cap > 0 ? flushed_cap_slope : 0)};
    const auto through_cap = [&](const Errors& errors, double factor) {
      const Errors part = errors.scaled(slope);
      return Errors{(part.squares + by_slope.squares) * factor * factor,
                    (part.sums + by_slope.sums) * std::abs(factor)};
    };
    Errors after_cap = with_delta.scaled(score_slope);
    after_cap.squares += (p * gap * score_slope_error).square();
    const BiasOrder order = call_.options.bias_order;
    if (call_.bias.given()) {
      add(&NaiveResults::d_bias, h,
          order == BiasOrder::after_cap
              ? after_cap
              : through_cap(with_delta, order == BiasOrder::before_scale ? h.scale : 1));
      shifts_.add(&NaiveResults::d_bias, h, shifted * finite_part(h.bias_slope(order)));
    }
    add(&NaiveResults::d_k, h, through_cap(with_delta, h.scale).transposed().times(h.q));
    shifts_.add(&NaiveResults::d_k, h,
                product((shifted * slope * h.scale).transpose(), finite_part(h.q)));

    // An error in Δ moves dQ along the weighted mean of the keys. With 16-bit operands, a mean of
    // the visible keys has to be taken off that, or a direction that all keys share would swamp dQ.
    const Errors d_products = through_cap(d_logits, h.scale);
    const Numbers mass = (p * slope.abs()).rowwise().sum();
    const Numbers shares = finite_part((p * slope).colwise() / mass.col(0));
    const Numbers weighted = product(shares, finite_part(h.k));
    const Numbers distance = distance_to_a_mean(h, shares, weighted);
    const Numbers whole = weighted.abs() + distance;
    const Numbers row_variance =
        float_variance * (mass * h.scale).square() + d_products.squares.rowwise().sum();
    const Numbers& exposed = call_.out.type == ElementType::f32 ? whole : distance;
    add(&NaiveResults::d_q, h, d_products.times(h.k));
    add(&NaiveResults::d_q, h,
        {whole.square().colwise() * row_variance.col(0),
         exposed.colwise() * (2 * shift * mass * h.scale).abs().col(0)});
  }

  const Call& call_;
  bool backward_;
  bool rounded_;
  bool in_bytes_;
  ElementType narrow_;  ///< What weights and their gradients may be rounded to.
  double term_;         ///< The relative error of each term of a product.
  double largest_lse_error_ = 0;
  NaiveResults squares_;
  NaiveResults sums_;
  NaiveResults shifts_;  ///< Signed: what the error in the given O does to the gradients.
};

}  // namespace flashway::detail
