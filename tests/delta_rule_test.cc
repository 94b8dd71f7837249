// The delta rule's kernels against its reference.
#include <gtest/gtest.h>

#include <cfenv>

#include "support/delta_problem.h"
#include "support/dense.h"
#include "support/random_problem.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

FLASHWAY_SUITE_ON_EACH_TARGET(DeltaRule);

template <class T>
std::string faults_of(Choices& choices, const DeltaSizes& sizes) {
  const DeltaProblem<T> problem(choices, sizes);
  problem.run();
  return problem.faults();
}

TEST_P(DeltaRule, EveryMixMatchesTheReference) {
  const std::uint64_t first_seed = std::hash<std::string>()(GetParam().name) % 1000000000;
  for (std::uint64_t seed = first_seed; seed < first_seed + case_count() / 2; ++seed) {
    Choices choices(seed);
    const auto check = choices.among<decltype(&faults_of<float>)>(
        {faults_of<float>, faults_of<float>, faults_of<bf16>, faults_of<f16>});
    EXPECT_EQ(check(choices, DeltaSizes::drawn(choices)), "") << "seed " << seed;
  }
}

TEST_P(DeltaRule, SequencesPastSeveralCheckpointsMatchTheReference) {
  Choices choices(1);
  for (const Index tokens : {512, 513, 1100}) {
    for (const Index gates : {0, 1, 20})
      EXPECT_EQ(faults_of<float>(choices, {.tokens = tokens, .dim = 20, .gates = gates}), "")
          << tokens;
  }
}

TEST_P(DeltaRule, AnyDecayFromNoneToTotalIsAccurate) {
  Choices choices(2);
  for (const Index gates : {1, 32}) {
    DeltaProblem<float> p(choices, {.gates = gates});
    for (Index flat = 0; flat < gates * 70 * 2; ++flat) {
      *p.g.address(0, flat / gates / 2, flat / gates % 2, flat % gates) = choices.among(
          {0.0f, 0.0f, 0.0f, -1e-8f, -0.5f, -20.0f, -88.0f, -1e4f, -3e38f, -INFINITY});
    }
    p.run();
    EXPECT_EQ(p.faults(), "") << gates << " gates";
  }
}

TEST_P(DeltaRule, ASlowDecayDoesNotDrift) {
  constexpr Index tokens = 16384, dim = 16;
  const std::vector<float> zeros(tokens * dim), state = normals(dim * dim, 1);
  const auto of_tokens = [](auto& numbers, Index width) {
    return bshd(numbers.data(), 1, tokens, 1, width);
  };
  const auto of_state = [](auto& numbers) { return bhsd(numbers.data(), 1, 1, dim, dim); };
  for (const float gate : {-3e-7f, -1e-6f, -1e-5f, -1e-4f}) {
    for (const Index gates : {Index{1}, dim}) {
      const std::vector<float> g(tokens * dim, gate);
      std::vector<float> out = zeros, last = state, d_first = state, want = state;
      multiply(static_cast<float>(std::exp(double{gate} * tokens)), want);
      const auto nothing = of_tokens(zeros, dim);
      const delta_rule::Inputs<float> in{
          nothing, nothing, nothing, of_tokens(g, gates), of_tokens(zeros, 1), of_state(state)};
      delta_rule::forward(in, {of_tokens(out, dim), of_state(last)});
      delta_rule::backward(
          in, {.out = nothing, .last_state = of_state(state), .first_state = of_state(d_first)});
      for (std::size_t i = 0; i < want.size(); ++i) {
        ASSERT_NEAR(last[i] / want[i], 1, gate > -1e-6f ? 5e-5 : 1.5e-5) << gate;
        ASSERT_NEAR(d_first[i] / want[i], 1, gate > -1e-6f ? 5e-5 : 1.5e-5) << gate;
      }
    }
  }
}

TEST_P(DeltaRule, KeepsItsStatedBoundsWhereErrorsAddUp) {
  constexpr Index tokens = 4096, dim = 16;
  const auto error_after = [](float gate, float beta, Index tokens_per_call) {
    std::vector<float> key = normals(dim, 1), state = normals(dim * dim, 2), want = state;
    std::vector<float> zeros(dim), out(tokens * dim);
    multiply(100, key);  // Beside it, normalising's epsilon does not count.
    const auto repeated = [&](const float* row, Index width) {
      return View<const float>(row, {1, tokens_per_call, 1, width}, {0, 0, 0, 1});
    };
    const auto view = bhsd(state.data(), 1, 1, dim, dim);
    for (Index first = 0; first < tokens; first += tokens_per_call) {
      delta_rule::forward(
          {repeated(key.data(), dim), repeated(key.data(), dim), repeated(zeros.data(), dim),
           repeated(&gate, 1), repeated(&beta, 1), view},
          {bshd(out.data(), 1, tokens_per_call, 1, dim), view}, {.normalise = true});
    }
    // An even number of reflections changes nothing.
    multiply(static_cast<float>(std::exp(double{gate} * tokens)), want);
    return relative_distance(state, want);
  };
  EXPECT_LT(error_after(-1e-6f, 0, 1), 1.2e-7 * tokens);
  EXPECT_LT(error_after(0, 2, 1), 4e-7 * tokens);
  EXPECT_LT(error_after(0, 2, tokens), 4e-7 * tokens);
}

TEST_P(DeltaRule, TheGradientOfAStrongGateKeepsItsOwnPrecision) {
  Choices choices(3);
  DeltaProblem<float> p(choices, {.group = 1});
  for (Index t = 0; t < 70; ++t) *p.g.address(0, t, 0, 0) = t % 7 == 3 ? -30.0f : -0.05f;
  p.run();
  ASSERT_EQ(p.faults(), "");
  for (Index t = 3; t < 70; t += 7)
    EXPECT_NEAR(*p.got.d.g.address(0, t, 0, 0) / *p.want.d.g.address(0, t, 0, 0), 1, 1e-3)
        << "token " << t;
}

TEST_P(DeltaRule, DecodingInPlaceContinuesAPrompt) {
  constexpr Index tokens = 45, dim = 32, v_dim = 48;
  Choices choices(4);
  const DeltaProblem<float> p(
      choices,
      {.tokens = tokens, .dim = dim, .v_dim = v_dim, .gates = dim, .has_first_state = false});
  for (const bool is_v_first : {false, true}) {
    p.run();
    std::vector<float> numbers(2 * dim * v_dim);
    const View<float> state(numbers.data(), {1, dim, 2, v_dim},
                            {0, is_v_first ? 1 : v_dim, dim * v_dim, is_v_first ? dim : 1});
    for (Index flat = 0; flat < tokens * 2 * v_dim; ++flat)
      *p.got.result.out.address(0, flat / v_dim / 2, flat / v_dim % 2, flat % v_dim) = NAN;
    Index first = 0;
    for (const Index count : {20, 1, 1, 2, 3, 4, 13, 1}) {
      const auto part = [&](const auto& view) { return view.slice_seq(first, count); };
      delta_rule::forward(
          {part(p.in.q), part(p.in.k), part(p.in.v), part(p.in.g), part(p.in.beta), state},
          {part(p.got.result.out), state}, p.options);
      first += count;
    }
    for (Index flat = 0; flat < std::ssize(numbers); ++flat) {
      const Index c = flat / v_dim % dim, head = flat / v_dim / dim, column = flat % v_dim;
      *p.got.result.last_state.address(0, c, head, column) = *state.address(0, c, head, column);
    }
    EXPECT_EQ(p.faults(), "") << is_v_first;
  }
}

TEST_P(DeltaRule, ANanReachesNoEarlierTokenAndNoOtherHead) {
  constexpr Index dim = 16, head = 40 * dim;
  std::vector q = normals(2 * head, 1), k = normals(2 * head, 2), v = normals(2 * head, 3);
  std::vector g(q.size(), -0.1f), clean = q, out = q;
  const auto view = [](std::vector<float>& values) { return bhsd(values.data(), 1, 2, 40, dim); };
  const delta_rule::Inputs<float> in{view(q), view(k), view(v), view(g)};
  delta_rule::forward(in, {view(clean)}, {.normalise = true});
  for (std::vector<float>* spoilt : {&k, &v, &g}) {
    const float kept = std::exchange(*view(*spoilt).address(0, 21, 0, 5), NAN);
    delta_rule::forward(in, {view(out)}, {.normalise = true});
    *view(*spoilt).address(0, 21, 0, 5) = kept;
    EXPECT_TRUE(std::equal(out.begin(), out.begin() + 21 * dim, clean.begin()));
    EXPECT_TRUE(std::equal(out.begin() + head, out.end(), clean.begin() + head));
    for (Index t = 21; t < 40; ++t) EXPECT_TRUE(std::isnan(*view(out).address(0, t, 0, 5))) << t;
  }
}

TEST(DeltaRuleBits, DependNeitherOnTheThreadsNorOnTheCallersRounding) {
  ThreadPool one(1), two(2), seven(7);
  Choices choices(5);
  for (const DeltaSizes& sizes : {DeltaSizes{.tokens = 600, .group = 1, .dim = 64, .v_dim = 150},
                                  DeltaSizes{.tokens = 400,
                                             .key_heads = 3,
                                             .dim = 64,
                                             .gates = 64,
                                             .form = DeltaSizes::Form::packed},
                                  DeltaSizes{.batch = 40, .tokens = 1, .dim = 128, .v_dim = 128}}) {
    DeltaProblem<float> p(choices, sizes);
    p.options.executor = &one;
    p.run();
    const std::vector alone = p.numbers();
    for (ThreadPool* pool : {&two, &seven}) {
      p.options.executor = pool;
      std::fesetround(FE_UPWARD);
      p.run();
      EXPECT_EQ(std::fegetround(), FE_UPWARD);
      std::fesetround(FE_TONEAREST);
      EXPECT_TRUE(same_bits(p.numbers(), alone)) << pool->threads() << " threads";
    }
  }
}

TEST(DeltaRuleMemory, BackwardKeepsNoStateForEachToken) {
  constexpr Index tokens = 8192, dim = 64;
  std::vector<float> x = normals(tokens * dim, 1), d_k = x;
  const View<float> view = bshd(x.data(), 1, tokens, 1, dim);
  Workspace workspace;
  delta_rule::backward({view, view, view}, {.out = view, .k = bshd(d_k.data(), 1, tokens, 1, dim)},
                       {.normalise = true, .workspace = &workspace});
  EXPECT_GT(workspace.bytes(), 0);
  EXPECT_LT(workspace.bytes(), tokens * dim * dim * 4 / 50);
}

}  // namespace
}  // namespace flashway::test
