// Finds where a tensor is furthest from what it should be.
#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <optional>

#include "flashway/reference/compare.h"
#include "flashway/reference/errors/tolerances.h"

namespace flashway::detail {

/// One element's value beside the one that it should have.
struct Comparison {
  double got = 0;
  double want = 0;
  double tolerance = 0;
  double error = std::numeric_limits<double>::infinity();

  /// `got` is of `type`, which may be too narrow for `want`. In lse, -inf matches only itself.
  Comparison(double value, double exact, double allowed, ElementType type, bool is_lse)
      : got(value), want(exact), tolerance(allowed) {
    const auto is_empty_row = [](double lse) { return hwy::ScalarIsInf(lse) && lse < 0; };
    if (hwy::ScalarIsFinite(got)) {
      if (hwy::ScalarIsFinite(want)) error = std::abs(got - want);
    } else if (!hwy::ScalarIsFinite(round_to(type, std::abs(want) + tolerance)) &&
               (!is_lse || is_empty_row(got) == is_empty_row(want))) {
      error = 0;
    }
  }

  bool is_allowed() const { return error <= tolerance; }

  friend bool operator<(const Comparison& a, const Comparison& b) {
    return std::pair(!a.is_allowed(), a.error) < std::pair(!b.is_allowed(), b.error);
  }
};

/// The worst of compare(place in contiguous order) over a tensor.
template <class Compare>
reference::Difference worst_of(const std::string& name, const std::array<Index, 4>& sizes,
                               const Compare& compare) {
  reference::Difference found{name};
  Comparison worst(0, 0, 0, ElementType::f32, false);
  for_each_index(sizes, [&](const std::array<Index, 4>& at, std::size_t flat) {
    const Comparison element = compare(flat);
    if (flat > 0 && !(worst < element)) return;
    worst = element;
    found = {name, worst.error, at, worst.got, worst.want, worst.tolerance};
  });
  return found;
}

/// As decoding rounds its queries.
inline void round_to_f16(Numbers& rows) {
  for (Index i = 0; i < rows.rows(); ++i) {
    const double factor = f16_factor(static_cast<float>(finite_part(rows.row(i)).abs().maxCoeff()));
    for (double& number : rows.row(i))
      number = round_to(ElementType::f16, number * factor) / factor;
  }
}

/// The exact results for operands that are rounded in one way, and their tolerances.
struct Expectation {
  /// Without `everywhere`, each sequence gets the arithmetic that its pass takes on this CPU.
  Expectation(const Call& call, const Extras& extras, const ErasedMask& mask,
              std::optional<Arithmetic> everywhere = {})
      : tolerances(call, extras), exact(run(call, extras, mask, everywhere)) {}

  Tolerances tolerances;
  NaiveResults exact;

 private:
  NaiveResults run(const Call& call, const Extras& extras, const ErasedMask& mask,
                   std::optional<Arithmetic> everywhere) {
    Arithmetic arithmetic;
    std::optional<QuantisedDoubts> doubts;
    const auto round_operands = [&](NaiveHead& h) {
      arithmetic =
          everywhere.value_or(extras.d != nullptr ? arithmetic_on_this_cpu(call, Stage::backward)
                                                  : forward_arithmetic(call, h.sequence));
      const auto round_if = [](Rounding rounding, Numbers& rows) {
        if (rounding == Rounding::int16) round_to_int16(rows);
        if (rounding == Rounding::f16) round_to_f16(rows);
        if (rounding != Rounding::bf16) return;
        rows = rows.unaryExpr([](double x) -> double { return round_to(ElementType::bf16, x); });
      };
      for (Numbers* rows : {&h.q, &h.d_out}) round_if(arithmetic.queries, *rows);
      for (Numbers* rows : {&h.k, &h.v}) round_if(arithmetic.keys, *rows);
      if (arithmetic.queries == Rounding::int16) spread_nan(h.q);
      if (arithmetic.keys == Rounding::int16) spread_nan(h.k);
      doubts.reset();
      if (arithmetic.keys == Rounding::int8) doubts.emplace(h);
    };
    return NaiveAttention(call, extras, mask).run(round_operands, [&](const NaiveHead& h) {
      tolerances.add(h, arithmetic, doubts ? &*doubts : nullptr);
    });
  }
};

/// Holds each element of a call's results to its own tolerance.
class Checker {
 public:
  Checker(const Call& call, const Extras& extras, const ErasedMask& mask)
      : call_(call), extras_(extras), mask_(mask), ran_(call, extras, mask) {}

  const NaiveResults& exact() const { return ran_.exact; }

  reference::Difference check(const char* name, const Doubles& got, ElementType type,
                              Doubles NaiveResults::* result) {
    return worst_of(name, got.sizes, [&](std::size_t flat) {
      const auto against = [&](const Expectation& expected) {
        const double want = (expected.exact.*result).values[flat];
        return Comparison(got.values[flat], want, expected.tolerances.of(result, flat, want, type),
                          type, result == &NaiveResults::lse);
      };
      const Comparison found = against(ran_);
      if (found.is_allowed()) return found;
      for (const Expectation& other : alternatives()) {
        if (against(other).is_allowed()) return against(other);
      }
      return found;
    });
  }

 private:
  /// Where a precision lets operands be rounded, a result from unrounded ones is right too. And
  /// gathered keys, a PagedCache and the ring round other operands than forward does.
  const std::deque<Expectation>& alternatives() {
    if (!alternatives_.empty()) return alternatives_;
    const Rounding rounding = arithmetic_on_this_cpu(call_, Stage::backward).weights;
    const Arithmetic decoding =
        extras_.d == nullptr ? arithmetic_on_this_cpu(call_, Stage::decoding) : Arithmetic{};
    if (rounding == Rounding::none && decoding == Arithmetic{} &&
        call_.options.precision != Precision::int8)
      return alternatives_;
    alternatives_.emplace_back(call_, extras_, mask_, Arithmetic{.weights = rounding});
    if (decoding != Arithmetic{}) alternatives_.emplace_back(call_, extras_, mask_, decoding);
    const bool changes_operands =
        rounding == Rounding::int16 ||
        (rounding == Rounding::bf16 &&
         (call_.q.type != ElementType::bf16 || call_.k.type != ElementType::bf16 ||
          call_.v.type != ElementType::bf16));
    if (!changes_operands || extras_.d != nullptr) return alternatives_;
    for (const Rounding keys : {Rounding::none, rounding}) {
      alternatives_.emplace_back(call_, extras_, mask_, Arithmetic{rounding, keys, rounding});
    }
    return alternatives_;
  }

  const Call& call_;
  const Extras& extras_;
  const ErasedMask& mask_;
  Expectation ran_;
  std::deque<Expectation> alternatives_;
};

}  // namespace flashway::detail
