// Random mixes of everything against the reference. Each tensor touches a guard page, and holds NaN
// wherever the call has no business. FLASHWAY_TEST_CASES sets the cases for each instruction set.
#include <gtest/gtest.h>

#include <string>

#include "support/dense.h"
#include "support/hostile_call.h"
#include "support/random_problem.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

FLASHWAY_SUITE_ON_EACH_TARGET(Property);

void expect_mix_right(std::uint64_t seed, const ProblemSizes& sizes) {
  Choices choices(seed);
  const auto problem = draw_problem(choices, sizes);
  problem->run(nullptr);
  EXPECT_EQ(problem->faults(), "") << "seed " << seed << ": " << problem->description();
}

void expect_right(std::uint64_t cases, const ProblemSizes& sizes) {
  std::uint64_t first_seed = 0;  // Each instruction set gets cases of its own.
  for (const char letter : Property::GetParam().name) {
    first_seed += std::uint64_t{1000000} * static_cast<unsigned char>(letter);
  }
  for (std::uint64_t seed = first_seed; seed < first_seed + cases; ++seed)
    expect_mix_right(seed, sizes);
}

TEST_P(Property, EveryMixMatchesTheReference) { expect_right(case_count(), {}); }

TEST_P(Property, WideHeadsMatchTheReference) {
  expect_right(case_count() / 10, {.longest = 70, .widest = 300});
}

constexpr ProblemSizes scattered{.shortest = 260, .longest = 330, .widest = 48, .scattered = true};

TEST_P(Property, GatheredKeysMatchTheReference) { expect_right(case_count() / 25, scattered); }

TEST(HostileCalls, AreRefusedOrRight) {
  std::mt19937 generator(1);
  std::uint64_t refused = 0;
  const std::uint64_t cases = 5 * case_count();
  for (std::uint64_t number = 0; number < cases; ++number) {
    std::vector<std::uint8_t> bytes(400);
    for (std::uint8_t& byte : bytes) byte = static_cast<std::uint8_t>(generator());
    const Verdict verdict = try_hostile_call(bytes);
    EXPECT_EQ(verdict.faults, "") << "case " << number;
    refused += verdict.refused ? 1 : 0;
  }
  EXPECT_GT(refused, cases / 20);
  EXPECT_LT(refused, cases / 2);
}

TEST(Determinism, TheBitsDoNotDependOnTheThreads) {
  ThreadPool one(1);
  ThreadPool two(2);
  ThreadPool three(3);
  ThreadPool eight(8);
  for (std::uint64_t seed = 0; seed < case_count() / 4; ++seed) {
    Choices choices(seed);
    const auto problem =
        draw_problem(choices, {.shortest = 400, .longest = 700, .scattered = seed % 4 == 3});
    problem->run(&one);
    const std::vector<std::byte> alone = problem->result_bytes();
    for (ThreadPool* pool : {&two, &three, &eight}) {
      problem->run(pool);
      EXPECT_TRUE(problem->result_bytes() == alone)
          << pool->threads() << " threads, seed " << seed << ": " << problem->description();
    }
  }
}

TEST(Determinism, NorWhereAChunkSplitsItsWindow) {
  Dense p({.queries = 256, .keys = 16384, .heads = 1, .kv_heads = 1});
  const auto on = [&](int threads) {
    ThreadPool pool(threads);
    forward(p.in, p.result, Window::causal(4096),
            {.positions = Positions::bottom_right(), .executor = &pool});
    return p.out;
  };
  EXPECT_TRUE(same_bits(on(1), on(4)));
}

TEST(Determinism, NorWhereManyWindowsShareABias) {
  Dense p({.batch = 777, .queries = 25, .keys = 25, .heads = 3, .kv_heads = 3, .dim = 16});
  const std::vector<float> bias = normals(Index{3} * 25 * 25, 9);
  std::vector<float> d_bias = bias;
  p.in.bias = bhqk(bias.data(), 1, 3, 25, 25);
  p.d.bias = bhqk(d_bias.data(), 1, 3, 25, 25);
  ThreadPool one(1);
  ASSERT_TRUE(p.is_right(Full{}, {.executor = &one}));
  const std::vector<float> alone = d_bias;
  for (const int threads : {2, 64}) {
    ThreadPool pool(threads);
    p.run(Full{}, {.executor = &pool});
    EXPECT_TRUE(same_bits(d_bias, alone)) << threads;
  }
}

TEST(Determinism, NorWhereBackwardsTasksShrinkForManyThreads) {
  Dense<bf16> p({.queries = 1100, .keys = 1100, .heads = 12, .kv_heads = 2});
  ThreadPool one(1);
  p.run(Causal{}, {.executor = &one});
  const std::array alone{p.d_q, p.d_k, p.d_v};
  for (const int threads : {2, 5, 64}) {
    ThreadPool pool(threads);
    p.run(Causal{}, {.executor = &pool});
    EXPECT_TRUE(same_bits(p.d_q, alone[0]) && same_bits(p.d_k, alone[1]) &&
                same_bits(p.d_v, alone[2]))
        << threads;
  }
}

}  // namespace
}  // namespace flashway::test
