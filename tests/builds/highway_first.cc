// A file that uses Highway itself, before and after flashway, beside one with other -march flags.
#include <hwy/highway.h>

// After Highway.
#include <flashway/delta_rule.h>

#include "check_attention.h"

// After flashway: its guard has to work as if nothing had happened.
#include <hwy/print-inl.h>

HWY_BEFORE_NAMESPACE();
namespace {
float own_sum(float x) {
  namespace hn = hwy::HWY_NAMESPACE;
  const hn::ScalableTag<float> tag;
  const auto sum = hn::Add(hn::Set(tag, x), hn::Set(tag, x));
  hn::Print(tag, "sum", sum);
  return hn::GetLane(sum);
}
}  // namespace
HWY_AFTER_NAMESPACE();

static_assert(HWY_TARGET == HWY_STATIC_TARGET);

namespace {

/// One token from an empty state gives (q · k) v.
bool delta_rule_is_right() {
  const float q = 2, k = 3, v = 5;
  float out = 0;
  const auto one = [](auto* number) { return flashway::bshd(number, 1, 1, 1, 1); };
  flashway::delta_rule::forward({one(&q), one(&k), one(&v)}, {one(&out)});
  return out == 30;
}

}  // namespace

int main() {
  const bool is_right = attention_is_right() && delta_rule_is_right() && right_with_other_flags();
  return is_right && own_sum(1) == 2 ? 0 : 1;
}
