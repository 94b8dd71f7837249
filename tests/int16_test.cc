// Precision::int16, beyond what the property test draws.
#include "flashway/reference.h"
#include "support/dense.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

FLASHWAY_SUITE_ON_EACH_TARGET(Int16);

constexpr Sizes int16_sizes{
    .queries = 256, .keys = 256, .heads = 2, .kv_heads = 1, .dim = 80, .v_dim = 64};
Options in_int16() { return {.precision = Precision::int16}; }

TEST_P(Int16, IsAsFineAsTf32OnOrdinaryTokensOrElseFloat) {
  Dense p(int16_sizes);
  for (std::size_t i = 0; i < p.k.size(); i += 80) p.k[i] += 20;
  add(0.5f, p.v);
  multiply(1e-6f, p.d_out);
  p.run(Causal{});
  const std::vector<float> in_float = p.out;
  p.run(Causal{}, in_int16());
  // TF32 rounds each operand by up to 4.9e-4.
  for (const auto result : {&Dense<>::d_q, &Dense<>::d_k, &Dense<>::d_v}) {
    EXPECT_LT(p.relative_error(result, Causal{}, in_int16()), 1.5e-3);
  }
  EXPECT_LT(relative_distance(p.out, in_float), 2e-4);
  EXPECT_EQ(same_bits(p.out, in_float), !multiplies_in_int16());
}

TEST_P(Int16, StandsInForInt8ButNotForBf16) {
  if (multiplies_in_bf16()) GTEST_SKIP() << "it has its own";
  Dense p(int16_sizes);
  const auto output_under = [&](Precision precision) {
    forward(p.in, p.result, Causal{}, {.precision = precision});
    return p.out;
  };
  EXPECT_TRUE(same_bits(output_under(Precision::bf16), output_under(Precision::tensor)));
  EXPECT_EQ(same_bits(output_under(Precision::int8), output_under(Precision::int16)),
            !multiplies_in_int8());
}

TEST_P(Int16, AStepFollowsTheNormOrTheLargestNumber) {
  std::vector<float> token(100, -3);
  EXPECT_FLOAT_EQ(detail::int16_step(token), 30.0f / 46000);
  token[99] = 90;
  token[5] = NAN;
  EXPECT_FLOAT_EQ(detail::int16_step(token), 90.0f / (HWY_ARCH_ARM_A64 ? 32639 : 32767));
}

TEST_P(Int16, NoSumOverflowsWhereAllCodesAreLargestAndAgree) {
  for (const Index dim : {1, 2, 3, 64, 1000}) {
    for (const float size : {1e-26f, 1.0f, 1e26f}) {
      Dense p({.queries = 130, .keys = 300, .heads = 1, .kv_heads = 1, .dim = dim, .v_dim = dim});
      std::ranges::fill(p.q, 1 / size / static_cast<float>(dim));
      std::ranges::fill(p.k, -size);
      std::ranges::fill(p.v, size);
      std::ranges::fill(p.d_out, 1 / size);
      p.run(Full{}, {.scale = 1, .precision = Precision::int16});
      const auto all_near = [](float want) {
        return testing::Each(testing::FloatNear(want, 1e-3f * std::abs(want)));
      };
      EXPECT_THAT(p.out, all_near(size)) << dim;
      EXPECT_THAT(p.lse, all_near(std::log(300.0f) - 1)) << dim;
      EXPECT_THAT(p.d_v, all_near(130 / size / 300)) << dim;
    }
  }
}

TEST_P(Int16, AKeyWithAValueOfZeroKeepsItsWeight) {
  Dense p({.queries = 40, .keys = 2, .heads = 1, .kv_heads = 1, .v_dim = 1});
  multiply(0, p.q);
  p.v[0] = 0;
  p.v[1] = 8;
  forward(p.in, p.result, Full{}, in_int16());
  EXPECT_THAT(p.out, testing::Each(testing::FloatNear(4, 1e-5f)));
}

TEST_P(Int16, ANeighbouringDocumentChangesNoBit) {
  Dense p(int16_sizes);
  std::vector<int> ids(256, 0);
  std::fill(ids.begin() + 101, ids.end(), 1);
  const auto first_document = [&] {
    p.run(Segments{ids, ids}, in_int16());
    std::vector<float> all;
    for (const std::vector<float>* result : {&p.out, &p.d_q, &p.d_k, &p.d_v}) {
      all.insert(all.end(), result->begin(), result->begin() + std::ssize(*result) / 256 * 101);
    }
    return all;
  };
  const std::vector<float> alone = first_document();
  for (const float neighbour : {1e20f, NAN, INFINITY}) {
    for (std::vector<float>* tensor : {&p.q, &p.k, &p.v, &p.d_out}) {
      std::fill(tensor->begin() + std::ssize(*tensor) / 256 * 101, tensor->end(), neighbour);
    }
    EXPECT_TRUE(same_bits(first_document(), alone)) << neighbour;
  }
}

TEST_P(Int16, HasTheSameBitsWithoutAvxVnni) {
  if (!runs_on("AVX2") || !Cpu().has_avx_vnni) GTEST_SKIP() << "there is only one way here";
  ASSERT_TRUE(detail::uses_avx_vnni());
  Dense with(int16_sizes);
  Dense without(int16_sizes);
  with.run(Causal{}, in_int16());
  detail::allows_avx_vnni = false;
  EXPECT_FALSE(detail::uses_avx_vnni());
  EXPECT_TRUE(without.is_right(Causal{}, in_int16()));
  detail::allows_avx_vnni = true;
  EXPECT_TRUE(same_bits(with.out, without.out) && same_bits(with.d_q, without.d_q) &&
              same_bits(with.d_k, without.d_k));
}

TEST(Int16Choice, OlderAmdCoresKeepFloats) {
  using detail::CpuMaker;
  EXPECT_FALSE(detail::avx2_int16_is_faster(CpuMaker::amd, 0x17));
  EXPECT_TRUE(detail::avx2_int16_is_faster(CpuMaker::amd, 0x19));
  EXPECT_TRUE(detail::avx2_int16_is_faster(CpuMaker::other_x86, 6));
}

}  // namespace
}  // namespace flashway::test
