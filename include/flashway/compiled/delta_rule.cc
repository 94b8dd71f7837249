// The delta rule's part of flashway::compiled and flashway::kernels. Only its callers link it.
#include "flashway/delta_rule/definitions.h"
