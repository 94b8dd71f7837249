// The one source file of flashway::compiled.
#include "flashway/cpu/definitions.h"
