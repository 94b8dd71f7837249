// Precision::int8, beyond what the property test draws.
#include "flashway/reference.h"
#include "support/cached_tokens.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

FLASHWAY_SUITE_ON_EACH_TARGET(Int8);

constexpr Sizes int8_sizes{
    .queries = 256, .keys = 256, .heads = 2, .kv_heads = 1, .dim = 80, .v_dim = 64};
Options in_int8() { return {.precision = Precision::int8}; }

TEST_P(Int8, KeepsItsErrorWithOutlierChannelsOrIsTheNextBest) {
  Dense p(int8_sizes);
  for (std::size_t i = 0; i < p.k.size(); i += 80) p.k[i] += 20;
  multiply(1e-6f, p.v);
  forward(p.in, p.result, Causal{},
          {.precision = multiplies_in_bf16() ? Precision::bf16 : Precision::int16});
  const std::vector<float> next_best = p.out;
  reference::forward(p.in, p.result, Causal{});
  const std::vector<float> exact = p.out;
  forward(p.in, p.result, Causal{}, in_int8());
  EXPECT_LT(relative_distance(p.out, exact), 0.025);
  EXPECT_EQ(same_bits(p.out, next_best), !multiplies_in_int8());
}

TEST_P(Int8, ANeighbouringDocumentChangesNoBit) {
  Dense p(int8_sizes);
  std::vector<int> ids(256, 0);
  std::fill(ids.begin() + 101, ids.end(), 1);
  const auto first_document = [&] {
    forward(p.in, p.result, Segments{ids, ids}, in_int8());
    return std::vector<float>(p.out.begin(), p.out.begin() + Index{101} * 2 * 64);
  };
  const std::vector<float> alone = first_document();
  for (const float neighbour : {1e20f, NAN, INFINITY}) {
    for (std::vector<float>* tensor : {&p.q, &p.k, &p.v}) {
      std::fill(tensor->begin() + std::ssize(*tensor) / 256 * 101, tensor->end(), neighbour);
    }
    EXPECT_TRUE(same_bits(first_document(), alone)) << neighbour;
  }
}

TEST_P(Int8, TheCheckerAllowsForAProductThatLeavesTheFlatPartOfACap) {
  Dense p(int8_sizes);
  multiply(300, p.k);
  const Options options{.soft_cap = 0.5f, .precision = Precision::int8};
  forward(p.in, p.result, Causal{}, options);
  const reference::Report report = reference::check_forward(p.in, p.result, Causal{}, options);
  EXPECT_TRUE(report.ok()) << report;
}

void expect_only_the_right_sums_to_pass(Dense<>& p, const PairAxes& shape, const Options& options) {
  std::vector<float> sums = poisoned(shape.batch * shape.heads * shape.queries * shape.keys);
  const auto view = bhqk(sums.data(), shape.batch, shape.heads, shape.queries, shape.keys);
  forward(p.in, p.result, Full{}, options);
  weights(p.in, p.lse, view, Full{}, options);
  const reference::Report report = reference::check_weights(p.in, p.lse, view, Full{}, options);
  EXPECT_TRUE(report.ok()) << report;
  multiply(0.8f, sums);
  EXPECT_FALSE(reference::check_weights(p.in, p.lse, view, Full{}, options).ok());
}

TEST_P(Int8, TheCheckerAllowsForAQuerysErrorMovingAllItsWeights) {
  Dense p({.queries = 64, .keys = 2000, .heads = 1, .kv_heads = 1, .dim = 4});
  add(5, p.k);
  add(8, p.v);
  const std::array sink{12.0f};
  p.in.sinks = Sinks::shared(sink);
  expect_only_the_right_sums_to_pass(p, {1, 1, 64, 1}, in_int8());
  EXPECT_TRUE(reference::check_forward(p.in, p.result, Full{}, in_int8()).ok());
}

// Where int8 means bf16, a decoded sequence is still not rounded.
TEST_P(Int8, TheCheckerAllowsForSumsOverRoundedAndUnroundedSequences) {
  Dense p({.batch = 2});
  const std::array queries{70, 2};
  p.in.lengths = Lengths::padded(queries, {});
  for (const Precision precision : {Precision::bf16, Precision::int8})
    expect_only_the_right_sums_to_pass(p, {1, 4, 1, 70}, {.precision = precision});
}

TEST_P(Int8, FaintWeightsBesideAStrongOneStillCount) {
  for (const float lead : {4.5f, 5.2f, 6.3f, 9.0f}) {
    FaintWeights p(lead);
    Side out{1, FaintWeights::dim, poisoned(FaintWeights::queries * FaintWeights::dim)};
    forward<float>({p.q.view(), p.k.view(), p.v.view()}, {out.view()}, Full{},
                   {.scale = 1, .precision = Precision::int8});
    // Rounding the values takes 0.6% of this.
    EXPECT_LT(error_of(out.values, {p.v.token(0), p.v.token(p.queries)}), 0.012) << lead;
  }
}

TEST_P(Int8, TheCheckerRejectsWrongOutputs) {
  Dense p(int8_sizes);
  const auto passes = [&] {
    return reference::check_forward(p.in, p.result, Causal{}, in_int8()).ok();
  };
  for (const float factor : {1.0f, 0.0f, 0.8f, -1.0f}) {
    forward(p.in, p.result, Causal{}, in_int8());
    multiply(factor, p.out);
    EXPECT_EQ(passes(), factor == 1) << factor;
  }
  const Predicate lacks_a_block(
      [](Index, Index, Index query, Index key) { return query < 192 || key / 64 != 1; });
  forward(p.in, {p.result.out}, Causal{} & lacks_a_block, in_int8());
  EXPECT_FALSE(passes());
  EXPECT_THAT([&] { backward(p.in, p.result, p.d, Causal{}, in_int8()); },
              is_refused("forward only"));
}

}  // namespace
}  // namespace flashway::test
