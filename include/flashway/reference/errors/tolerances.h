// How far rounding may take each element of a call's results from its exact value.
//
// No bound here is an absolute size, apart from underflow, so scaling V or dO scales the
// tolerances.
#pragma once

#include <algorithm>
#include <cmath>

#include "flashway/reference/errors/backward.h"

namespace flashway::detail {

/// Adds up the errors of the heads, as NaiveResults adds up their results.
class Tolerances {
 public:
  using Result = Doubles NaiveResults::*;

  Tolerances(const Call& call, const Extras& extras)
      : call_(call),
        is_backward_(extras.d != nullptr),
        independent_(call, extras),
        aligned_(call, extras),
        from_given_out_(call, extras) {}

  void add(const NaiveHead& h, const Arithmetic& arithmetic, const QuantisedDoubts* doubts) {
    const ForwardErrors forward(call_, h, arithmetic, doubts);
    largest_lse_error_ = std::max(largest_lse_error_, forward.stored_lse.maxCoeff());
    add(&NaiveResults::lse, h, forward.lse);
    add(&NaiveResults::out, h, forward.out);
    add(&NaiveResults::weights, h, forward.recomputed_weights);
    if (!is_backward_) return;

    backward_term_error_ = term_error(arithmetic);
    const BackwardErrors backward(call_, h, arithmetic, forward);
    for (const auto& [result, gradient] : {std::pair{&NaiveResults::d_q, &backward.d_q},
                                           {&NaiveResults::d_k, &backward.d_k},
                                           {&NaiveResults::d_v, &backward.d_v},
                                           {&NaiveResults::d_bias, &backward.d_bias},
                                           {&NaiveResults::d_sinks, &backward.d_sinks}}) {
      add(result, h, gradient->errors);
      // Backward takes Δ anew for these rows, so their errors cannot cancel those of the others.
      if (call_.group() * h.q.rows() <= most_decode_rows ||
          (finite_part(h.lse).abs() > largest_fine_lse).any()) {
        aligned_.add(result, h, 2 * gradient->from_given_out.abs());
      } else {
        from_given_out_.add(result, h, gradient->from_given_out);
      }
    }
  }

  /// For element `flat` of a result of `type`, whose exact value is `want`.
  double of(Result result, std::size_t flat, double want, ElementType type) const {
    const double size = hwy::ScalarIsFinite(want) ? std::abs(want) : 0;
    const double bound = deviations * std::sqrt((independent_.*result).values[flat]) +
                         (aligned_.*result).values[flat];
    if (result == &NaiveResults::lse)
      return bound + 4 * float_roundoff * size + 4 * float_term_error;
    if (result == &NaiveResults::weights) {
      return bound + size * (4 * float_term_error + largest_lse_error_);
    }
    const double relative =
        roundoff(type) + (is_backward_ ? 2 * backward_term_error_ + largest_lse_error_ : 0);
    const double underflow = type == ElementType::f16 ? 0x1p-24 : 0x1p-120;
    return bound + 2 * std::abs((from_given_out_.*result).values[flat]) + size * relative +
           underflow;
  }

 private:
  void add(Result result, const NaiveHead& h, const Errors& errors) {
    independent_.add(result, h, errors.independent);
    aligned_.add(result, h, errors.aligned);
  }

  const Call& call_;
  bool is_backward_;
  double backward_term_error_ = 0;
  double largest_lse_error_ = 0;
  NaiveResults independent_, aligned_, from_given_out_;
};

}  // namespace flashway::detail
