// Makes Highway define its operations for the HWY_TARGET that was just set. Included once a target.

#ifdef HWY_TARGET_TOGGLE
#undef HWY_TARGET_TOGGLE
#else
#define HWY_TARGET_TOGGLE
#endif

#include <hwy/highway.h>
