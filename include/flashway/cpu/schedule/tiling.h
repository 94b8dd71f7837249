// Chooses how to cut a sequence into tasks, panels and key blocks.
//
// Whatever affects rounding is chosen from the sequence's own shape, never from the batch or the
// number of threads.
#pragma once

#include <algorithm>

#include "flashway/cpu/schedule/task.h"
#include "flashway/cpu/simd/routines.h"
#include "flashway/detail/platform.h"

namespace flashway::detail {

/// The routines for the products that have queries along the lanes.
inline const Routines& panel_routines(const Call& call, const Engine& engine) {
  const bool may_round =
      call.q.type == ElementType::bf16 || call.options.precision == Precision::bf16;
  return may_round ? *engine.bf16_pairs : *engine.floats;
}

/// One core's data caches, or typical ones where the system does not tell.
inline const CacheBytes& cache_bytes() {
  static const CacheBytes sizes = [] {
    constexpr CacheBytes typical{Index{32} * 1024, Index{512} * 1024};
    const auto [level1, level2] = reported_cache_bytes();
    return CacheBytes{
        std::max(level1, typical.level1),
        level2 > 0 ? std::clamp(level2, typical.level2 / 2, typical.level2 * 4) : typical.level2};
  }();
  return sizes;
}

/// The second product reads a tile of weights over and over, so it should fill no more than three
/// quarters of the first-level cache.
inline Index keys_per_block(Index per_word) {
  return std::min<Index>(128, cache_bytes().level1 * 3 / 4 * per_word / (panel_lanes * 4));
}

/// The rows that share each packed key block. More rows spread the cost of packing, until their
/// panels no longer stay in the second-level cache.
inline Index rows_per_task(const Call& call, Index per_word, bool backward) {
  const Index operands = (call.dim() + call.v_dim()) * 4 / per_word;
  const Index row_bytes =
      backward ? 2 * operands + 4 * call.dim() : call.dim() * 4 / per_word + call.v_dim() * 4;
  return std::clamp<Index>(cache_bytes().level2 * 2 / 3 / row_bytes / panel_lanes, 6, 16) *
         panel_lanes;
}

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

/// With few rows for each KV head, channels along the lanes are faster than queries. Backward has
/// no such products, and so has to recompute the lse of these rows, for which it needs all their
/// keys.
inline bool forward_decodes(const Call& call, const Sequence& sequence) {
  constexpr Index most_rows = 16;
  return call.group() * sequence.queries.count <= most_rows && !call.has_only_some_keys;
}

inline Tiling decode_tiling(const Call& call, Index queries) {
  const Index kv_heads = std::min(call.k.shape.heads, panel_lanes / (call.group() * queries));
  const Index heads = call.group() * kv_heads;
  // A block has to stay in the second-level cache beside the next one, which is arriving.
  const Index key_block = kv_heads * call.dim() >= 1024 ? 32 : 64;
  return {.decode = true,
          .task_heads = heads,
          .task_queries = queries,
          .panel_heads = heads,
          .panel_queries = queries,
          .key_block = key_block};
}

/// The size that cuts `count` into the fewest parts of at most `most`, nearly equal: 577 queries
/// are 320 + 257, not 512 + 65, and 7 heads are 4 + 3, not 6 + 1.
inline Index even_share(Index count, Index most) { return ceil_div(count, ceil_div(count, most)); }

/// `most_rows` bounds a task when the block size is automatic.
inline Tiling panel_tiling(const Call& call, Index queries, Index most_rows, Index per_word) {
  constexpr Index usual_heads = 8;
  const Index panel_heads = heads_per_panel(call, queries);
  const Index panel_queries = std::min(queries, panel_lanes / panel_heads);
  const Index most_heads = std::max(call.blocks.q > 0 ? usual_heads : 1,
                                    most_rows / (call.blocks.q > 0 ? queries : panel_queries));
  const Index panels_across =
      even_share(ceil_div(call.group(), panel_heads), std::max<Index>(1, most_heads / panel_heads));
  const Index task_heads = std::min(call.group(), panels_across * panel_heads);
  const Index most_queries =
      call.blocks.q > 0 ? queries : std::max(panel_queries, most_rows / task_heads);
  return {.task_heads = task_heads,
          .task_queries =
              round_up(even_share(queries, most_queries), call.blocks.q > 0 ? 1 : panel_queries),
          .panel_heads = panel_heads,
          .panel_queries = panel_queries,
          .key_block = keys_per_block(per_word)};
}

/// `parallel_rows` is how small a forward task should be to give every thread work. Forward may
/// heed it, because a row's result does not depend on the other rows of its task.
inline Tiling choose_tiling(const Call& call, const Sequence& sequence, Index per_word,
                            bool backward, Index parallel_rows) {
  const Index all_queries = sequence.queries.count;
  const Index keys = std::max<Index>(1, sequence.keys.count);
  const Index queries = call.blocks.q > 0 ? std::min(call.blocks.q, all_queries) : all_queries;
  const Index rows = all_queries * call.heads();

  constexpr Index least_backward_tasks = 8;
  const Index most_rows = std::clamp(backward ? rows / least_backward_tasks : parallel_rows,
                                     panel_lanes, rows_per_task(call, per_word, backward));
  const bool decode = !backward && forward_decodes(call, sequence);
  Tiling tiling =
      decode ? decode_tiling(call, queries) : panel_tiling(call, queries, most_rows, per_word);
  tiling.key_block = std::min(keys, call.blocks.kv > 0 ? call.blocks.kv : tiling.key_block);

  // Few rows make few tasks, so split their keys too.
  constexpr Index most_splits = 32;
  constexpr Index shortest_split = 256;
  const Index wanted = decode ? most_splits : most_splits / ceil_div(rows, 4 * panel_lanes);
  const bool few_queries = !backward && all_queries <= panel_lanes;
  const Index splits =
      few_queries ? std::max<Index>(1, std::min(wanted, keys / shortest_split)) : 1;
  tiling.task_keys = round_up(ceil_div(keys, splits), tiling.key_block);
  return tiling;
}

}  // namespace flashway::detail
