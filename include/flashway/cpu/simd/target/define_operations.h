// Has Highway define its operations for FLASHWAY_TARGET. It is included once for each target.

#ifdef HWY_TARGET_TOGGLE
#undef HWY_TARGET_TOGGLE
#else
#define HWY_TARGET_TOGGLE
#endif

#define FLASHWAY_DEFINES_OPERATIONS
#include "flashway/cpu/simd/target/set_macros.h"
#undef FLASHWAY_DEFINES_OPERATIONS
#undef FLASHWAY_TARGET
