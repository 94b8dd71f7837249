// Ends the code of an -inl.h file, and sets FLASHWAY_TARGET to the next target, if there is one.

HWY_AFTER_NAMESPACE();

#if FLASHWAY_ADDS(HWY_AVX2) && FLASHWAY_TARGET > HWY_AVX2
#undef FLASHWAY_TARGET
#define FLASHWAY_TARGET HWY_AVX2
#elif FLASHWAY_ADDS(HWY_AVX3) && FLASHWAY_TARGET > HWY_AVX3
#undef FLASHWAY_TARGET
#define FLASHWAY_TARGET HWY_AVX3
#else
#undef FLASHWAY_TARGET
#include "flashway/cpu/simd/target/set_macros.h"
#endif
