// The errors of one head's logits, weights, output and lse. docs/error-model.md derives each line.
#pragma once

#include <algorithm>
#include <cmath>

#include "flashway/reference/errors/int16.h"
#include "flashway/reference/errors/quantised.h"

namespace flashway::detail {

class ForwardErrors {
 public:
  Numbers scaled_product;    ///< A bound for each scale · q · k.
  Numbers score_derivative;  ///< A bound for the score function's derivative at each pair.
  Numbers stored_lse;        ///< What rounding lse to float does to a row's recomputed weights.
  Numbers weights;           ///< The independent errors of P, squared, from those of the logits.
  Errors kept_weights;       ///< Of P after dropout, as the terms of a product.
  Errors lse, out, recomputed_weights;

  /// `doubts` is null unless the head's operands were quantised.
  ForwardErrors(const Call& call, const NaiveHead& h, const Arithmetic& arithmetic,
                const QuantisedDoubts* doubts)
      : call_(call) {
    const Numbers p = finite_part(h.weights);
    stored_lse = float_roundoff * finite_part(h.lse).abs().min(largest_fine_lse);
    scaled_product = std::abs(h.scale) * dot_error(h.q, h.k, arithmetic);
    if (doubts != nullptr) scaled_product += std::abs(h.scale) * doubts->of_products(h);

    // An error in a logit is a relative error of its own weight, and through the denominator it
    // moves all the others.
    const Numbers logits = logit_errors(h);
    const Numbers relative = logits.min(50).expm1();
    const Numbers by_logit = (p * relative).square();
    const Numbers by_row = by_logit.rowwise().sum();
    const Numbers by_others = ((-by_logit).colwise() + by_row.col(0)).max(0);
    weights = p.square() * (((1 - p) * relative).square() + by_others);
    lse = {(p * logits).square().rowwise().sum(), 0 * by_row};

    const double term = term_error(arithmetic);
    const Numbers drift = float_term_drift * p + flushed_weight;
    kept_weights = Errors{weights + (term * p).square(), drift}.scaled(h.dropout);
    out = kept_weights.times(h.v);
    out.aligned += 2 * term * finite_part(h.out).abs();  // Equal weights all round the same way.
    recomputed_weights = {
        weights + (p.colwise() * stored_lse.col(0)).square() + (float_term_error * p).square(),
        drift};
    if (arithmetic.weights == Rounding::int16) {
      out = out + int16_factor_errors(p * h.dropout, h.v, int16_longest_sum);
    }
    if (doubts == nullptr) return;

    // A doubt in a query moves all its logits together, so those errors are not independent.
    const Numbers of_row = (p * logits).rowwise().sum();
    const Numbers by_queries = p * (relative.colwise() + of_row.min(50).expm1().col(0));
    lse.aligned = of_row;
    recomputed_weights.aligned += by_queries;
    out = out + doubts->of_output(h, p * h.dropout);
    out.aligned += product(by_queries * h.dropout, finite_part(h.v).abs());
  }

 private:
  /// A bound for each logit, less its row's lse. It also sets `score_derivative`.
  Numbers logit_errors(const NaiveHead& h) {
    const Numbers before_score =
        finite_part(scaled_product * steepest_cap(h) +
                    2 * float_roundoff * (h.before_score.abs() + h.added_terms));
    Numbers errors = before_score;
    score_derivative = 0 * before_score;
    // The score function and its derivative are tried at both ends of their argument's error, and
    // may round a few times themselves.
    for (Index at = 0; call_.options.score != nullptr && at < errors.size(); ++at) {
      if (!h.visible(at)) continue;
      const auto scored = [&](double sign) {
        return score_of(call_, h, at % errors.rows(), at / errors.rows(),
                        h.before_score(at) + sign * before_score(at));
      };
      const Scored low = scored(-1);
      const Scored high = scored(1);
      errors(at) =
          before_score(at) * std::max(std::abs(low.derivative), std::abs(high.derivative)) +
          std::abs(high.value - low.value) / 2 + 4 * float_roundoff * std::abs(h.logits(at));
      score_derivative(at) = std::abs(high.derivative - low.derivative) +
                             4 * float_roundoff * std::abs(h.score_derivative(at));
    }
    score_derivative = finite_part(score_derivative);
    return finite_part(finite_part(errors) +
                       float_roundoff * (h.logits.colwise() - h.lse.col(0)).abs());
  }

  /// The soft cap's largest derivative within the error of each scaled product.
  Numbers steepest_cap(const NaiveHead& h) const {
    const double cap = call_.options.soft_cap;
    if (cap == 0) return h.cap_derivative;
    return (h.cap_derivative.max(0x1p-52) * (2 / cap * scaled_product).min(50).exp()).min(1);
  }

  const Call& call_;
};

}  // namespace flashway::detail
