// Runs a test on each instruction set that this build has and this machine can run.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "flashway/attention.h"
#include "flashway/cpu/simd/kernels.h"
#include "flashway/cpu/simd/targets.h"

namespace flashway::test {

struct Target {
  std::string name;
  std::int64_t allowed;
  bool bf16_product = false;

  friend std::ostream& operator<<(std::ostream& stream, const Target& target) {
    return stream << target.name;
  }
};

/// How this instruction set rounds the weights of many queries, under a precision.
inline detail::Rounding rounding_under(Precision precision) {
  detail::Call call{};
  call.q.shape.heads = call.k.shape.heads = 1;
  call.options.precision = precision;
  return detail::forward_arithmetic(call, {.queries = {.count = 64}}).weights;
}

inline bool multiplies_in_bf16() {
  return rounding_under(Precision::bf16) == detail::Rounding::bf16;
}
inline bool multiplies_in_int16() {
  return rounding_under(Precision::int16) == detail::Rounding::int16;
}
inline bool multiplies_in_int8() {
  return rounding_under(Precision::int8) == detail::Rounding::int8;
}

inline std::vector<Target> runnable_targets() {
  std::vector<Target> targets;
  std::string last;
  // Forbidding Highway's bits from the best upward leaves each target in turn the best.
  for (int worst = 0; worst < 63; ++worst) {
    detail::allowed_targets = -(std::int64_t{1} << worst);
    if (std::exchange(last, active_target()) == active_target()) continue;
    targets.push_back({active_target(), detail::allowed_targets});
    const bool by_itself = multiplies_in_bf16();
    detail::insists_on_bf16_product = true;
    if (!by_itself && multiplies_in_bf16()) {
      targets.push_back({targets.back().name + "_bf16", detail::allowed_targets, true});
    }
    detail::insists_on_bf16_product = false;
  }
  detail::allowed_targets = -1;
  return targets;
}

class OnEachTarget : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    detail::allowed_targets = GetParam().allowed;
    detail::insists_on_bf16_product = GetParam().bf16_product;
    ASSERT_TRUE(GetParam().name.starts_with(active_target()));
  }
  void TearDown() override {
    detail::allowed_targets = -1;
    detail::insists_on_bf16_product = false;
  }
};

}  // namespace flashway::test

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define FLASHWAY_SUITE_ON_EACH_TARGET(suite)                                                 \
  using suite = flashway::test::OnEachTarget;                                                \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::ValuesIn(flashway::test::runnable_targets()), \
                           testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)
