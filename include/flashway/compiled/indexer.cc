// The indexer's part of flashway::compiled and flashway::kernels. Only its callers link it.
#include "flashway/indexer/definitions.h"
