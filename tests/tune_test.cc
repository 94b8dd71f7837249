#include "flashway/tune.h"

#include "support/dense.h"

namespace flashway::test {
namespace {

TEST(Tune, ReturnsTheBestOfItsTable) {
  const Dense p;
  std::vector<double> progress;
  const Tuning found =
      tune(p.in, Causal{}, {},
           {.seconds = 0.3,
            .q_sizes = {1, 128, 256},
            .kv_sizes = {1, 64},
            .progress = [&](double spent, const BlockTiming&) { progress.push_back(spent); }});
  ASSERT_LE(found.timings.size(), 5U);  // 128 and 256 both cover the 70 queries.
  EXPECT_EQ(found.timings[0].blocks, BlockSizes{});
  const auto timing_of = [&](BlockSizes blocks) {
    return *std::ranges::find(found.timings, blocks, &BlockTiming::blocks);
  };
  for (const BlockTiming& timing : found.timings) {
    EXPECT_GT(timing.backward, 0);
    EXPECT_LE(timing_of(found.forward).forward, timing.forward);
    EXPECT_LE(timing_of(found.backward).backward, timing.backward);
  }
  EXPECT_GE(progress.size(), found.timings.size());
  EXPECT_TRUE(std::ranges::is_sorted(progress) && progress.back() <= 1);
}

TEST(Tune, LeadersAreAutoBlocksAndTheFastestOfEachPass) {
  std::vector<BlockTiming> timings{{{}, 9, 9}, {{}, 1, 8}, {{}, 8, 1}, {{}, 5, 5},
                                   {{}, 2, 2}, {{}, 3, 7}, {{}, 7, 3}};
  EXPECT_THAT(detail::leaders(timings), testing::ElementsAre(0, 1, 2, 4, 5, 6));
  for (BlockTiming& timing : timings) timing.backward = 0;
  EXPECT_THAT(detail::leaders(timings), testing::ElementsAre(0, 1, 4, 5));
}

TEST(Tune, OneOddTurnDoesNotCount) {
  detail::TurnHistory history;
  history.add({{8, 4}, 1, 90});
  history.add({{8, 4}, 6, 20});
  const BlockTiming timing = history.add({{8, 4}, 5, 21});
  EXPECT_EQ(timing.blocks, (BlockSizes{8, 4}));
  EXPECT_EQ(timing.forward, 5);
  EXPECT_EQ(timing.backward, 21);
}

TEST(Tune, WithoutTimeItOnlyTimesAutoBlocks) {
  const Dense p;
  EXPECT_EQ(tune(p.in, Full{}, {}, {.seconds = 0}).timings.size(), 1U);
}

TEST(Tune, RefusesWhatItCannotTime) {
  const Dense p;
  const Dense<bf16> halves;
  const Inputs<float, bf16> mixed{p.in.q, halves.in.k, halves.in.v};
  EXPECT_THAT([&] { tune(mixed); }, is_refused("set TuneOptions::backward to false"));
  EXPECT_EQ(tune(mixed, Full{}, {}, {.seconds = 0, .backward = false}).timings[0].backward, 0);
  EXPECT_THAT([&] { tune(p.in, Full{}, {}, {.seconds = NAN}); }, is_refused("seconds"));
  EXPECT_THAT([&] { tune(p.in, Full{}, {}, {.q_sizes = {0}}); }, is_refused("q_sizes"));
}

}  // namespace
}  // namespace flashway::test
