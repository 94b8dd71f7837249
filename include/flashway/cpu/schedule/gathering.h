// Chooses between tiles and gathering, for each sequence.
//
// A tile costs the same however few of its pairs are visible. Gathering pays only for the keys that
// a panel sees, but fetches them anew for each panel. Both costs are modelled from a sample of the
// sequence's own rows, so the choice changes where they meet, and never follows the threads.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "flashway/cpu/schedule/visible_rows.h"

namespace flashway::detail {

/// Counts the keys that runs of 1, 2, 4 … 64 sampled queries see between them.
class SampledRows {
 public:
  static constexpr std::size_t levels = 7;

  /// Adds at most 64 `queries` of one head, which lie `step` apart.
  void add(const Plan& plan, const Sequence& sequence, Index head, const Tokens& queries,
           Index step = 1) {
    for (Index skip = 0; skip < sequence.keys.count; skip += row_keys) {
      const Tokens keys = sequence.keys.slice(skip, std::min(row_keys, sequence.keys.count - skip));
      std::array<RowBits, levels + 1> unions{};
      for (Index query = 0; query < queries.count; ++query) {
        read_visible_row(
            plan, {sequence.batch, sequence.number, head, queries.slice(query * step, 1), keys},
            unions[0]);
        // As in a binary counter, a run that ends carries into the next longer one.
        const std::size_t ended =
            query + 1 == queries.count ? levels : 1 + to_size(std::countr_one(to_size(query)));
        for (std::size_t level = 0; level < ended; ++level) {
          end_run(level, std::span(unions[level]).first(words_of(keys)), unions[level + 1]);
          runs_[level] += Index{skip == 0};
        }
      }
    }
  }

  /// The mean for a run of this many queries.
  double keys(Index queries) const { return mean(keys_, queries); }
  /// The same, with the hidden keys that tiles would take along.
  double tiled_keys(Index queries) const { return mean(tiled_keys_, queries); }

 private:
  using Counts = std::array<Index, levels>;

  void end_run(std::size_t level, std::span<std::uint64_t> seen, RowBits& longer) {
    constexpr Index half = word_bits / 2;
    for (std::size_t i = 0; i < seen.size(); ++i) {
      const std::uint64_t word = std::exchange(seen[i], 0);
      if (word == 0) continue;
      longer[i] |= word;
      keys_[level] += std::popcount(word);
      tiled_keys_[level] += half * (Index{word << half != 0} + Index{word >> half != 0});
    }
  }

  double mean(const Counts& counts, Index queries) const {
    const auto level = to_size(static_cast<Index>(std::bit_width(to_size(queries - 1))));
    return static_cast<double>(counts[level]) / static_cast<double>(runs_[level]);
  }

  Counts keys_{}, tiled_keys_{}, runs_{};
};

/// The decode matmuls would round bf16 queries' weights further than Precision::int16 does.
inline bool decodes_gathered(const Call& call, Index rows) {
  const Index most_rows = call.lse.empty() ? most_decode_rows : tuning::most_gathered_decode_rows;
  return rows <= most_rows && call.cache == nullptr &&
         (call.options.precision != Precision::int16 || call.q.type != ElementType::bf16);
}

inline Index gathering_heads(const Call& call) {
  return even_share(heads_sharing_keys(call), panel_lanes);
}

/// Of one key for a panel's rows. Those that fill few vectors leave the multipliers waiting.
inline double matmul_cost(Index rows, bool decodes) {
  return decodes ? 1.25 * static_cast<double>(rows)
                 : static_cast<double>(std::max<Index>(round_up(rows, widest_vector), 20));
}

/// For one query of one head.
inline double cost_of_tiles(const Call& call, const Sequence& sequence, const Tiling& tiling,
                            const SampledRows& sample) {
  const Index queries = tiling.panel_queries;
  const Index rows = std::min(tiling.panel_heads, call.group()) * queries;
  const Precision precision = tiling.decode ? Precision{} : call.options.precision;
  const double speed = precision == Precision::int8 ? 2 : precision == Precision::int16 ? 1.4 : 1;
  // Adjacent keys arrive sooner than gathered ones, and the panels of a task share them.
  const Index sharers = tiling.decode ? rows : call.group() * sequence.queries.count;
  return sample.tiled_keys(queries) *
         (matmul_cost(rows, tiling.decode) / speed / static_cast<double>(rows) +
          tuning::rows_per_read / static_cast<double>(sharers));
}

/// Whether two queries a panel apart see much the same runs of keys, as under most masks. That is
/// far quicker to see than a whole sample.
inline bool suits_tiles(const Plan& plan, const Sequence& sequence, Index panel_queries) {
  const Index step = std::min(panel_queries, sequence.queries.count) - 1;
  SampledRows two;
  two.add(plan, sequence, 0,
          sequence.queries.slice((sequence.queries.count - step) / 2, step > 0 ? 2 : 1), step);
  return two.keys(1) > 0 && two.tiled_keys(2) <= tuning::most_tiled_waste * two.keys(1);
}

inline Gathering choose_gathering(const Plan& plan, const Sequence& sequence) {
  Call call = plan.call;
  call.blocks = {};  // Forward and backward may be given different ones.
  const Tiling tiles = forward_decodes(call, sequence)
                           ? decode_tiling(call, sequence)
                           : panel_tiling(call, sequence, {}, panel_lanes);
  if (suits_tiles(plan, sequence, tiles.panel_queries)) return {};
  const Index heads = gathering_heads(call);
  const Index most_queries = std::min(panel_lanes / heads, sequence.queries.count);
  const auto window =
      static_cast<Index>(std::bit_ceil(to_size(std::max(most_queries, tiles.panel_queries))));
  const Index windows = std::max<Index>(1, sequence.queries.count / window);
  const Index samples = std::clamp<Index>(windows / 4, 1, 3);
  SampledRows sample;
  for (Index i = 0; i < samples; ++i) {
    const Index first = (2 * i + 1) * windows / (2 * samples) * window;
    sample.add(plan, sequence, i * call.heads() / samples,
               sequence.queries.slice(first, std::min(window, sequence.queries.count)));
  }

  const double fetch =
      call.cache != nullptr ? tuning::gathered_cached_key_cost : tuning::gathered_key_cost;
  double least = tuning::gathering_margin * cost_of_tiles(call, sequence, tiles, sample);
  Gathering best;
  for (Index run = 1; run < 2 * most_queries; run *= 2) {
    const Index queries = std::min(run, most_queries);
    const Index rows = heads * queries;
    // A task also reads and writes its rows, which takes as long as some keys.
    const double cost = (sample.keys(queries) + tuning::rows_per_read) *
                        (matmul_cost(rows, decodes_gathered(call, rows)) + fetch) /
                        static_cast<double>(rows);
    if (cost >= least) continue;
    least = cost;
    best = {queries, static_cast<Index>(sample.keys(queries)), decodes_gathered(call, rows)};
  }
  return best;
}

/// Forward and backward choose alike. A shard of a ring takes tiles, as its backward must.
inline void choose_gatherings(Plan& plan, Arena& arena) {
  const Call& call = plan.call;
  if ((!call.mask_traits.scatters && !bias_scatters(call)) || call.key_shard != nullptr) return;
  Gathering* chosen = nullptr;
  for_each_sequence(call, [&](const Sequence& sequence) {
    if (sequence.keys.count < tuning::least_keys_to_gather) return;
    const Gathering gathering = choose_gathering(plan, sequence);
    if (gathering.queries == 0) return;
    if (chosen == nullptr) chosen = arena.take_filled(call.sequences(), Gathering{});
    chosen[sequence.number] = gathering;
  });
  plan.gatherings = chosen;
}

/// A task is one panel, with all of the sequence's keys to choose from.
inline Tiling gathered_tiling(const Plan& plan, const Sequence& sequence) {
  const Call& call = plan.call;
  const Index heads = gathering_heads(call);
  const Gathering gathering = plan.gathering(sequence);
  const Index queries = std::min(gathering.queries, query_block(call, sequence));
  const Index block = call.blocks.kv > 0 && call.cache == nullptr ? call.blocks.kv
                                                                  : tuning::keys_per_gathered_block;
  return {.decode = gathering.decodes,
          .gathers = true,
          .task_heads = heads,
          .task_queries = queries,
          .panel_heads = heads,
          .panel_queries = queries,
          .key_block = std::min(block, sequence.keys.count),
          .task_keys = sequence.keys.count};
}

/// Split-KV for few panels: equal stretches of the keys, which each hold enough visible ones.
inline Tiling with_gathered_splits(Tiling tiling, const Plan& plan, const Sequence& sequence) {
  const Index panels = ceil_div(plan.call.heads(), tiling.task_heads) *
                       ceil_div(sequence.queries.count, tiling.task_queries);
  const Index splits =
      std::min(tuning::most_splits / panels,
               plan.gathering(sequence).keys / tuning::shortest_split(tiling.task_queries));
  tiling.task_keys = ceil_div(sequence.keys.count, std::max<Index>(1, splits));
  return tiling;
}

}  // namespace flashway::detail
