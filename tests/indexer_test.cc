// The indexer, against its reference and against cases that are worked out by hand.
#include "flashway/indexer.h"

#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <set>

#include "flashway/reference.h"
#include "support/indexer_problem.h"
#include "support/targets.h"
#include "support/team.h"

namespace flashway::test {
namespace {

FLASHWAY_SUITE_ON_EACH_TARGET(Indexer);

/// One query with one head of one channel, so that each score is `weight` · max(its key, 0).
struct OneChannel {
  std::vector<float> keys;
  float weight = 1;
  float query = 1;

  IndexerInputs<> inputs() const {
    return {bshd(&query, 1, 1, 1, 1), bshd(keys.data(), 1, std::ssize(keys), 1, 1),
            bshd(&weight, 1, 1, 1, 1)};
  }

  void expect_top(const std::vector<std::int32_t>& expected, const AnyMask& mask = {}) const {
    std::vector<std::int32_t> list(expected.size(), -7), naive = list;
    const IndexerOptions options{Positions::bottom_right()};
    top_keys(inputs(), bhqk(list.data(), 1, 1, 1, std::ssize(list)), mask, options);
    reference::top_keys(inputs(), bhqk(naive.data(), 1, 1, 1, std::ssize(list)), mask, options);
    EXPECT_EQ(list, expected);
    EXPECT_EQ(naive, expected);
  }
};

/// Normal numbers in contiguous tensors.
struct PlainIndexer {
  PlainIndexer(Index queries, Index keys, Index heads, Index dim, Index count)
      : q(to_size(queries * heads * dim)),
        k(to_size(keys * dim)),
        weights(to_size(queries * heads)),
        chosen(to_size(queries * count), -7),
        in{bshd(q.data(), 1, queries, heads, dim), bshd(k.data(), 1, keys, 1, dim),
           bshd(weights.data(), 1, queries, heads, 1)},
        lists(bhqk(chosen.data(), 1, 1, queries, count)) {
    Choices choices(1);
    for (std::vector<float>* numbers : {&q, &k, &weights})
      std::ranges::generate(*numbers, [&] { return choices.normal(); });
  }

  std::vector<float> q, k, weights;
  std::vector<std::int32_t> chosen;
  IndexerInputs<> in;
  PairView<std::int32_t> lists;
};

/// Claims many threads, and runs their jobs on the caller's.
struct CountingJobs final : Executor {
  int threads() const override { return 16; }
  bool is_awake() const override { return true; }
  void run(int count, const std::function<void(int)>& job) override {
    jobs = count;
    for (int number = count; number-- > 0;) job(number);
  }

  int jobs = 0;
};

TEST_P(Indexer, RandomMixesAgreeWithTheReference) {
  for (std::uint64_t seed = 0; seed < case_count() / 4; ++seed) {
    Choices choices(seed * 64 +
                    static_cast<unsigned>(std::countr_zero(to_size(GetParam().allowed))));
    IndexerProblem problem(choices);
    CountingJobs many;
    ASSERT_EQ(problem.faults(&many), "") << "seed " << seed << ", " << problem.mask.name;
  }
}

TEST_P(Indexer, ScoresFollowTheFormula) {
  const std::vector<float> q{1, 2, -1, 1}, k{3, 1, 0, 2, -4, 1}, weights{2, -0.5f};
  const IndexerInputs<> in{bshd(q.data(), 1, 1, 2, 2), bshd(k.data(), 1, 3, 1, 2),
                           bshd(weights.data(), 1, 1, 2, 1)};
  std::vector<float> scores(3), naive(3);
  key_scores(in, bhqk(scores.data(), 1, 1, 1, 3));
  reference::key_scores(in, bhqk(naive.data(), 1, 1, 1, 3));
  EXPECT_THAT(scores, testing::ElementsAre(2 * 5, 2 * 4 - 0.5f * 2, -0.5f * 5));
  EXPECT_EQ(naive, scores);
}

TEST_P(Indexer, TheLowerIndexWinsATie) {
  OneChannel{{1, 2, 1, 2, 1}}.expect_top({0, 1, 3});
  OneChannel{{-1, -5, 0, 3}}.expect_top({0, 1, 3});
  OneChannel many{std::vector<float>(1000, 1)};
  many.keys[700] = 2;
  many.expect_top({0, 1, 2, 700});

  std::int32_t best = -7;  // In floats, the first score underflows to -0.
  top_keys(OneChannel{{1e-30f, 0, 1}, -1e-30f}.inputs(), bhqk(&best, 1, 1, 1, 1));
  EXPECT_EQ(best, 0);
}

TEST_P(Indexer, NanRanksHighestAndMinusInfinityStillCounts) {
  const float nan = std::nanf(""), inf = INFINITY;
  OneChannel{{5, nan, inf, -nan, 7}}.expect_top({1, 3});
  OneChannel{{5, -nan, inf, nan, 7}}.expect_top({1});
  OneChannel{{5, nan, inf, 7}}.expect_top({1, 2});
  OneChannel{{inf, 1, inf}, -1}.expect_top({0, 1, 2, -1});
  OneChannel{{nan, 1, 3, 2}}.expect_top({2, 3}, Window::causal(3));
  OneChannel{{1, 3, 2}, 1, nan}.expect_top({0, 1});
}

TEST_P(Indexer, ChoosesFromScoresThatOnlyRiseOrFall) {
  OneChannel ramp{std::vector<float>(3000)};
  std::iota(ramp.keys.begin(), ramp.keys.end(), 1.0f);
  std::vector<std::int32_t> expected(100);
  std::iota(expected.begin(), expected.end(), 2900);
  ramp.expect_top(expected);
  ramp.weight = -1;
  std::iota(expected.begin(), expected.end(), 0);
  ramp.expect_top(expected);
}

TEST_P(Indexer, OneQueryUsesAllThreadsAndGetsTheSameList) {
  PlainIndexer p(1, 8000, 32, 32, 300);
  // Each key comes many times, so the ties reach across the splits.
  constexpr auto period = std::size_t{70} * 32;
  for (std::size_t i = period; i < p.k.size(); ++i) p.k[i] = p.k[i - period];
  reference::top_keys(p.in, p.lists);
  const std::vector<std::int32_t> expected = p.chosen;
  const auto expect_the_same_on = [&](Executor& executor) {
    std::ranges::fill(p.chosen, -7);
    top_keys(p.in, p.lists, Full(), {.executor = &executor});
    EXPECT_EQ(p.chosen, expected);
  };
  CountingJobs many;
  expect_the_same_on(many);
  EXPECT_EQ(many.jobs, many.threads());
  ThreadPool pool(2);
  expect_the_same_on(pool);
  on_each_member(3, [&](const TeamMember& member) { run_on_team(member, expect_the_same_on); });
}

TEST(IndexerCall, APackedSequenceGetsTheBitsThatItGetsAlone) {
  PlainIndexer p(40, 300, 7, 20, 1);
  const std::vector<std::int32_t> q_starts{0, 13, 40}, kv_starts{0, 101, 300};
  const IndexerOptions options{Positions::bottom_right()};
  std::vector<float> packed(std::size_t{40} * 300), alone(std::size_t{27} * 199);
  key_scores({p.in.q.slice_seq(13, 27), p.in.k.slice_seq(101, 199), p.in.weights.slice_seq(13, 27)},
             bhqk(alone.data(), 1, 1, 27, 199), Causal(), options);
  p.in.lengths = Lengths::packed(q_starts, kv_starts);
  key_scores(p.in, bhqk(packed.data(), 1, 1, 40, 300), Causal(), options);
  for (std::size_t i = 0; i < alone.size(); ++i)
    ASSERT_EQ(packed[(13 + i / 199) * 300 + 101 + i % 199], alone[i]);
}

TEST(IndexerCall, ScratchDoesNotGrowWithTheKeys) {
  const auto bytes_for = [](Index keys) {
    const PlainIndexer p(128, keys, 2, 4, 32);
    Workspace workspace;
    ThreadPool one(1);
    top_keys(p.in, p.lists, Full(), {.executor = &one, .workspace = &workspace});
    return workspace.bytes();
  };
  EXPECT_GT(bytes_for(500), 0);
  EXPECT_EQ(bytes_for(50000), bytes_for(500));
}

TEST(IndexerCall, ReadsKeysOfACallersFormatButNotThoseOfHiddenTiles) {
  constexpr Index keys = 640, dim = 3;
  static std::set<Index> tiles_read;
  static std::array<std::int8_t, keys * dim> codes;
  PlainIndexer p(2, keys, 4, dim, 20);
  for (std::size_t i = 0; i < codes.size(); ++i)
    p.k[i] = codes[i] = static_cast<std::int8_t>(20 * p.k[i]);
  const auto mask = Window::causal(300) | Prefix{10};
  detail::IndexerCall call = detail::describe(p.in, mask, {Positions::bottom_right()});
  std::vector<float> added(keys);
  std::fill_n(added.begin() + Index{7} * 64, 64, -INFINITY);
  call.additive_mask = detail::erase(bhqk(added.data(), 1, 1, 1, keys));
  const auto erased = detail::erase_mask(mask, detail::validate(call, p.lists));
  detail::NaiveIndexer(call, erased).top_keys(p.lists);
  const std::vector<std::int32_t> expected = p.chosen;

  std::ranges::fill(p.chosen, -7);
  tiles_read.clear();
  call.k.data = reinterpret_cast<std::byte*>(codes.data());
  call.widen_key = [](const void* key, float* numbers, Index count) {
    tiles_read.insert((static_cast<const std::int8_t*>(key) - codes.data()) / dim / 64);
    std::copy_n(static_cast<const std::int8_t*>(key), count, numbers);
  };
  detail::validate(call, p.lists);
  detail::run_top_keys(call, p.lists, erased);
  EXPECT_EQ(p.chosen, expected);
  EXPECT_THAT(tiles_read, testing::ElementsAre(0, 5, 6, 8, 9));
}

TEST(IndexerCall, AMasksExceptionReachesTheCaller) {
  const PlainIndexer p(4, 4000, 16, 16, 5);
  CountingJobs many;
  const Predicate throwing([](Index, Index, Index, Index key) {
    return key == 3000 ? throw std::domain_error("mask") : true;
  });
  EXPECT_THROW(top_keys(p.in, p.lists, throwing, {Positions::top_left(), &many}),
               std::domain_error);
}

TEST(IndexerCall, RefusesBadArgumentsBeforeWriting) {
  PlainIndexer p(4, 64, 2, 8, 3);
  const auto refused = [&](const char* words, const auto& in, const PairView<std::int32_t>& lists,
                           const AnyMask& mask = {}) {
    EXPECT_THAT([&] { top_keys(in, lists, mask); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(words)));
    EXPECT_THAT(p.chosen, testing::Each(-7));
  };
  using In = IndexerInputs<>;
  const auto [q, k, weights, all] = p.in;
  const std::vector<Index> too_long{65};
  const std::vector<q8_0> blocks(64);
  refused("k has shape", In{q, bshd(p.k.data(), 1, 32, 2, 8), weights}, p.lists);
  refused("k has shape", In{q, k.slice_dim(0, 4), weights}, p.lists);
  refused("head size 0", In{q.slice_dim(0, 0), k.slice_dim(0, 0), weights}, p.lists);
  refused("0 heads", In{q.slice_heads(0, 0), k, weights.slice_heads(0, 0)}, p.lists);
  refused("weights has shape", In{q, k, weights.slice_heads(0, 1)}, p.lists);
  refused("weights has shape", In{q, k}, p.lists);
  refused("a multiple of 32",
          IndexerInputs<float, q8_0>{q, {blocks.data(), {1, 64, 1, 8}, {0, 1, 0, 1}}, weights},
          p.lists);
  refused("Lengths gives", In{q, k, weights, Lengths::padded({}, too_long)}, p.lists);
  refused("positions", p.in, p.lists, Causal());
  refused("PerHead", p.in, p.lists, PerHead(std::vector<AnyMask>(2)));
  refused("lists has shape", p.in, bhqk(p.chosen.data(), 1, 2, 2, 3));
  refused("overlap itself", p.in, {p.chosen.data(), {1, 1, 4, 3}, {0, 0, 0, 1}});
  refused("null pointer", p.in, bhqk(static_cast<std::int32_t*>(nullptr), 1, 1, 4, 3));
  EXPECT_THAT([&] { key_scores(p.in, bhqk(p.k.data(), 1, 1, 4, 63)); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("scores has shape")));
  EXPECT_THAT([&] { key_scores(p.in, bhqk(p.k.data(), 1, 1, 4, 64)); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("same address as k")));
}

}  // namespace
}  // namespace flashway::test
