// Words that Qt and windows.h take for macros.
// NOLINTBEGIN
#define slots
#define signals public
#define emit
#define foreach(item, list) for (item : list)
#define forever for (;;)
#define near
#define far
#define small char
#define interface struct
// NOLINTEND

#include <flashway/delta_rule/reference.h>
#include <flashway/flashway.h>
#include <flashway/indexer.h>
#include <flashway/kv_cache.h>
#include <flashway/layer.h>
#include <flashway/paged_cache.h>
#include <flashway/reference.h>
#include <flashway/tune.h>
