// Hands Highway back as each_target-inl.h found it.

#undef HWY_TARGET
#define HWY_TARGET HWY_STATIC_TARGET
#include "flashway/cpu/revisit_target-inl.h"

#undef FLASHWAY_ADDS
#undef FLASHWAY_BASELINE
#undef FLASHWAY_BUILD
#undef FLASHWAY_WITHOUT_BF16
#undef FLASHWAY_ENTER_TARGET
#undef FLASHWAY_PER_TARGET
