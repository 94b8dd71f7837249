// Runs a test on each instruction set that this build has and this machine can run.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "flashway/attention.h"
#include "flashway/simd/targets.h"

namespace flashway::test {

struct Target {
  std::string name;
  std::int64_t allowed;

  friend std::ostream& operator<<(std::ostream& stream, const Target& target) {
    return stream << target.name;
  }
};

inline std::vector<Target> runnable_targets() {
  std::vector<Target> targets;
  // Forbidding Highway's bits from the best upward leaves each target in turn the best.
  for (int worst = 0; worst < 63; ++worst) {
    detail::allowed_targets = -(std::int64_t{1} << worst);
    if (targets.empty() || targets.back().name != active_target()) {
      targets.push_back({active_target(), detail::allowed_targets});
    }
  }
  detail::allowed_targets = -1;
  return targets;
}

class OnEachTarget : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    detail::allowed_targets = GetParam().allowed;
    ASSERT_EQ(active_target(), GetParam().name);
  }
  void TearDown() override { detail::allowed_targets = -1; }
};

}  // namespace flashway::test

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define FLASHWAY_SUITE_ON_EACH_TARGET(suite)                                                 \
  using suite = flashway::test::OnEachTarget;                                                \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::ValuesIn(flashway::test::runnable_targets()), \
                           testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)
