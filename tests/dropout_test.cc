// The generator's statistics. Each bound is five standard deviations, and the seeds are fixed.
#include "flashway/dropout.h"

#include <gtest/gtest.h>

#include <cmath>

namespace flashway {
namespace {

constexpr Index side = 512;

template <class Event>
void expect_frequency(double probability, const Event& event) {
  double count = 0;
  for (Index query = 0; query < side; ++query) {
    for (Index key = 0; key < side; ++key) count += event(query, key) ? 1 : 0;
  }
  EXPECT_NEAR(count / (side * side), probability,
              5 * std::sqrt(probability * (1 - probability)) / side);
}

TEST(Dropout, DropsAtItsRate) {
  for (const float rate : {0.0f, 0.001f, 0.1f, 0.5f, 0.9f}) {
    expect_frequency(rate, [&](Index i, Index j) { return !Dropout{rate, 3}.keeps(0, 0, i, j); });
  }
}

TEST(Dropout, IsIndependentAcrossEveryArgument) {
  for (const float rate : {0.1f, 0.5f}) {
    const Dropout dropout{rate, 0};
    const auto expect_independent = [&](const auto& other) {
      expect_frequency(rate * rate, [&](Index i, Index j) {
        return !dropout.keeps(0, 0, i, j) && !other(i, j);
      });
    };
    for (const Index step : {Index{1}, Index{2}, Index{64}, Index{1} << 32}) {
      const Dropout reseeded{rate, static_cast<std::uint64_t>(step)};
      expect_independent([&](Index i, Index j) { return reseeded.keeps(0, 0, i, j); });
      expect_independent([&](Index i, Index j) { return dropout.keeps(step, 0, i, j); });
      expect_independent([&](Index i, Index j) { return dropout.keeps(0, step, i, j); });
      expect_independent([&](Index i, Index j) { return dropout.keeps(0, 0, i + step, j); });
      expect_independent([&](Index i, Index j) { return dropout.keeps(0, 0, i, j + step); });
      expect_independent([&](Index i, Index j) { return dropout.keeps(0, 0, i + step, j + step); });
    }
  }
}

// A generator that only XORed a row's bits with a column's would make every square's parity even.
TEST(Dropout, HasNoRowTimesColumnStructure) {
  const Dropout dropout{0.5f, 9};
  expect_frequency(0.5, [&](Index i, Index j) {
    const auto differ = [&](Index row) {
      return dropout.keeps(0, 0, row, 2 * j) != dropout.keeps(0, 0, row, 2 * j + 1);
    };
    return differ(2 * i) != differ(2 * i + 1);
  });
}

}  // namespace
}  // namespace flashway
