// Chooses how to cut a sequence into tasks, panels and key blocks.
//
// Whatever affects rounding is chosen from the sequence's own shape, never from the batch or the
// number of threads.
#pragma once

#include <algorithm>
#include <numeric>

#include "flashway/cpu/schedule/task.h"
#include "flashway/cpu/schedule/tuning.h"

namespace flashway::detail {

/// The largest part that `size` can be cut into evenly, if that is over half of `most`.
inline Index even_part(Index size, Index most) {
  for (Index part = std::min(size, most); 2 * part > std::min(size, most); --part) {
    if (size % part == 0) return part;
  }
  return most;
}

/// How many of `queries` may share a panel without lying across the mask's blocks.
inline Index within_a_block(const Call& call, Index queries, Index most) {
  const Index block = call.mask_traits.blocks.q;
  return std::min(queries, block > 0 && block < queries ? even_part(block, most) : most);
}

/// Heads that share a panel make it narrower in queries, so less of it lies across a causal
/// diagonal or a window's edge. With few queries they fill the lanes.
inline Index heads_per_panel(const Call& call, Index queries) {
  const Index alike = std::gcd(call.group(), call.heads_alike());
  Index most = queries < panel_lanes ? call.group() : alike;
  if (const Index block = call.mask_traits.blocks.q; block > 0 && block < queries) {
    // Heads with lists of their own share no more than a vector.
    queries = block;
    most = std::max(alike, std::min(call.group(), widest_vector / block));
  }
  for (const Index heads : {4, 2}) {
    if (most % heads == 0 && queries * heads >= panel_lanes) return heads;
  }
  return std::clamp<Index>(panel_lanes / queries, 1, most);
}

/// Backward has no decode matmuls, and so has to recompute the lse of such a sequence. Without the
/// arithmetic `on_panels`, this says whether forward decodes it on any CPU.
inline bool forward_decodes(const Call& call, const Sequence& sequence,
                            const Arithmetic& on_panels = {}) {
  const Index queries = within_a_block(call, sequence.queries.count, panel_lanes);
  const Index most_rows = on_panels.on_amx ? most_decode_rows_beside_amx : most_decode_rows;
  return call.key_shard == nullptr && call.group() * queries <= most_rows;
}

inline Index query_block(const Call& call, const Sequence& sequence) {
  return std::min(call.blocks.q > 0 ? call.blocks.q : max_seq, sequence.queries.count);
}

/// Gives a task all of the sequence's keys, in blocks of the caller's size or else of `usual`.
inline Tiling with_key_block(Tiling tiling, const Call& call, const Sequence& sequence, Index usual,
                             Index most = max_seq) {
  if (const Index block = call.mask_traits.blocks.kv; block > 0) {
    usual =
        std::max(even_part(block, usual),
                 block < tuning::least_key_block ? round_up(tuning::least_key_block, block) : 0);
  }
  tiling.task_keys = std::max<Index>(1, sequence.keys.count);
  tiling.key_block =
      std::min({tiling.task_keys, call.blocks.kv > 0 ? call.blocks.kv : usual, most});
  return tiling;
}

inline Tiling decode_tiling(const Call& call, const Sequence& sequence) {
  const Index queries = within_a_block(call, query_block(call, sequence), panel_lanes);
  Index kv_heads = std::min(call.k.shape.heads, panel_lanes / (call.group() * queries));
  if (call.mask_traits.blocks.kv > 0) {  // Or each would read the keys of the others' lists.
    kv_heads = std::clamp<Index>(call.heads_alike() / call.group(), 1, kv_heads);
  }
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
inline Tiling panel_tiling(const Call& call, const Sequence& sequence, const MatmulTraits& matmul,
                           Index most_rows) {
  const Index queries = query_block(call, sequence);
  const Index panel_heads = heads_per_panel(call, queries);
  const Index panel_queries = within_a_block(call, queries, panel_lanes / panel_heads);
  if (call.mask_traits.blocks.q > 0) {  // A narrow panel takes the room of a whole one.
    most_rows = most_rows / panel_lanes * panel_heads * panel_queries;
  }
  const Index most_heads = std::max(call.blocks.q > 0 ? tuning::usual_group : 1,
                                    most_rows / (call.blocks.q > 0 ? queries : panel_queries));
  const Index panels_across =
      even_share(ceil_div(call.group(), panel_heads), std::max<Index>(1, most_heads / panel_heads));
  const Index task_heads = std::min(call.group(), panels_across * panel_heads);
  // A task takes more queries only once it has its whole group, so that panels keep their order.
  const Index automatic =
      task_heads == call.group() ? std::max(panel_queries, most_rows / task_heads) : panel_queries;
  const Index most_queries = call.blocks.q > 0 ? queries : automatic;
  const Index task_queries =
      round_up(even_share(queries, most_queries), call.blocks.q > 0 ? 1 : panel_queries);
  return with_key_block({.task_heads = task_heads,
                         .task_queries = task_queries,
                         .panel_heads = panel_heads,
                         .panel_queries = panel_queries},
                        call, sequence, tuning::keys_per_block(matmul.numbers_per_cell),
                        matmul.most_keys_per_block);
}

}  // namespace flashway::detail
