// Decoding with rounded queries: in integers from q8_0 and q4_0, and in f16 from f16.
#include "flashway/reference.h"
#include "support/blocks.h"
#include "support/dense.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

FLASHWAY_SUITE_ON_EACH_TARGET(RoundedDecoding);

constexpr Index cached_keys = 150;

/// Two queries of six heads, on two KV heads of 64 that have these types.
template <class K, class V = K>
struct DecodingStep {
  Dense<> p{{.queries = 2, .keys = cached_keys, .heads = 6, .kv_heads = 2, .dim = 64, .v_dim = 64}};
  std::vector<K> k = tokens<K>();
  std::vector<V> v = tokens<V>();

  template <class T>
  static std::vector<T> tokens() {
    if constexpr (BlockFormat<T>) {
      return random_blocks<T>(cached_keys * 4);
    } else {
      return normals<T>(cached_keys * 128, 1);
    }
  }

  /// The output, which has to pass the checker.
  std::vector<float> run(Precision precision, std::optional<float> scale = {}) {
    const Inputs<float, K, V> in{p.in.q, bshd(k.data(), 1, cached_keys, 2, 64),
                                 bshd(v.data(), 1, cached_keys, 2, 64)};
    const Options options{
        .scale = scale, .positions = Positions::bottom_right(), .precision = precision};
    forward(in, p.result, Causal{}, options);
    const reference::Report report = reference::check_forward(in, p.result, Causal{}, options);
    EXPECT_TRUE(report.ok()) << report;
    return p.out;
  }

  bool is_rounded(double most_error) {
    const std::vector<float> exact = run(Precision::tensor);
    EXPECT_LT(relative_distance(run(Precision::int16), exact), most_error);
    return !same_bits(p.out, exact);
  }
};

TEST_P(RoundedDecoding, QueriesAreRoundedWhereTheCpuGainsFromIt) {
  const bool has_code_product = (runs_on("AVX2") && multiplies_in_int16()) || Cpu().has_sdot;
  EXPECT_EQ(DecodingStep<q8_0>().is_rounded(2e-4), has_code_product);
  EXPECT_EQ(DecodingStep<q4_0>().is_rounded(2e-4), has_code_product);
  EXPECT_EQ(DecodingStep<f16>().is_rounded(5e-4), Cpu().has_fmlal);
  EXPECT_FALSE((DecodingStep<float, q8_0>().is_rounded(1e-9)));
}

TEST_P(RoundedDecoding, QueriesOfAnySizeKeepTheirDigits) {
  const auto check = [](auto&& step) {
    const std::vector<float> exact = step.run(Precision::tensor, 0.125f);
    const std::vector<float> q = step.p.q;
    for (const float size : {1e-20f, 2e4f, 1e25f}) {
      std::ranges::transform(q, step.p.q.begin(), [&](float x) { return x * size; });
      EXPECT_LT(relative_distance(step.run(Precision::int16, 0.125f / size), exact), 5e-4) << size;
    }
  };
  check(DecodingStep<f16>());
  check(DecodingStep<q8_0>());
}

TEST_P(RoundedDecoding, NoSumOverflowsWhereAllCodesAreLargestAndAgree) {
  DecodingStep<q8_0> step;
  q8_0 block{hwy::F16FromF32(0.5f), {}};
  block.codes.fill(-128);
  std::ranges::fill(step.k, block);
  std::ranges::fill(step.v, block);
  for (const float sign : {1.0f, -1.0f}) {
    // One channel alone gets the largest code.
    for (std::size_t i = 0; i < step.p.q.size(); ++i) step.p.q[i] = i % 64 == 5 ? sign : 0;
    EXPECT_THAT(step.run(Precision::int16), testing::Each(testing::FloatNear(-64, 1e-3f)));
    EXPECT_NEAR(step.p.lse.back(), std::log(150.0f) - 8 * sign, 1e-4f);
  }
}

TEST_P(RoundedDecoding, AHiddenKeyChangesNoBit) {
  DecodingStep<q4_0> step;
  const std::vector<float> before = step.run(Precision::int16);
  const std::ptrdiff_t first_query = std::ssize(before) / 2;
  for (const float scale : {6e4f, NAN}) {
    detail::store_float(scale, &step.k.back().scale);
    const std::vector<float> after = step.run(Precision::int16);
    EXPECT_TRUE(std::equal(before.begin(), before.begin() + first_query, after.begin())) << scale;
    EXPECT_EQ(std::isfinite(after.back()), std::isfinite(scale));
  }
}

TEST_P(RoundedDecoding, QueriesOfF16AreExact) {
  Dense<f16> p({.queries = 1, .keys = cached_keys, .dim = 48});
  detail::store_float(65504, &p.q[3]);
  detail::store_float(0x1p-24f, &p.q[4]);
  forward(p.in, p.result, Full{}, {.scale = 1e-4f});
  const std::vector<float> lse = p.lse;
  detail::allowed_arm_features = 0;
  forward(p.in, p.result, Full{}, {.scale = 1e-4f});
  EXPECT_TRUE(same_bits(lse, p.lse));
  EXPECT_TRUE(reference::check_forward(p.in, p.result, Full{}, {.scale = 1e-4f}).ok());
}

TEST_P(RoundedDecoding, ThePaddingOfAHeadHoldsNothingOfAnEarlierCall) {
  Workspace workspace;
  const Options options{.workspace = &workspace};
  for (Index dim = 33; dim < 48; ++dim) {
    Dense<f16> wider({.queries = 1, .keys = 9, .dim = 47}),
        p({.queries = 1, .keys = 9, .dim = dim});
    for (f16& number : wider.q) detail::store_float(NAN, &number);
    forward(wider.in, wider.result, Full{}, options);
    forward(p.in, p.result, Full{}, options);
    EXPECT_TRUE(reference::check_forward(p.in, p.result, Full{}, options).ok()) << dim;
  }
}

}  // namespace
}  // namespace flashway::test
