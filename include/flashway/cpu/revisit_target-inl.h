// Sets Highway's macros for a HWY_TARGET whose operations it has defined already.

#undef HWY_SET_MACROS_PER_TARGET
#include <hwy/ops/set_macros-inl.h>
