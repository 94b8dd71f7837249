// The delta rule's reference against its definition, and the calls that are refused.
#include "support/delta_problem.h"
#include "support/dense.h"

namespace flashway::test {
namespace {

TEST(DeltaReference, GivesAnExampleWorkedByHand) {
  // S = 8 decays to 4, and takes ½ · 2 · (10 − 8) = 2. Then 6 decays to 3, and takes 1 · (7 − 3).
  const std::vector<float> q{1, 3}, k{2, 1}, v{10, 7}, beta{0.5f, 1}, g(2, std::log(0.5f));
  std::vector<float> out(2), state{8};
  const auto column = [](auto& values) { return bshd(values.data(), 1, std::ssize(values), 1, 1); };
  delta_rule::reference::forward<float>(
      {column(q), column(k), column(v), column(g), column(beta), column(state)},
      {column(out), column(state)}, {.scale = 2});
  EXPECT_THAT(out, testing::Pointwise(testing::FloatEq(), {12.0f, 42.0f}));
  EXPECT_FLOAT_EQ(state[0], 7);
}

TEST(DeltaReference, HasTheGradientsOfItsFiniteDifferences) {
  using Head = detail::NaiveDeltaHead;
  Choices choices(1);
  const auto table = [&](std::size_t rows, std::size_t columns, double mean) {
    Head::Table numbers(rows, Head::Row(columns));
    for (Head::Row& row : numbers)
      std::ranges::generate(row, [&] { return mean + 0.3 * choices.normal(); });
    return numbers;
  };
  for (const bool normalises : {false, true}) {
    Head head{{table(6, 3, 0.2), table(6, 3, 0.2), table(6, 4, 1), table(6, 3, -0.5),
               table(6, 1, 0.6), table(3, 4, 0)},
              0.7,
              normalises};
    const Head::Table d_out = table(6, 4, 0.5), d_last = table(3, 4, 0.5);
    const auto loss = [&] {
      Head::Table last;
      const Head::Table out = head.forward(last);
      double sum = 0;
      for (std::size_t i = 0; i < 24; ++i) sum += out[i / 4][i % 4] * d_out[i / 4][i % 4];
      for (std::size_t i = 0; i < 12; ++i) sum += last[i / 4][i % 4] * d_last[i / 4][i % 4];
      return sum;
    };
    const Head::Operands d = head.backward(d_out, d_last);
    using Operands = Head::Operands;
    for (const auto input : {&Operands::q, &Operands::k, &Operands::v, &Operands::g,
                             &Operands::beta, &Operands::first_state}) {
      for (std::size_t row = 0; row < (d.*input).size(); ++row) {
        for (std::size_t c = 0; c < (d.*input)[row].size(); ++c) {
          double& number = (head.in.*input)[row][c];
          number += 1e-6;
          const double above = loss();
          number -= 2e-6;
          EXPECT_NEAR((above - loss()) / 2e-6, (d.*input)[row][c], 1e-7);
          number += 1e-6;
        }
      }
    }
  }
}

TEST(DeltaReference, ShowsAScaleThatIsOneThousandthOff) {
  Choices choices(2);
  DeltaProblem<float> p(choices, {});
  p.got.d.last_state = p.want.d.last_state = {};
  for (Index head = 0; head < 2; ++head)
    *p.g.address(0, 0, head, 0) = 0;  // The first state counts.
  p.options.scale = 1.001f;
  p.run();
  p.options.scale = 1;
  for (const char* name : {"out", "dQ", "dK", "dV", "dG", "dBeta", "dState"})
    EXPECT_THAT(p.faults(), testing::HasSubstr(name));
}

TEST(DeltaRefusals, NameTheArgumentAndWriteNothing) {
  std::vector<float> x(std::size_t{6} * 4 * 8, 0.1f), written(x.size(), 7);
  const auto view = [&](Index tokens, Index heads, Index dim) {
    return bshd(x.data(), 1, tokens, heads, dim);
  };
  const View<float> out = bshd(written.data(), 1, 6, 4, 8);
  const delta_rule::Inputs<float> good{view(6, 2, 4), view(6, 2, 4), view(6, 4, 8)};
  const auto expect = [&](const char* words, const auto& spoil) {
    delta_rule::Inputs<float> in = good;
    spoil(in);
    EXPECT_THAT([&] { delta_rule::forward(in, {out}); }, is_refused(words));
    EXPECT_THAT([&] { delta_rule::backward(in, {.out = good.v, .v = out}); }, is_refused(words));
  };
  const std::vector<int> too_long{7}, falling{0, 4, 3};
  expect("k's to divide v's", [&](auto& in) { in.q = in.k = view(6, 3, 4); });
  expect("q has shape", [&](auto& in) { in.q = view(6, 2, 5); });
  expect("k has shape", [&](auto& in) { in.k = view(5, 2, 4); });
  expect("k has head size 0", [&](auto& in) { in.q = in.k = view(6, 2, 0); });
  expect("g has shape", [&](auto& in) { in.g = view(6, 4, 8); });
  expect("g has shape", [&](auto& in) { in.g = view(6, 2, 1); });
  expect("beta has shape", [&](auto& in) { in.beta = view(6, 4, 8); });
  expect("first state has shape", [&](auto& in) { in.first_state = view(8, 4, 4); });
  expect("from 0 to 7", [&](auto& in) { in.lengths = delta_rule::Lengths::padded(too_long); });
  expect("has 3 entries", [&](auto& in) { in.lengths = delta_rule::Lengths::padded(falling); });
  expect("from 4 to 3", [&](auto& in) { in.lengths = delta_rule::Lengths::packed(falling); });
  expect("one more start", [&](auto& in) { in.lengths = delta_rule::Lengths::packed({}); });
  expect("same address as v", [&](auto& in) { in.v = out; });
  EXPECT_THAT([&] { delta_rule::forward(good, {out}, {.scale = NAN}); }, is_refused("scale"));
  EXPECT_THAT([&] { delta_rule::backward(good, {.v = out}); }, is_refused("gradient of out"));
  EXPECT_THAT([&] { delta_rule::backward(good, {.out = good.v, .g = out}); },
              is_refused("that input was left out"));
  EXPECT_THAT(written, testing::Each(7));
}

}  // namespace
}  // namespace flashway::test
