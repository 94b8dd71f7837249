// Must fail the check of the layers.
#include "flashway/cpu/forward.h"
