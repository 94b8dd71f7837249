// Chooses how to cut a sequence into tasks, panels and key blocks.
//
// Whatever affects rounding is chosen from the sequence's own shape, never from the batch or the
// number of threads.
#pragma once

#include <algorithm>

#include "flashway/cpu/schedule/task.h"
#include "flashway/cpu/schedule/tuning.h"

namespace flashway::detail {

/// Heads that share a panel make it narrower in queries, so less of it lies across a causal
/// diagonal or a window's edge. With few queries they fill the lanes.
inline Index heads_per_panel(const Call& call, Index queries) {
  if (queries < panel_lanes || !call.mask_traits.reads_head) {
    for (const Index heads : {4, 2}) {
      if (call.group() % heads == 0 && queries * heads >= panel_lanes) return heads;
    }
  }
  return std::clamp<Index>(panel_lanes / queries, 1, call.group());
}

/// Backward has no decode products, and so has to recompute the lse of such a sequence.
inline bool forward_decodes(const Call& call, const Sequence& sequence) {
  return call.may_decode && call.group() * sequence.queries.count <= tuning::most_decode_rows;
}

inline Index query_block(const Call& call, const Sequence& sequence) {
  return std::min(call.blocks.q > 0 ? call.blocks.q : max_seq, sequence.queries.count);
}

/// With all of the sequence's keys in a task, in blocks of the caller's size or else of `usual`.
inline Tiling with_key_block(Tiling tiling, const Call& call, const Sequence& sequence,
                             Index usual) {
  tiling.task_keys = std::max<Index>(1, sequence.keys.count);
  tiling.key_block = std::min(tiling.task_keys, call.blocks.kv > 0 ? call.blocks.kv : usual);
  return tiling;
}

inline Tiling decode_tiling(const Call& call, const Sequence& sequence) {
  const Index queries = query_block(call, sequence);
  const Index kv_heads = std::min(call.k.shape.heads, panel_lanes / (call.group() * queries));
  const Index heads = call.group() * kv_heads;
  return with_key_block({.decode = true,
                         .task_heads = heads,
                         .task_queries = queries,
                         .panel_heads = heads,
                         .panel_queries = queries},
                        call, sequence, tuning::keys_per_decode_block(kv_heads * call.dim()));
}

/// The size that cuts `count` into the fewest parts of at most `most`, nearly equal: 577 queries
/// are 320 + 257, not 512 + 65, and 7 heads are 4 + 3, not 6 + 1.
inline Index even_share(Index count, Index most) { return ceil_div(count, ceil_div(count, most)); }

/// `most_rows` bounds a task when the block size is automatic.
inline Tiling panel_tiling(const Call& call, const Sequence& sequence, const Routines& simd,
                           Index most_rows) {
  const Index queries = query_block(call, sequence);
  const Index panel_heads = heads_per_panel(call, queries);
  const Index panel_queries = std::min(queries, panel_lanes / panel_heads);
  const Index most_heads = std::max(call.blocks.q > 0 ? tuning::usual_group : 1,
                                    most_rows / (call.blocks.q > 0 ? queries : panel_queries));
  const Index panels_across =
      even_share(ceil_div(call.group(), panel_heads), std::max<Index>(1, most_heads / panel_heads));
  const Index task_heads = std::min(call.group(), panels_across * panel_heads);
  const Index most_queries =
      call.blocks.q > 0 ? queries : std::max(panel_queries, most_rows / task_heads);
  const Index task_queries =
      round_up(even_share(queries, most_queries), call.blocks.q > 0 ? 1 : panel_queries);
  return with_key_block({.task_heads = task_heads,
                         .task_queries = task_queries,
                         .panel_heads = panel_heads,
                         .panel_queries = panel_queries},
                        call, sequence, tuning::keys_per_block(simd));
}

}  // namespace flashway::detail
