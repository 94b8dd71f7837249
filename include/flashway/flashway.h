// Flash attention for CPUs: the calls, their arguments and every mask.
// delta_rule.h, eigen.h, indexer.h, kv_cache.h, layer.h, mpi.h, paged_cache.h, reference.h and
// tune.h are included on their own.
#pragma once

#include "flashway/error.h"

// Before C++20, error.h has said all that helps.
#if __cplusplus >= 202002L
#include "flashway/attention.h"
#include "flashway/executor.h"
#include "flashway/mask/any_mask.h"
#include "flashway/mask/block_sparse.h"
#include "flashway/mask/causal.h"
#include "flashway/mask/chunked.h"
#include "flashway/mask/dense_mask.h"
#include "flashway/mask/full.h"
#include "flashway/mask/neighborhood.h"
#include "flashway/mask/operators.h"
#include "flashway/mask/per_head.h"
#include "flashway/mask/predicate.h"
#include "flashway/mask/prefix.h"
#include "flashway/mask/segments.h"
#include "flashway/mask/tile_map.h"
#include "flashway/mask/window.h"
#include "flashway/stored.h"
#include "flashway/team.h"
#include "flashway/workspace.h"
#endif
