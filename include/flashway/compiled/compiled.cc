// The one source file of flashway::compiled.
#include "flashway/cpu/definitions.h"
#include "flashway/cpu/page_definitions.h"
