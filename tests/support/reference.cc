// The one build of the reference that the tests share.
#include "flashway/reference/definitions.h"
