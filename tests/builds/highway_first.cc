// A file that uses Highway itself, before and after flashway, beside one with other -march flags.
#include <hwy/highway.h>

// After Highway.
#include "check_attention.h"

// After flashway: its guard has to work as if nothing had happened.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace {
float own_exp(float x) {
  namespace hn = hwy::HWY_NAMESPACE;
  const hn::ScalableTag<float> tag;
  return hn::GetLane(hn::Exp(tag, hn::Set(tag, x)));
}
}  // namespace
HWY_AFTER_NAMESPACE();

static_assert(HWY_TARGET == HWY_STATIC_TARGET);

int main() {
  return attention_is_right() && right_with_other_flags() &&
                 std::abs(own_exp(1) - std::exp(1.0f)) < 1e-5f
             ? 0
             : 1;
}
