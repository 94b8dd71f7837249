// Block lists, neighbourhoods, stored masks, a relative bias, score functions and the weights,
// beyond what the property test draws.
#include <atomic>
#include <numeric>
#include <stdexcept>

#include "flashway/layer.h"
#include "flashway/paged_cache.h"
#include "flashway/reference.h"
#include "support/dense.h"
#include "support/random_mask.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

/// Counts the pairs that are multiplied, and leaves them as they are.
struct PairCounter {
  std::atomic<Index> pairs = 0;
  ScoreFunction function{[this](float x, Index, Index, Index, Index) { return ++pairs, x; },
                         [](float, Index, Index, Index, Index) { return 1.0f; }};
};

TEST(BlockSparse, MultipliesOnlyWhatIsListed) {
  for (const auto& [queries, list_heads] :
       {std::pair<Index, Index>{1, 2}, {64, 8}, {64, 1}, {32, 8}}) {
    Dense p({.queries = 256, .keys = 512, .heads = 8, .kv_heads = 2});
    std::vector<int> lists(detail::to_size(list_heads * 256 / queries * 3));
    for (int place = 0; int& block : lists) block = place++ * 3 % 8;
    const BlockSparse mask(bhqk(lists.data(), 1, list_heads, 256 / queries, 3), {queries, 64});
    PairCounter counter;
    const Options options{.positions = Positions::top_left(), .score = &counter.function};
    forward(p.in, p.result, mask, options);
    EXPECT_EQ(counter.pairs, 8 * 256 * 3 * 64) << queries << " queries, " << list_heads << " heads";
    EXPECT_TRUE(p.is_right(mask));
  }
}

TEST(BlockSparse, RefusesListsThatDoNotFit) {
  Dense p;
  const auto with = [&](const std::vector<int>& lists, Index heads, Index blocks, BlockSizes size) {
    return [=, &p] { p.run(BlockSparse(bhqk(lists.data(), 1, heads, blocks, 1), size)); };
  };
  EXPECT_THAT(with({0, 2}, 1, 2, {64, 64}), is_refused("key block 2, but 70 keys make only 2"));
  EXPECT_THAT(with({0, -2}, 1, 2, {64, 64}), is_refused("key block -2"));
  EXPECT_THAT(with({0, 1}, 1, 2, {16, 64}), is_refused("1 or 5 blocks of queries"));
  EXPECT_THAT(with({0, 0, 0}, 3, 1, {64, 64}), is_refused("a divisor of 4 heads"));
  EXPECT_THAT(with({0}, 1, 1, {64, 0}), is_refused("blocks of 64 queries and 0 keys"));
  EXPECT_TRUE(same_bits(p.out, poisoned(std::ssize(p.out))));
}

TEST(Neighborhood, ShiftsAtAnEdgeWithinEachStrand) {
  std::ostringstream picture;
  picture << TileMap(Neighborhood{.grid = {7}, .window = {2}, .dilation = {2}}, 8, 8,
                     {.tile = {1, 1}});
  EXPECT_EQ(picture.str(),
            "#.#.....\n.#.#....\n#.#.....\n.#.#....\n..#.#...\n...#.#..\n....#.#.\n........\n78% "
            "skipped\n");
}

TEST(Neighborhood, RefusesAWindowThatDoesNotFit) {
  Dense p;
  for (const Neighborhood& mask : {Neighborhood{},
                                   {{70}, {8}, {9}},
                                   {{7, 10}, {3}},
                                   {{70}, {3, 3}},
                                   {{7, 0, 10}, {1, 1, 1}},
                                   {{70}, {3}, {-1}}}) {
    EXPECT_THAT([&] { p.run(mask); }, is_refused("of Neighborhood has the size"));
  }
}

TEST(Stored, ShowsWhatTheMaskShows) {
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    Choices choices(seed);
    const Index queries = choices.between(1, 200);
    const Index keys = choices.between(1, 300);
    const std::array<Index, 3> q_starts{0, choices.between(0, queries), queries};
    const std::array<Index, 3> kv_starts{0, choices.between(0, keys), keys};
    IntLists lists;
    const RandomMask random = draw_mask(choices, {1, 2, 2, queries, keys}, lists);
    const DenseMask kept = stored(random.mask, {1, 2, queries, keys},
                                  Lengths::packed(q_starts, kv_starts), Positions::offset(3, 1));
    const TileMap map(kept, queries, keys, {.tile = {1, 1}, .heads = 2, .head = 1});
    Index wrong = 0;
    for (Index i = 0; i < queries; ++i) {
      const std::size_t s = i < q_starts[1] ? 0 : 1;
      for (Index j = 0; j < keys; ++j) {
        const bool want = kv_starts[s] <= j && j < kv_starts[s + 1] &&
                          random.visible({0, static_cast<Index>(s), 1, i, j, 3 + i - q_starts[s],
                                          1 + j - kv_starts[s]});
        wrong += Index{want !=
                       (map.tiles()[detail::to_size(i)][detail::to_size(j)] == Visibility::full)};
      }
    }
    EXPECT_EQ(wrong, 0) << "seed " << seed << ": " << random.name;
  }
}

TEST(Stored, AsksOnceAndTakesAMillionTokens) {
  std::atomic<Index> questions = 0;
  const Predicate rule(
      [&](Index, Index, Index p, Index j) { return ++questions, (p + j) % 3 != 0; });
  const DenseMask kept = stored(rule, {1, 1, 70, 70});
  Dense p;
  EXPECT_TRUE(p.is_right(kept));
  EXPECT_EQ(questions, 70 * 70);

  constexpr Index million = 1000000;
  const DenseMask causal = stored(Causal{}, {1, 1, million, million});
  EXPECT_EQ(causal.classify({.queries = {million - 64, 0, 64}, .keys = {0, 0, million - 64}}),
            Visibility::full);
  EXPECT_THAT([] { stored(Causal{}, {1, 1, 3, 4}); }, is_refused("Positions::bottom_right()"));
}

TEST(RelativeBias, IsTheDenseBiasOfItsTable) {
  Dense want({.queries = 150, .keys = 200});
  Dense got({.queries = 150, .keys = 200});
  const std::vector<float> table = normals(Index{4} * 61, 9);
  std::vector<float> dense;
  std::vector<std::size_t> entries;
  for (Index at = 0; at < Index{4} * 150 * 200; ++at) {
    const Index distance = at % 200 - (at / 200 % 150 + 50);
    entries.push_back(
        detail::to_size(at / 200 / 150 * 61 + std::clamp<Index>(distance + 40, 0, 60)));
    dense.push_back(table[entries.back()]);
  }
  std::vector<float> d_dense(dense.size()), d_table(table.size()), summed(table.size());
  want.in.bias = bhqk(dense.data(), 1, 4, 150, 200);
  want.d.bias = bhqk(d_dense.data(), 1, 4, 150, 200);
  got.in.bias = Bias::relative(bhqk(table.data(), 1, 4, 1, 61), 40);
  got.d.bias = bhqk(d_table.data(), 1, 4, 1, 61);
  EXPECT_THAT([&] { got.run(); }, is_refused("a relative bias"));
  want.run();
  got.run(Full{}, {.positions = Positions::bottom_right()});
  for (std::size_t i = 0; i < dense.size(); ++i) summed[entries[i]] += d_dense[i];
  EXPECT_TRUE(same_bits(got.out, want.out));
  EXPECT_THAT(d_table, testing::Pointwise(testing::FloatNear(1e-4f), summed));

  got.in.bias = Bias::relative(bhqk(table.data(), 1, 2, 2, 61), 40);
  EXPECT_THAT([&] { got.run(Full{}, {.positions = Positions::top_left()}); },
              is_refused("the table of a relative bias has shape"));
}

FLASHWAY_SUITE_ON_EACH_TARGET(Scored);

TEST_P(Scored, AnInlinedFunctionGivesWhatTheSameOptionsGive) {
  const std::vector<float> slopes{0.5f, 0.25f, 0.125f, 0.0625f};
  const ScoreFunction capped_alibi(
      [&](float x, Index, Index head, Index p, Index j) {
        return 2 * std::tanh(x / 2) -
               slopes[detail::to_size(head)] * static_cast<float>(std::abs(p - j));
      },
      [](float x, Index, Index, Index, Index) { return 1 - std::tanh(x / 2) * std::tanh(x / 2); });
  Dense p({.queries = 101, .keys = 101});
  p.run(Causal{}, {.score = &capped_alibi});
  const Options built_in{.soft_cap = 2, .alibi_slopes = slopes};
  EXPECT_TRUE(reference::check_forward(p.in, p.result, Causal{}, built_in).ok());
  EXPECT_TRUE(reference::check_backward(p.in, p.result, p.d, Causal{}, built_in).ok());
}

TEST(ScoreFunction, ItsExceptionReachesTheCallerFromAnyThread) {
  Dense p({.queries = 700, .keys = 700});
  std::vector<float> mass(700);
  p.run();
  const auto fails = [](float x, Index, Index, Index query, Index key) {
    if (query == 600 && key == 300) throw std::range_error("mine");
    return x;
  };
  const ScoreFunction function(fails, fails);
  ThreadPool pool(4);
  const Options options{.executor = &pool, .score = &function};
  EXPECT_THROW(weights(p.in, p.lse, bhqk(mass.data(), 1, 1, 1, 700), Full{}, options),
               std::range_error);
  EXPECT_THROW(backward(p.in, p.result, p.d, Full{}, options), std::range_error);
  EXPECT_THROW(forward(p.in, p.result, Full{}, options), std::range_error);

  const ScoreFunction forward_only(fails);
  EXPECT_THAT([&] { p.run(Full{}, {.score = &forward_only}); },
              testing::Throws<std::range_error>());
  EXPECT_THAT([&] { backward(p.in, p.result, p.d, Full{}, {.score = &forward_only}); },
              is_refused("without a derivative"));
}

TEST(ScoreFunction, MayGiveAWholeSplitOfTheKeysNoWeight) {
  Dense p({.queries = 2, .keys = 2000});
  const ScoreFunction window([](float x, Index, Index, Index query, Index key) {
    return query - key < 128 ? x : -INFINITY;
  });
  forward(p.in, p.result, Causal{}, {.positions = Positions::bottom_right(), .score = &window});
  EXPECT_TRUE(reference::check_forward(p.in, p.result, Window::causal(128),
                                       {.positions = Positions::bottom_right()})
                  .ok());
}

TEST(ScoreFunction, MayGiveAWholeRowNoWeight) {
  const ScoreFunction earlier(
      [](float x, Index, Index, Index query, Index key) { return key < query ? x : -INFINITY; },
      [](float, Index, Index, Index, Index) { return 1.0f; });
  const Options options{.score = &earlier};
  for (const Index tokens : {2, 70}) {
    Dense p({.queries = tokens, .keys = tokens});
    EXPECT_TRUE(p.is_right(Full{}, options));
    EXPECT_THAT(std::span(p.out).first(64), testing::Each(0));
    EXPECT_THAT(std::span(p.d_q).first(128), testing::Each(0));
    EXPECT_EQ(p.lse[0], -INFINITY);
    std::vector<float> sums = poisoned(tokens);
    weights(p.in, p.lse, bhqk(sums.data(), 1, 1, tokens, 1), Full{}, options);
    EXPECT_EQ(sums[0], 0);
    EXPECT_NEAR(sums[1], 4, 1e-5);

    // An infinite input gives such logits too, but must not pass for 0.
    std::ranges::fill(p.q, 1.0f);
    std::fill_n(p.k.begin(), 64, -INFINITY);
    forward(p.in, p.result, Full{}, options);
    EXPECT_THAT(std::span(p.out).subspan(64, 64), testing::Each(testing::IsNan()));
  }
}

TEST(ScoreFunction, OutlivesItsVariableInALayer) {
  auto flat =
      std::make_unique<ScoreFunction>([](float, Index, Index, Index, Index) { return 0.0f; });
  DotProductAttention<float> layer({.heads = 1, .dim = 1, .options = {.score = flat.get()}});
  flat.reset();
  const DotProductAttention<float>::Matrix x{{1}, {2}, {6}};
  EXPECT_FLOAT_EQ(layer.forward(x, x, x)(2, 0), 3);
}

TEST(Weights, SumToOneWhereLseHasLostItsDigits) {
  for (const Index queries : {1, 70}) {
    Dense p({.queries = queries, .keys = 1200});
    const float far_down = -1e9f;
    p.in.bias = bhqk(&far_down, 1, 1, 1, 1);
    forward(p.in, p.result);
    std::vector<float> totals = poisoned(4 * queries);
    weights<float>({.q = p.in.q, .k = p.in.k, .bias = p.in.bias}, p.lse,
                   bhqk(totals.data(), 1, 4, queries, 1));
    EXPECT_THAT(totals, testing::Each(testing::FloatNear(1, 1e-5f)));
  }
}

TEST(Weights, AreCheckedAsCloselyInBf16AndRefuseAWrongShape) {
  Dense<bf16> p;
  forward(p.in, p.result);
  std::vector<float> mass = poisoned(70);
  EXPECT_THAT([&] { weights(p.in, p.lse, bhqk(mass.data(), 1, 2, 1, 35)); },
              is_refused("the tensor of weights has shape"));
  EXPECT_THAT([&] { weights(p.in, {}, bhqk(mass.data(), 1, 1, 1, 70)); }, is_refused("lse"));
  const auto by_key = bhqk(mass.data(), 1, 1, 1, 70);
  weights(p.in, p.lse, by_key);
  EXPECT_TRUE(reference::check_weights(p.in, p.lse, by_key).ok());
  multiply(1.0001f, mass);
  EXPECT_FALSE(reference::check_weights(p.in, p.lse, by_key).ok());
}

TEST(Weights, OfAPagedCacheFollowItsPatternsAndItsRounding) {
  const std::vector<float> table = normals(Index{4} * 9, 3);
  const std::array<int, 6> lists{0, 3, 9, 5, 9, -1};
  for (const CacheType type : {CacheType::f32, CacheType::int4}) {
    Dense p({.queries = 2, .keys = 600});
    p.in.bias = Bias::relative(bhqk(table.data(), 1, 4, 1, 9), 8);
    const auto mask = BlockSparse(bhqk(lists.data(), 1, 1, 2, 3), {1, 64}) & Causal{};
    PagedCache cache(
        {.kv_heads = 2, .dim = 32, .v_dim = 16, .keys = type, .values = type, .max_tokens = 640});
    const std::array ids{cache.add_sequence()};
    cache.append(ids[0], p.in.k, p.in.v);
    const CacheInputs<float> step{.q = p.in.q, .sequences = ids, .bias = p.in.bias};
    cache.attend(step, p.result, mask);
    std::vector<float> all = poisoned(Index{4} * 2 * 600);
    const auto pairs = bhqk(all.data(), 1, 4, 2, 600);
    cache.weights(step, p.lse, pairs, mask);
    EXPECT_NEAR(std::accumulate(all.begin(), all.end(), 0.0), 8, 1e-5);
    if (type != CacheType::f32) continue;
    const Options options{.positions = Positions::bottom_right()};
    EXPECT_TRUE(reference::check_forward(p.in, p.result, mask, options).ok());
    EXPECT_TRUE(reference::check_weights(p.in, p.lse, pairs, mask, options).ok());
  }
}

}  // namespace
}  // namespace flashway::test
