// Accuracy on data like real models': means, shared directions, and long rows with one strong key.
#include "flashway/reference.h"
#include "support/dense.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

using detail::to_size;

FLASHWAY_SUITE_ON_EACH_TARGET(RealData);

constexpr Sizes real_head{
    .queries = 256, .keys = 256, .heads = 1, .kv_heads = 1, .dim = 64, .v_dim = 64};

template <class T>
void expect_d_q_within(double most, float key_mean, float value_mean, const AnyMask& mask,
                       const Options& options = {}) {
  Dense<T> p(real_head);
  add(key_mean, p.k);
  add(value_mean, p.v);
  EXPECT_TRUE(p.is_right(mask, options));
  EXPECT_LT(p.relative_error(&Dense<T>::d_q, mask, options), most);
}

// Naive attention in bf16 is 3.3% off here, and in f16 an eighth of that.
TEST_P(RealData, TheRoundingOfTheOutputStaysOutOfDQ) {
  for (const AnyMask& mask : {AnyMask(), AnyMask(Causal{}), AnyMask(Window{20, 20})}) {
    for (const float cap : {0.0f, 2.0f}) {
      expect_d_q_within<bf16>(0.04, 2, 8, mask, {.soft_cap = cap});
      expect_d_q_within<f16>(0.005, 2, 8, mask, {.soft_cap = cap});
    }
  }
}

TEST_P(RealData, ADirectionThatAllKeysShareStaysOutOfDQ) {
  for (const AnyMask& mask : {AnyMask(), AnyMask(Causal{})}) {
    expect_d_q_within<bf16>(0.01, 24, 0, mask);
    expect_d_q_within<bf16>(0.01, 24, 0, mask, {.dropout = {0.1f, 1}});
  }
}

TEST_P(RealData, TheCheckerAllowsForTheRoundingOfDQsCorrection) {
  Dense<bf16> p({.queries = 256, .keys = 256, .v_dim = 2});
  EXPECT_TRUE(p.is_right(Prefix{1}, {.soft_cap = 3, .dropout = {0.1f, 1}}));
}

TEST_P(RealData, TheCheckerAllowsForAnUnroundedMeanOfKeysInInt16) {
  Dense p({.keys = 1, .heads = 2});
  p.k[3] = 1e-6f;  // Its code is 0.
  const std::vector<float> sinks{0.5f, 1};
  p.in.sinks = Sinks::shared(sinks);
  EXPECT_TRUE(p.is_right(Full{}, {.precision = Precision::int16}));
}

TEST_P(RealData, AMeanOfTheValuesStaysOutOfDKWhereOperandsAreRounded) {
  Dense p(real_head);
  const Options options{.precision = Precision::bf16};
  p.run(Full{}, options);
  const float usual = std::ranges::max(p.d_k);
  std::ranges::fill(p.v, 64.0f);  // Then no key matters.
  p.run(Full{}, options);
  EXPECT_GT(usual, 0.1f);
  EXPECT_THAT(p.d_k, testing::Each(testing::FloatNear(0, 1e-3f * usual)));
}

TEST_P(RealData, AFloatOutputMakesDeltaExact) {
  Dense<bf16> p(real_head);
  add(2, p.k);
  add(8, p.v);
  std::vector<float> out = poisoned(std::ssize(p.out));
  const Outputs<float> result{bshd(out.data(), 1, 256, 1, 64), p.lse};
  forward(p.in, result, Causal{});
  backward(p.in, result, p.d, Causal{});
  EXPECT_TRUE(reference::check_forward(p.in, result, Causal{}).ok());
  EXPECT_TRUE(reference::check_backward(p.in, result, p.d, Causal{}).ok());
  for (const auto gradient : {&Dense<bf16>::d_q, &Dense<bf16>::d_k}) {
    EXPECT_LT(p.relative_error(gradient, Causal{}), 0.005);
  }
}

// Backward on one part of the keys, with the merged results, gives that part's share of dQ. Its
// rows of dS do not sum to 0, which must not be taken for an error.
TEST_P(RealData, WeightsThatDoNotSumToOneAreNotCorrected) {
  Dense<f16> p(real_head);
  add(2, p.k);
  p.run();
  const std::vector<f16> whole = p.d_q;
  std::vector<float> sum(whole.size());
  for (const Index first : {0, 128}) {
    backward<f16>({p.in.q, p.in.k.slice_seq(first, 128), p.in.v.slice_seq(first, 128)}, p.result,
                  {.out = p.d.out, .q = p.d.q}, Full{});
    for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += detail::load_float(&p.d_q[i]);
  }
  EXPECT_LT(
      reference::compare(bshd(sum.data(), 1, 256, 1, 64), bshd(whole.data(), 1, 256, 1, 64)).error,
      2e-3);
}

TEST_P(RealData, TheDenominatorSumsTheWeightsThatTheProductTook) {
  Dense<bf16> p({.queries = 128, .keys = 512, .heads = 1, .kv_heads = 1});
  std::vector<float> bias(512, -0.6896f);
  bias[0] = 0;
  p.in.bias = bhqk(bias.data(), 1, 1, 1, 512);
  std::ranges::fill(p.q, hwy::BF16FromF32(0));
  std::ranges::fill(p.v, hwy::BF16FromF32(1));
  forward(p.in, p.result);
  EXPECT_TRUE(same_bits(p.out, std::vector(p.out.size(), hwy::BF16FromF32(1))));
  EXPECT_THAT(p.lse,
              testing::Each(testing::FloatNear(std::log(1 + 511 * std::exp(-0.6896f)), 2e-6f)));
}

// Each block of the faint keys weighs less than the last bit of the strong one.
TEST_P(RealData, ALongRowKeepsItsFaintTail) {
  constexpr Index keys = 1 << 20;
  const float faint = -22;
  const double tail = (keys - 1) * std::exp(double{faint});
  std::vector<float> k(keys, faint);
  std::vector<float> v(keys, 2);
  k[0] = 0;
  v[0] = 1;
  for (const Index queries : {1, 65}) {
    const std::vector<float> q(to_size(queries), 1);
    std::vector<float> out = poisoned(queries);
    std::vector<float> lse = out;
    forward({bshd(q.data(), 1, queries, 1, 1), bshd(k.data(), 1, keys, 1, 1),
             bshd(v.data(), 1, keys, 1, 1)},
            {bshd(out.data(), 1, queries, 1, 1), lse});
    EXPECT_NEAR(out.back(), (1 + 2 * tail) / (1 + tail), tail / 50);
    EXPECT_NEAR(lse.back(), std::log1p(tail), tail / 50);
  }
}

TEST_P(RealData, LongRowsSettleWhileTheirMaximumRises) {
  const std::vector<float> slopes{0.01f, 0.002f, 0, -0.002f};
  for (const Index queries : {2, 70}) {
    Dense<bf16> p({.queries = queries, .keys = 1200});
    const Options options{.alibi_slopes = slopes, .positions = Positions::bottom_right()};
    forward(p.in, p.result, Causal{}, options, FixedBlocks<32, 4>{});
    const auto report = reference::check_forward(p.in, p.result, Causal{}, options);
    EXPECT_TRUE(report.ok()) << report;
  }
}

TEST(Merge, AFloatTotalIsNotWornDown) {
  const std::vector<bf16> zeros(16, hwy::BF16FromF32(0));
  float total[] = {NAN};
  float total_lse[] = {-INFINITY};
  for (int number = 0; number < 64; ++number) {
    const std::vector<bf16> v(16, hwy::BF16FromF32(number < 32 ? 1.0f : 1.125f));
    bf16 out[1];
    float lse[1];
    const Outputs<bf16> part{bshd(out, 1, 1, 1, 1), lse};
    forward<bf16>({bshd(zeros.data(), 1, 1, 1, 1), bshd(zeros.data(), 1, 16, 1, 1),
                   bshd(v.data(), 1, 16, 1, 1)},
                  part);
    merge({bshd(total, 1, 1, 1, 1), total_lse}, part);
  }
  EXPECT_NEAR(total[0], 1.0625f, 1e-5f);
  EXPECT_NEAR(total_lse[0], std::log(1024.0f), 1e-5f);
}

}  // namespace
}  // namespace flashway::test
