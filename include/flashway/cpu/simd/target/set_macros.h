// Sets Highway's macros for FLASHWAY_TARGET, or without that for the file's own flags. It is
// included many times, and so has no guard.

#undef HWY_TARGET
#ifdef FLASHWAY_TARGET
#define HWY_TARGET FLASHWAY_TARGET
#else
#define HWY_TARGET HWY_STATIC_TARGET
#endif

// NEON needs no attribute where the file's flags have SVE. Highway 1.4 would give it "+nosve" under
// g++ 12 and 13, and nothing that is compiled with those flags could then be inlined into it.
#pragma push_macro("HWY_DISABLE_ATTR")
#if HWY_TARGET == FLASHWAY_BASELINE && HWY_TARGET != HWY_STATIC_TARGET
#undef HWY_DISABLE_ATTR
#define HWY_DISABLE_ATTR
#endif

#ifdef FLASHWAY_DEFINES_OPERATIONS
#include <hwy/highway.h>
#else
#undef HWY_SET_MACROS_PER_TARGET
#include <hwy/ops/set_macros-inl.h>
#endif

#pragma pop_macro("HWY_DISABLE_ATTR")
