// A file that uses Highway itself, before and after flashway, beside one with other -march flags.
#include <hwy/highway.h>

// After Highway.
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

int main() { return attention_is_right() && right_with_other_flags() && own_sum(1) == 2 ? 0 : 1; }
