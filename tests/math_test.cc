// The errors that simd/math-inl.h states, measured through the routines that use it.
#include <cmath>

#include "support/targets.h"

namespace flashway::test {
namespace {

using detail::panel_lanes;

FLASHWAY_SUITE_ON_EACH_TARGET(Math);

/// Room for one key of a tile, and the rows that fill its group.
struct alignas(64) Row {
  std::array<float, 16 * panel_lanes> values{};
};

constexpr detail::Tile one_key{1, panel_lanes, nullptr};

/// Calls check(x, lane) for a fine grid over a range, after compute(a Row of x).
template <class Compute, class Check>
void sweep(double lowest, double highest, const Compute& compute, const Check& check) {
  constexpr int rows = 2000;
  for (int row = 0; row < rows; ++row) {
    Row x;
    for (std::size_t lane = 0; lane < panel_lanes; ++lane) {
      const double share = (row + static_cast<double>(lane) / panel_lanes) / rows;
      x.values[lane] = static_cast<float>(highest + (lowest - highest) * share);
    }
    compute(x);
    for (std::size_t lane = 0; lane < panel_lanes; ++lane) check(double{x.values[lane]}, lane);
  }
}

TEST_P(Math, ExpHasItsStatedError) {
  const detail::Engine engine = detail::select_engine();
  for (const detail::Routines* routines : {engine.floats, engine.bf16_pairs}) {
    const double at_zero = routines->per_cell == 1 ? 2.5e-7 : 1.1e-4;
    Row exp;
    // With an lse of 0 and dP - Δ = 1, the gradient of a bias is exp(logit).
    const auto compute = [&](Row logits) {
      Row d_weights;
      Row spare;
      d_weights.values.fill(1);
      routines->softmax_gradient(one_key, {},
                                 {.weights = logits.values.data(),
                                  .d_scores = d_weights.values.data(),
                                  .spare = spare.values.data(),
                                  .d_bias = exp.values.data()},
                                 nullptr);
    };
    sweep(-69, 0, compute, [&](double x, std::size_t lane) {
      ASSERT_NEAR(exp.values[lane] / std::exp(x), 1, x == 0 ? 0 : at_zero + 8e-8 * -x) << x;
    });
    sweep(-1e4, -69.4, compute,
          [&](double x, std::size_t lane) { ASSERT_EQ(exp.values[lane], 0) << x; });
  }
}

TEST_P(Math, TanhHasItsStatedError) {
  Row tanh;
  Row slope;
  const auto compute = [&](const Row& x) {
    tanh = x;
    detail::select_engine().floats->apply_options(
        one_key, {.soft_cap = 1, .cap_slope = slope.values.data()}, tanh.values.data());
  };
  for (const double reach : {1e-30, 1e-3, 1.0, 30.0}) {
    sweep(-reach, reach, compute, [&](double x, std::size_t lane) {
      ASSERT_NEAR(tanh.values[lane], std::tanh(x), 3e-7 * std::abs(std::tanh(x))) << x;
      const double want = 1 / std::pow(std::cosh(x), 2);
      ASSERT_NEAR(slope.values[lane], want, std::abs(x) > 12 ? 2e-10 : 3e-6 * want) << x;
    });
  }
}

}  // namespace
}  // namespace flashway::test
