// Every constant that trades speed alone, with its reason. Those of the register tile are beside
// it, in simd/.
#pragma once

#include <algorithm>

#include "flashway/cpu/simd/kernels.h"
#include "flashway/detail/os/cpu.h"

namespace flashway::detail::tuning {

inline const CacheBytes& cache_bytes() {
  static const CacheBytes sizes = typical_cache_bytes();
  return sizes;
}

// Blocks

/// The second matmul reads a tile of weights over and over, so it should fill no more than three
/// quarters of the first-level cache.
inline Index keys_per_block(Index numbers_per_cell) {
  return std::min<Index>(128, cache_bytes().level1 * 3 / 4 * numbers_per_cell / (panel_lanes * 4));
}

/// The rows that share each packed key block. More rows spread the cost of packing, until their
/// panels no longer stay in the second-level cache.
inline Index rows_per_task(Index bytes_per_row) {
  return std::clamp<Index>(cache_bytes().level2 * 2 / 3 / bytes_per_row / panel_lanes, 6, 16) *
         panel_lanes;
}

/// The shortest key block under a mask of smaller blocks. Each tile rescales its output, and fewer
/// keys do not pay for that.
inline constexpr Index least_key_block = 32;

/// With a given query block, a task takes at least this many heads of a group, which few models
/// pass.
inline constexpr Index usual_group = 8;

// Decoding

/// A block has to stay in the second-level cache beside the next one, which is arriving.
constexpr Index keys_per_decode_block(Index channels) { return channels >= 1024 ? 32 : 64; }

/// Split-KV makes at most this many splits, which is enough for a large socket. Each split costs a
/// row of scratch and a merge.
inline constexpr Index most_splits = 32;
/// With this many keys in each split, the cost of the merge does not show.
constexpr Index shortest_split(Index queries) { return std::max<Index>(256, 4 * queries); }

// Gathering. A cost of 1 is that of one pair in a full tile of floats.

/// Among fewer keys, a few tiles are as quick as looking.
inline constexpr Index least_keys_to_gather = 256;
/// Of finding a key, and fetching it from far away.
inline constexpr double gathered_key_cost = 12;
/// A slab of a PagedCache interleaves its tokens, so one alone costs nearly as much as many.
inline constexpr double gathered_cached_key_cost = 170;
/// Gathering cannot beat tiles that take along only this many keys for each visible one.
inline constexpr double most_tiled_waste = 1.35;
/// Tiles stay in use until gathering promises to take less than this share of their time.
inline constexpr double gathering_margin = 0.9;
/// The decode matmuls are faster on gathered keys, but backward then has to recompute lse. So a
/// call that returns lse takes them only up to this many rows.
inline constexpr Index most_gathered_decode_rows = 12;
/// Two such blocks of latent keys fit the second-level cache, beside their packed copies.
inline constexpr Index keys_per_gathered_block = 64;

// Threads

/// Waking a thread takes about 50 µs, so each one has to get more multiply-adds than fit in that.
/// One that is awake only has to outweigh its set-up and its barriers.
constexpr double multiply_adds_per_worker(bool is_awake) { return is_awake ? 4e5 : 3e6; }

/// Reading a value of an additive mask takes as long as this many multiply-adds.
inline constexpr double multiply_adds_per_mask_value = 8;

/// The same threshold for a PagedCache's append, which takes a few cycles for each number.
inline constexpr Index stored_numbers_per_worker = 65536;

/// Reading a key costs about as much as using it for this many rows.
inline constexpr Index rows_per_read = 8;

/// With this many tasks for each thread, the last task idles the others for little of the call.
inline constexpr Index tasks_per_worker = 4;

/// Each thread's last task is cut into this many pieces.
inline constexpr Index last_pieces = 4;

/// Threads claim short sequences in runs, and a call has at least this many runs. A run's part of a
/// shared dBias is summed first, so the number of runs may not depend on the number of threads.
inline constexpr Index least_claims = 256;

/// A thread sums a run in a copy of such a dBias, if that stays in its second-level cache.
inline constexpr Index most_copied_sums = 65536;

/// A sequence this small cannot hold up the end of a call, and is better read in memory's order.
inline constexpr Index most_unsorted_pairs = 4096;

/// Backward's tasks of one KV head start a block apart, so each needs this many blocks for every
/// task that runs beside it. See plan_backward().
inline constexpr Index blocks_per_lag = 4;

/// Where tasks add to dBias or to summed weights, their sizes affect the bits. Such a call has at
/// least this many tasks, whatever the number of threads.
inline constexpr Index least_summing_tasks = 64;

// Prefetching: lines for each register tile

/// So few lines that no prefetch has to wait for a free miss buffer.
inline constexpr Index usual_pace = 10;
/// The most lines, for a short task that has to fetch all of the next one.
inline constexpr Index hurried_pace = 64;
/// The most for gathered keys, whose one panel has few register tiles.
inline constexpr Index gathering_pace = 128;

// Scratch

/// Chunks double between these sizes. With one chunk holding most of a call's memory, malloc keeps
/// it for the next call, and does not hand it back to the system.
inline constexpr Index first_chunk_bytes = Index{96} * 1024;
inline constexpr Index largest_chunk_step = Index{4} * 1024 * 1024;

}  // namespace flashway::detail::tuning
