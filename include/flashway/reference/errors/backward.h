// The errors of one head's gradients. docs/error-model.md derives each line.
#pragma once

#include <cmath>

#include "flashway/reference/errors/forward.h"

namespace flashway::detail {

/// A gradient's errors, and the signed change that the known error of the given O makes in it.
struct GradientErrors {
  Errors errors{};
  Numbers from_given_out{};
};

class BackwardErrors {
 public:
  GradientErrors d_q, d_k, d_v, d_bias, d_sinks;

  BackwardErrors(const Call& call, const NaiveHead& h, const Arithmetic& arithmetic,
                 const ForwardErrors& forward)
      : call_(call),
        h_(h),
        is_int16_(arithmetic.weights == Rounding::int16),
        p_(finite_part(h.weights)) {
    const double term = term_error(arithmetic);
    const Numbers by_lse = (p_.colwise() * forward.stored_lse.col(0)).square();
    const Errors kept{forward.kept_weights.independent + by_lse * h.dropout.square(),
                      forward.kept_weights.aligned};
    d_v.errors = kept.transposed().times(h.d_out);

    // dS = P ∘ (dP - Δ), first with an exact Δ.
    const Numbers p_variance = forward.weights + by_lse;
    const Numbers d_p = finite_part(h.d_weights);
    const Numbers delta = finite_part(h.delta);
    centred_d_p_ = h.visible.select((d_p.colwise() - delta.col(0)).abs(), 0);
    const Errors d_logits{(p_variance + (term * p_).square()) * centred_d_p_.square() +
                              (p_ * h.dropout * dot_error(h.d_out, h.v, arithmetic)).square(),
                          (float_term_drift * p_ + flushed_weight) * centred_d_p_};

    // Δ = dO · O has the known error of the given O, and float's own.
    const Numbers known = known_delta_error(forward.out);
    const Numbers terms = finite_part(h.d_out * h.out).abs();
    const Numbers float_variance =
        (p_variance * d_p.square() + d_logits.independent).rowwise().sum() +
        (float_term_error * terms).square().rowwise().sum() +
        (float_term_drift * (terms.rowwise().sum() + delta.abs())).square();
    const Numbers delta_variance = float_variance + known.square();

    // A sink is a key whose dP is 0.
    const Numbers sinks = finite_part(h.sink_weights);
    const Numbers sink_error = term + forward.lse.independent.sqrt() + 128 * float_roundoff;
    d_sinks = {{sinks.square().colwise() * (delta_variance + (delta * sink_error).square()).col(0),
                (float_term_drift * sinks + flushed_weight).colwise() * delta.abs().col(0) +
                    sinks.colwise() * (flushed_weight * d_p.abs().rowwise().sum())},
               sinks.colwise() * known.col(0)};
    if (p_.size() == 0) return;

    find_derivative_errors(forward);
    const Errors with_delta{d_logits.independent + p_.square().colwise() * delta_variance.col(0),
                            d_logits.aligned};
    const Numbers from_given_out = p_.colwise() * known.col(0);
    if (call.bias.given()) {
      d_bias = {bias_errors(with_delta, forward),
                from_given_out * finite_part(h.derivative_by_bias(call.options.bias_order))};
    }
    d_k = {by_scaled_product(with_delta, h.scale).transposed().times(h.q),
           product((from_given_out * derivative_ * h.scale).transpose(), finite_part(h.q))};
    // The known error of Δ is rounded twice before it cancels: in dS, and in the mean of the keys.
    const Errors corrected{d_logits.independent + 2 * (term * from_given_out).square(),
                           d_logits.aligned};
    d_q.errors = query_errors(by_scaled_product(corrected, h.scale), float_variance, known);
    if (is_int16_) add_int16_factor_errors(with_delta);
  }

 private:
  /// The dS that is rounded has the errors of the earlier steps, which matter where it cancels.
  void add_int16_factor_errors(const Errors& of_d_logits) {
    const Numbers d_logits = finite_part(h_.d_logits);
    const Numbers sizes = d_logits.abs() + of_d_logits.bound();
    const Numbers d_products = (d_logits < 0).select(-sizes, sizes) * derivative_ * h_.scale;
    const auto over_queries = [&](const Numbers& factors, const Numbers& terms) {
      return int16_factor_errors(factors.transpose(), terms, word_bits, call_.group() > 1);
    };
    d_v.errors = d_v.errors + over_queries(p_ * h_.dropout, h_.d_out);
    d_k.errors = d_k.errors + over_queries(d_products, h_.q);
    d_q.errors = d_q.errors + int16_factor_errors(d_products, h_.k, int16_longest_sum);
  }

  /// What Δ takes from the error in the O that backward is given, as far as that error is allowed.
  Numbers known_delta_error(const Errors& of_out) const {
    const Tensor& given = call_.out;
    Numbers error(h_.out.rows(), h_.out.cols());
    for (Index i = 0; i < error.rows(); ++i) {
      for (Index c = 0; c < error.cols(); ++c) {
        const Index token = h_.sequence.queries.index + i;
        error(i, c) = load_float(given.address(h_.sequence.batch, token, h_.head, c), given.type) -
                      h_.out(i, c);
      }
    }
    const Numbers most =
        of_out.bound() +
        finite_part(h_.out).abs() * (roundoff(given.type) + largest_fine_lse * float_roundoff) +
        (given.type == ElementType::f16 ? 0x1p-24 : 0);
    return (finite_part(error).min(most).max(-most) * finite_part(h_.d_out)).rowwise().sum();
  }

  /// The errors in dS · derivative that come from the derivative of the cap and the score function.
  void find_derivative_errors(const ForwardErrors& forward) {
    const double cap = call_.options.soft_cap;
    const Numbers d_logits = p_ * centred_d_p_;
    derivative_ = finite_part(h_.derivative());
    by_derivative_ = {
        (d_logits * derivative_ * forward.scaled_product * (cap > 0 ? 2 / cap : 0)).square() +
            (d_logits * forward.score_derivative * finite_part(h_.cap_derivative)).square(),
        d_logits * finite_part(h_.score_derivative).abs() * (cap > 0 ? flushed_cap_derivative : 0)};
  }

  /// From the errors of dS to those of the gradient by the scaled product, times `factor`.
  Errors by_scaled_product(const Errors& d_logits, double factor) const {
    const Errors sum = d_logits.scaled(derivative_) + by_derivative_;
    return {sum.independent * factor * factor, sum.aligned * std::abs(factor)};
  }

  Errors bias_errors(const Errors& d_logits, const ForwardErrors& forward) const {
    const BiasOrder order = call_.options.bias_order;
    if (order != BiasOrder::after_cap) {
      return by_scaled_product(d_logits, order == BiasOrder::before_scale ? h_.scale : 1);
    }
    Errors errors = d_logits.scaled(finite_part(h_.score_derivative));
    errors.independent += (p_ * centred_d_p_ * forward.score_derivative).square();
    return errors;
  }

  /// An error in Δ moves dQ along the weighted mean of the row's keys. With a 16-bit O, the kernels
  /// take a mean of the visible keys off that, and only the distance between the two means remains.
  Errors query_errors(const Errors& d_products, const Numbers& float_variance,
                      const Numbers& known_delta_error) const {
    const Numbers total_weight = (p_ * derivative_.abs()).rowwise().sum();
    const Numbers shares = finite_part((p_ * derivative_).colwise() / total_weight.col(0));
    const Numbers mean_key = product(shares, finite_part(h_.k));
    const Numbers distance = distance_to_a_mean(shares, mean_key);
    const Numbers any_mean = mean_key.abs() + distance;
    const Numbers row_variance = float_variance * (total_weight * h_.scale).square() +
                                 d_products.independent.rowwise().sum();
    const Numbers& uncorrected = call_.out.type == ElementType::f32 ? any_mean : distance;
    return d_products.times(h_.k) +
           Errors{any_mean.square().colwise() * row_variance.col(0),
                  uncorrected.colwise() *
                      (2 * known_delta_error * total_weight * h_.scale).abs().col(0)};
  }

  /// For each query and channel, how far a mean of its visible keys may lie from `mean_key`.
  Numbers distance_to_a_mean(const Numbers& shares, const Numbers& mean_key) const {
    const Numbers k = finite_part(h_.k);
    const Numbers seen = h_.visible.cast<double>();
    const Numbers plain = product(seen, k).colwise() / seen.rowwise().sum().max(1);
    const Numbers in_use = seen.colwise().maxCoeff().transpose().replicate(1, k.cols());
    const Numbers centre = (k * in_use).colwise().sum() / in_use.colwise().sum().max(1);
    const Numbers reach = ((k.rowwise() - centre.row(0)) * in_use).abs().colwise().maxCoeff();
    // In int16, the plain mean is of the keys before they were rounded.
    const double half_step = is_int16_ ? (int16_steps(k) * in_use.col(0)).maxCoeff() / 2 : 0;
    return (mean_key - plain).abs() + half_step +
           2 * product(shares.square().rowwise().sum().sqrt(), reach);
  }

  const Call& call_;
  const NaiveHead& h_;
  bool is_int16_;
  Numbers p_;
  Numbers centred_d_p_;  ///< |dP - Δ|
  Numbers derivative_;   ///< Of each logit by its scaled product.
  Errors by_derivative_;
};

}  // namespace flashway::detail
