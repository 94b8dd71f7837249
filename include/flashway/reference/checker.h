// Finds where a tensor is furthest from what it should be.
#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <limits>
#include <vector>

#include "flashway/reference/compare.h"
#include "flashway/reference/tolerances.h"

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

  friend bool operator<(const Comparison& a, const Comparison& b) {
    return std::pair(a.error > a.tolerance, a.error) < std::pair(b.error > b.tolerance, b.error);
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

/// Holds each element of a call's results to its own tolerance.
class Checker {
 public:
  Checker(const Call& call, const Extras& extras, const TileOracle& mask) : leeway_(call, extras) {
    std::deque<Numbers> unrounded;
    // The operands may have been rounded or not, and either is right.
    const bool may_round =
        call.options.precision != Precision::tensor && call.q.type != ElementType::bf16;
    const bool may_mix = may_round && extras.weights != nullptr && call.sequences() > 1;
    expectations_.emplace_back(call, extras, mask, ElementType::f32, [&](const NaiveHead& h) {
      if (may_mix) unrounded.push_back(h.weights);
    });
    if (!may_round) return;
    expectations_.emplace_back(call, extras, mask, ElementType::bf16, [&](const NaiveHead& h) {
      if (!may_mix) return;
      leeway_.add(&NaiveResults::weights, h, finite_part(h.weights - unrounded.front()).abs());
      unrounded.pop_front();
    });
  }

  const NaiveResults& exact() const { return expectations_.front().exact; }

  reference::Difference check(const char* name, const Doubles& got, ElementType type,
                              Doubles NaiveResults::* result) const {
    return worst_of(name, got.sizes, [&](std::size_t flat) {
      const auto against = [&](const Expectation& expected) {
        const double want = (expected.exact.*result).values[flat];
        const double tolerance =
            expected.tolerances.of(result, flat, want, type) + (leeway_.*result).values[flat] / 2;
        return Comparison(got.values[flat], want, tolerance, type, result == &NaiveResults::lse);
      };
      return std::min(against(expectations_.front()), against(expectations_.back()));
    });
  }

 private:
  struct Expectation {
    Expectation(const Call& call, const Extras& extras, const TileOracle& mask,
                ElementType operands, const std::function<void(const NaiveHead&)>& observe)
        : tolerances(call, extras, operands != ElementType::f32),
          exact(NaiveAttention(call, extras, mask, operands).run([&](const NaiveHead& head) {
            tolerances.add(head);
            observe(head);
          })) {}

    Tolerances tolerances;
    NaiveResults exact;
  };

  std::vector<Expectation> expectations_;
  /// Weights may be summed over sequences that were rounded and others that were not. Such a sum
  /// lies within half of this of one of the expectations.
  NaiveResults leeway_;
};

}  // namespace flashway::detail
