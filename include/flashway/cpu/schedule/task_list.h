// Lists a call's tasks in the order in which they run: longest first, with the last ones cut small.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <utility>

#include "flashway/cpu/schedule/gathering.h"
#include "flashway/cpu/schedule/split_kv.h"

namespace flashway::detail {

/// Calls visit(Task), for the heads in runs of `together` and within those from the last queries to
/// the first, since a causal mask gives late queries the most keys.
template <class Visit>
void for_each_task(const Plan& plan, const Sequence& sequence, const Tiling& tiling, Index together,
                   const Visit& visit) {
  const Call& call = plan.call;
  // Only a decode task takes the heads of more than one group.
  Index group = tiling.decode ? call.heads() : call.group();
  if (tiling.gathers) {
    group = heads_sharing_keys(call);
    together = call.group();  // So that one KV head at a time fills the last-level cache.
  }
  const Index last_query = (sequence.queries.count - 1) / tiling.task_queries * tiling.task_queries;
  for (Index first = 0; first < call.heads(); first += together) {
    for (Index query = last_query; query >= 0; query -= tiling.task_queries) {
      const Tokens queries = sequence.queries.slice(
          query, std::min(tiling.task_queries, sequence.queries.count - query));
      for (Range heads{first, first}; heads.end < first + together;) {
        heads = {heads.end,
                 std::min(heads.end + tiling.task_heads, round_up(heads.end + 1, group))};
        // A panel task's size may follow the threads, so its own queries must not place its splits.
        const Viewers own{call, plan.mask, sequence, heads, queries};
        for_each_split(
            tiling.decode ? own : viewers_of(plan, sequence), tiling,
            [&](const Tokens& keys) { visit(Task{sequence, tiling, heads, queries, keys}); });
      }
    }
  }
}

/// Sets each task's `sharers` to the run of adjacent tasks of its sequence that are `alike`.
template <class Alike>
void find_sharers(std::span<Task> tasks, Range Task::* sharers, const Alike& alike) {
  for (std::size_t first = 0, end = 0; first < tasks.size(); first = end) {
    while (end < tasks.size() && tasks[end].sequence.number == tasks[first].sequence.number &&
           alike(tasks[first], tasks[end])) {
      ++end;
    }
    for (Task& task : tasks.subspan(first, end - first)) {
      task.*sharers = {static_cast<Index>(first), static_cast<Index>(end)};
    }
  }
}

/// The heads of a short sequence share memory pages, and often cache lines and a bias. So a thread
/// takes all of them, if there are enough sequences.
inline bool has_many_short_sequences(const Plan& plan) {
  const Call& call = plan.call;
  const auto is_short = [&](const Task& task) {
    return !task.tiling.decode && !task.tiling.gathers &&
           task.rows() == task.sequence.queries.count * call.group() &&
           task.sequence.keys.count <= task.tiling.key_block;
  };
  return plan.any_panels && call.cache == nullptr &&
         std::ssize(plan.tasks) / call.k.shape.heads >=
             std::min(tuning::tasks_per_worker * plan.workers, tuning::least_claims) &&
         std::ranges::all_of(plan.tasks, is_short);
}

using SortKey = std::array<Index, 3>;

/// Sorts numbers by key_of(number), and then by themselves. Each key is found once.
template <class KeyOf>
void sort_by(std::span<Index> numbers, Arena& arena, const KeyOf& key_of) {
  if (numbers.size() < 2) return;
  auto* const keyed = arena.take<std::array<Index, 4>>(std::ssize(numbers));
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    const SortKey key = key_of(numbers[i]);
    keyed[i] = {key[0], key[1], key[2], numbers[i]};
  }
  std::sort(keyed, keyed + numbers.size());
  for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = keyed[i][3];
}

/// The numbers of the sequences that have queries: the long ones, longest first, then the others.
inline std::span<Index> sequences_in_turn(const Call& call, Arena& arena) {
  auto* const numbers = arena.take<Index>(is_empty(call.q.shape) ? 0 : call.sequences());
  const auto pairs = [](const Sequence& of) { return of.queries.count * of.keys.count; };
  Index* end = numbers;
  for (const bool long_ones : {true, false}) {
    for_each_sequence(call, [&](const Sequence& sequence) {
      if ((pairs(sequence) > tuning::most_unsorted_pairs) == long_ones) *end++ = sequence.number;
    });
    if (!long_ones) break;
    sort_by({numbers, end}, arena,
            [&](Index number) { return SortKey{-pairs(sequence_at(call, number))}; });
  }
  return {numbers, end};
}

/// Lists the tasks that `tiling_of(sequence)` cuts, and what they need. See for_each_task().
template <class TilingOf>
void list_tasks(Plan& plan, Arena& arena, Index heads_together, const TilingOf& tiling_of) {
  const Call& call = plan.call;
  const std::span<Index> numbers = sequences_in_turn(call, arena);
  const auto for_all_tasks = [&](const auto& visit) {
    for (const Index number : numbers) {
      const Sequence sequence = sequence_at(call, number);
      for_each_task(plan, sequence, tiling_of(sequence), heads_together, visit);
    }
  };
  Index count = 0;
  for_all_tasks([&](const Task& /*task*/) { ++count; });
  Task* next = arena.take<Task>(count + plan.workers * tuning::last_pieces);
  plan.tasks = {next, to_size(count)};
  for_all_tasks([&](const Task& task) {
    std::construct_at(next++, task);
    plan.panels = std::max(plan.panels, task.panels());
    // A run of gathered keys starts anywhere in a tile, and kernels round its length up.
    const Index spare_keys = task.tiling.gathers ? widest_vector : 0;
    plan.key_block = std::max(plan.key_block, task.tiling.key_block + spare_keys);
    plan.keys = std::max(plan.keys, task.keys.count);
    plan.blocks = std::max(plan.blocks, ceil_div(task.keys.count, task.tiling.key_block));
    plan.any_panels |= !task.tiling.decode;
    if (task.tiling.decode)
      plan.decode_heads = std::max(plan.decode_heads, task.kv_heads(call).size());
  });
  plan.workers = std::min(plan.workers, count);
  if (!has_many_short_sequences(plan)) return;
  plan.tasks_per_sequence = call.k.shape.heads;
  plan.tasks_per_run =
      call.k.shape.heads * std::max<Index>(1, std::ssize(numbers) / tuning::least_claims);
  for (Index number = 0; number < count; ++number) {
    plan.tasks[to_size(number)].ends_a_claim =
        (number + 1) % plan.tasks_per_run == 0 || number + 1 == count;
  }
}

/// Threads do not keep in step, so each one's last task is cut up, for them to end together.
inline void cut_last_tasks(Plan& plan) {
  if (plan.workers < 2 || plan.tasks_per_sequence > 1 || plan.call.blocks.q > 0) return;
  const auto for_each_piece = [&](const Task& task, const auto& visit) {
    const bool is_whole = task.keys.count == task.sequence.keys.count;
    const Index size = round_up(ceil_div(task.queries.count, is_whole ? tuning::last_pieces : 1),
                                task.tiling.panel_queries);
    for (Index skip = 0; skip < task.queries.count; skip += size) {
      Task piece = task;
      piece.queries = task.queries.slice(skip, std::min(size, task.queries.count - skip));
      visit(piece);
    }
  };
  // From the back, into the room that list_tasks() left there.
  const std::span<Task> last = plan.tasks.last(to_size(plan.workers));
  Index pieces = 0;
  for (const Task& task : last) for_each_piece(task, [&](const Task& /*piece*/) { ++pieces; });
  Task* next = last.data() + pieces;
  plan.tasks = {plan.tasks.data(), next};
  for (Index number = plan.workers - 1; number >= 0; --number) {
    for_each_piece(Task(last[to_size(number)]),
                   [&](const Task& piece) { std::construct_at(--next, piece); });
  }
}

}  // namespace flashway::detail
