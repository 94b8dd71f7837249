// The softmax's denominator of one row, in a form that cannot overflow.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "flashway/cpu/simd/kernels.h"
#include "flashway/detail/arithmetic.h"
#include "flashway/span.h"

namespace flashway::detail {

/// What to subtract from a row's logits to get its weights. Any finite number serves a row whose
/// logits are all -inf, as its weights are then 0.
inline float shift_for(float lse) {
  return lse == -std::numeric_limits<float>::infinity() ? 0 : lse;
}

/// Stands for sum · exp(max). Starts as that of no logit at all.
struct Denominator {
  float max = std::numeric_limits<float>::lowest();
  float sum = 0.0f;
  float rounding = 0.0f;  ///< What the sum gains from the weights as the matmul rounded them.
  /// A word, since g++ copies a struct with padding in overlapping pieces, which stalls.
  std::uint32_t saw_a_key = 0;

  static Denominator of(Span<const float> logits) {
    Denominator total;
    for (const float logit : logits) total.merge({logit, 1.0f});
    return total;
  }

  void merge(const Denominator& other) {
    const float raised = std::max(max, other.max);
    const float own_factor = std::exp(max - raised);
    const float other_factor = std::exp(other.max - raised);
    sum = sum * own_factor + other.sum * other_factor;
    rounding = rounding * own_factor + other.rounding * other_factor;
    max = raised;
    saw_a_key |= other.saw_a_key;
  }

  /// For the denominator of all of a row's keys: NaN if all its visible logits are -inf. Without a
  /// score function, those come from an infinite input, which must not pass for 0.
  Denominator or_nan() const {
    return {max, saw_a_key != 0 && sum == 0.0f ? std::numeric_limits<float>::quiet_NaN() : sum,
            rounding};
  }

  /// What normalises terms that were weighted by exp(logit - part_max). 0 for an empty row.
  float share(float part_max) const {
    if (sum == 0.0f) return 0.0f;
    return (part_max == max ? 1.0f : std::exp(part_max - max)) / (sum + rounding);
  }

  float log() const { return max + std::log(sum); }

  /// What `rounded_log` lacks of the exact logarithm.
  float log_remainder(float rounded_log) const {
    return std::isfinite(rounded_log) ? (max - rounded_log) + std::log(sum) : 0;
  }
};

/// The denominators of a panel's rows, laid out for vectors.
struct PanelDenominators {
  SoftmaxState rows;
  std::uint64_t saw_a_key;

  Denominator operator[](Index lane) const {
    const std::size_t at = to_size(lane);
    return {rows.max[at], rows.sum[at], rows.rounding[at],
            static_cast<std::uint32_t>(saw_a_key >> lane & 1)};
  }

  void set(Index lane, const Denominator& to) {
    const std::size_t at = to_size(lane);
    rows.max[at] = to.max;
    rows.sum[at] = to.sum;
    rows.rounding[at] = to.rounding;
    saw_a_key = (saw_a_key & ~(std::uint64_t{1} << lane)) | std::uint64_t{to.saw_a_key} << lane;
  }
};

}  // namespace flashway::detail
