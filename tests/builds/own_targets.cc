// A file with its own foreach_target.h. With flashway::compiled the two do not meet, in either
// order.
#ifdef FLASHWAY_COMES_FIRST
#include "check_attention.h"
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "own_targets.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "check_attention.h"

namespace HWY_NAMESPACE {
namespace {
std::int64_t own_target() { return HWY_TARGET; }
}  // namespace
}  // namespace HWY_NAMESPACE

#if HWY_ONCE
HWY_EXPORT(own_target);

int main() {
  const std::int64_t runnable = hwy::SupportedTargets() & HWY_TARGETS;
  return HWY_DYNAMIC_DISPATCH(own_target)() == (runnable & -runnable) && attention_is_right() ? 0
                                                                                              : 1;
}
#endif
