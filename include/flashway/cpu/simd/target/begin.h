// Begins the code of an -inl.h file, which is compiled once for each target.
//
// Such a file is included like any other header. It includes what it uses, then this file, and
// after its code end.h. While that leaves FLASHWAY_TARGET defined, it includes itself again.

#include "flashway/cpu/simd/target/highway.h"

#ifndef FLASHWAY_TARGET
#define FLASHWAY_TARGET FLASHWAY_BASELINE
#endif
#include "flashway/cpu/simd/target/set_macros.h"

HWY_BEFORE_NAMESPACE();
