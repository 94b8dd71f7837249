// The errors that simd/math-inl.h states, measured through the kernels that use it.
#include <cmath>

#include "support/dense.h"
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
  Row exp;
  const auto compute = [&](const Row& logits) {
    exp = logits;
    detail::select_pair_kernels().normalise(one_key, {}, exp.values.data());
  };
  sweep(-69, 0, compute, [&](double x, std::size_t lane) {
    ASSERT_NEAR(exp.values[lane] / std::exp(x), 1, x == 0 ? 0 : 2.5e-7 + 8e-8 * -x) << x;
  });
  sweep(-1e4, -69.4, compute,
        [&](double x, std::size_t lane) { ASSERT_EQ(exp.values[lane], 0) << x; });
}

// With an lse of 0, an output of 0 and dP = 1, the gradient of a bias is exp(bias).
TEST_P(Math, TheExpOfBackwardInBf16HasItsStatedError) {
  constexpr Index count = 20000;
  Dense<bf16> p({.queries = count, .keys = 2, .heads = 1, .kv_heads = 1, .dim = 1, .v_dim = 1});
  for (std::vector<bf16>* zeros : {&p.q, &p.out}) std::ranges::fill(*zeros, hwy::BF16FromF32(0));
  for (std::vector<bf16>* ones : {&p.v, &p.d_out}) std::ranges::fill(*ones, hwy::BF16FromF32(1));
  std::ranges::fill(p.lse, 0.0f);
  std::vector<float> bias(2 * count);
  std::vector<float> d_bias = bias;
  for (std::size_t i = 0; i < bias.size(); ++i) bias[i] = -69 * static_cast<float>(i) / (2 * count);
  p.in.bias = bhqk(bias.data(), 1, 1, count, 2);
  backward(p.in, p.result, {.out = p.d.out, .bias = bhqk(d_bias.data(), 1, 1, count, 2)}, Full{});
  const double at_zero = multiplies_in_bf16() ? 1.1e-4 : 2.5e-7;
  for (std::size_t i = 0; i < bias.size(); ++i) {
    ASSERT_NEAR(d_bias[i] / std::exp(double{bias[i]}), 1, at_zero + 8e-8 * -bias[i]) << bias[i];
  }
}

TEST_P(Math, LogHasItsStatedError) {
  Row log;
  Row inverse;
  const auto compute = [&](const Row& x) {
    detail::SoftmaxState state{};
    std::copy_n(x.values.begin(), panel_lanes, state.sum.begin());
    detail::select_kernels().finish_softmax(state, 0, panel_lanes, inverse.values.data(),
                                            log.values.data());
  };
  for (const auto& [lowest, highest] :
       {std::pair{1e-37, 1e-30}, {0.5, 1.0}, {1.0, 3.0}, {1.0, 1e9}}) {
    sweep(lowest, highest, compute, [&](double x, std::size_t lane) {
      ASSERT_NEAR(log.values[lane], std::log(x), 3e-7 * std::abs(std::log(x))) << x;
    });
  }
  compute({{0, NAN}});
  EXPECT_EQ(log.values[0], -INFINITY);
  EXPECT_TRUE(std::isnan(log.values[1]));
}

TEST_P(Math, TanhHasItsStatedError) {
  Row tanh;
  Row slope;
  const auto compute = [&](const Row& x) {
    tanh = x;
    detail::select_kernels().apply_options(
        one_key, {.soft_cap = 1, .cap_derivative = slope.values.data()}, tanh.values.data());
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
