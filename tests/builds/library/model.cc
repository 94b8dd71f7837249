#include <hwy/targets.h>

#include "check_attention.h"

// Kernels for one instruction set call nothing in Highway's library, whose link is under test too.
bool model_is_right() { return hwy::SupportedTargets() != 0 && attention_is_right(); }
