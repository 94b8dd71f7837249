// Scattered keys are gathered, in each form of a mask. The random mixes have the options and types.
#include <atomic>
#include <numeric>

#include "flashway/reference.h"
#include "support/cached_tokens.h"
#include "support/dense.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

FLASHWAY_SUITE_ON_EACH_TARGET(Gathering);

/// Counts the pairs that are multiplied, and leaves them as they are.
struct MultipliedPairs {
  std::atomic<Index> count = 0;
  ScoreFunction function{[this](float x, Index, Index, Index, Index) { return ++count, x; },
                         [](float, Index, Index, Index, Index) { return 1.0f; }};
  Options options{.positions = Positions::bottom_right(), .score = &function};
};

/// So many different keys for each query, in each form that a caller may have them.
struct ChosenKeys {
  Index queries, keys, count;
  std::vector<int> lists{};
  std::vector<std::uint8_t> flags = std::vector<std::uint8_t>(to_size(queries * keys));
  std::vector<float> values = std::vector<float>(to_size(queries * keys), -INFINITY);

  ChosenKeys(Index query_count, Index key_count, Index chosen)
      : queries(query_count), keys(key_count), count(chosen) {
    std::vector<int> all(to_size(keys));
    std::iota(all.begin(), all.end(), 0);
    std::mt19937 generator(1);
    for (Index query = 0; query < queries; ++query) {
      std::shuffle(all.begin(), all.end(), generator);
      for (const int key : std::span(all).first(to_size(count))) {
        lists.push_back(key);
        flags[to_size(query * keys + key)] = 1;
        values[to_size(query * keys + key)] = 0;
      }
    }
  }

  BlockSparse listed() const { return {bhqk(lists.data(), 1, 1, queries, count), {1, 1}}; }
  DenseMask dense() const { return DenseMask(bhqk(flags.data(), 1, 1, queries, keys)); }
  PairView<const float> bias() const { return bhqk(values.data(), 1, 1, queries, keys); }
};

TEST_P(Gathering, EachFormMultipliesOnlyTheChosenPairsAndGivesTheSameBits) {
  for (const auto& shape : {std::pair<Index, Index>{1, 64}, {9, 16}, {9, 4}}) {
    const Index queries = shape.first, heads = shape.second;
    const ChosenKeys chosen(queries, 9000, 150);
    const auto run = [&](const AnyMask& mask, const Bias& bias) {
      Dense p({.queries = chosen.queries, .keys = chosen.keys, .heads = heads, .kv_heads = 1});
      p.in.bias = bias;
      MultipliedPairs pairs;
      forward(p.in, p.result, mask, pairs.options);
      EXPECT_EQ(pairs.count, heads * chosen.queries * 150) << heads << " heads";
      // Backward goes through the keys of a few rows three times.
      backward(p.in, p.result, p.d, mask, pairs.options);
      EXPECT_LE(pairs.count, 4 * heads * chosen.queries * 150) << heads << " heads";
      return std::array{p.out, p.d_q, p.d_k, p.d_v};
    };
    const auto want = run(chosen.listed(), {});
    EXPECT_EQ(run(chosen.dense(), {}), want);
    EXPECT_EQ(run(~~chosen.listed() & Full{}, {}), want);
    EXPECT_EQ(run({}, Bias::additive_mask(chosen.bias())), want);
    EXPECT_EQ(run({}, chosen.bias()), want);
  }
}

TEST_P(Gathering, LongListsInSplitsAreRightInEachPrecision) {
  for (const Index heads : {2, 14}) {
    const ChosenKeys chosen(1, 4200, 520);
    Dense<bf16> narrow({.queries = 1, .keys = 4200, .heads = heads, .kv_heads = 1});
    Dense wide({.queries = 1, .keys = 4200, .heads = heads, .kv_heads = 1});
    for (const Precision precision : {Precision::tensor, Precision::int16}) {
      EXPECT_TRUE(narrow.is_right(chosen.listed(), {.precision = precision})) << heads;
      EXPECT_TRUE(wide.is_right(chosen.listed(), {.precision = precision})) << heads;
    }
  }
}

TEST_P(Gathering, MoreHeadsThanAPanelHoldsShareAList) {
  Dense p({.queries = 2, .keys = 300, .heads = 71, .kv_heads = 1});
  EXPECT_TRUE(p.is_right(ChosenKeys(2, 300, 20).listed()));
}

TEST_P(Gathering, AMaskThatShowsMostPairsKeepsItsTiles) {
  const ChosenKeys chosen(64, 512, 400);
  Dense p({.queries = 64, .keys = 512});
  MultipliedPairs pairs;
  forward(p.in, p.result, chosen.listed(), pairs.options);
  EXPECT_EQ(pairs.count, 4 * 64 * 512);
}

TEST_P(Gathering, ASequenceKeepsItsBitsBesideADenseOne) {
  const ChosenKeys chosen(5, 2000, 100);
  std::vector<std::uint8_t> flags = chosen.flags;
  flags.resize(2 * flags.size(), 1);
  Dense both({.batch = 2, .queries = 5, .keys = 2000});
  Dense alone({.queries = 5, .keys = 2000});
  both.run(DenseMask(bhqk(flags.data(), 2, 1, 5, 2000)));
  alone.run(chosen.dense());
  for (const auto result : {&Dense<>::out, &Dense<>::d_q, &Dense<>::d_k, &Dense<>::d_v}) {
    (both.*result).resize((alone.*result).size());
    EXPECT_TRUE(same_bits(both.*result, alone.*result));
  }
}

TEST_P(Gathering, BlocksOfAFormatAreGatheredWhereTheyLie) {
  const ChosenKeys chosen(3, 1000, 70);
  std::vector<q8_0> blocks(1000);
  for (std::mt19937 generator(2); q8_0& block : blocks) {
    block.scale = hwy::F16FromF32(0.01f);
    for (std::int8_t& code : block.codes) code = static_cast<std::int8_t>(generator());
  }
  for (const Index heads : {4, 32}) {
    Dense p({.queries = 3, .heads = heads, .v_dim = 32});
    const auto cache = bshd(std::as_const(blocks).data(), 1, 1000, 1, 32);
    const Inputs<float, q8_0> in{p.in.q, cache, cache};
    MultipliedPairs pairs;
    forward(in, p.result, chosen.listed(), pairs.options);
    EXPECT_LE(pairs.count, heads * 3 * 3 * 70);  // The three queries may share a panel.
    const reference::Report report = reference::check_forward(in, p.result, chosen.listed());
    EXPECT_TRUE(report.ok()) << report;
  }
}

TEST_P(Gathering, APagedCacheOfEachTypeGivesItsStoredKeys) {
  const ChosenKeys chosen(4, 3000, 10);
  for (const CacheType type : cache_types) {
    OneSequence one(type, 3000, 24);
    one.append();
    auto [k, v] = stored(one.cache, 0);
    Side want{6, 24, poisoned(Index{4} * 6 * 24)};
    reference::forward<float>({one.q.view().slice_seq(2996, 4), k.view(), v.view()}, {want.view()},
                              chosen.listed());
    MultipliedPairs pairs;
    pairs.options.positions = {};
    EXPECT_LT(error_of(one.attend(4, chosen.listed(), pairs.options).values, want.values), 1e-6);
    EXPECT_LE(pairs.count, 6 * 4 * 4 * 10);
  }
}

}  // namespace
}  // namespace flashway::test
