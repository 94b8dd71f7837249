// Lists a call's tasks, longest first, and decides how many threads they are worth.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <span>
#include <utility>

#include "flashway/cpu/engine.h"
#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/schedule/tiling.h"
#include "flashway/cpu/schedule/visible_keys.h"
#include "flashway/executor.h"

namespace flashway::detail {

/// What the loops need to know besides their own task.
struct Plan {
  const Call& call;
  const TileOracle& mask;
  Engine engine = select_engine();
  const Routines& simd = panel_routines(call, engine);
  /// If not null, panels are multiplied with these.
  const ByteRoutines* bytes =
      call.options.precision == Precision::int8 && call.cache == nullptr ? engine.bytes : nullptr;
  float scale = call.options.scale.value_or(
      static_cast<float>(1 / std::sqrt(static_cast<double>(call.dim()))));

  bool reads_values = true;

  Executor* executor = nullptr;  ///< Null if the calling thread works alone.
  Index workers = 1;
  std::span<Task> tasks{};
  const Index* turns = nullptr;  ///< Forward's tasks by number, if they run out of their order.
  Index tasks_per_sequence = 1;  ///< More if sequences are so short that each is prefetched whole.
  Index tasks_per_run = 1;       ///< Those of as many such sequences as a thread claims at a time.
  Index split_rows = 0;          ///< Of all forward tasks that have only a split of their keys.

  // The most that any task needs.
  Index panels = 0;
  Index key_block = 0;
  Index keys = 0;
  Index blocks = 0;
  Index decode_heads = 0;  ///< KV heads; 0 if no task decodes.
  bool any_panels = false;

  const Task& task(Index number) const { return tasks[to_size(number)]; }

  bool reads_pages_in_place(const Task& task) const {
    return call.cache != nullptr && (task.tiling.decode || !fits_panels(*call.cache, simd));
  }

  Index claim_end(Index number) const {
    while (!task(number).ends_a_claim) ++number;
    return number + 1;
  }
};

/// Calls visit(sequence) for each one that has queries.
template <class Visit>
void for_each_sequence(const Call& call, const Visit& visit) {
  if (is_empty(call.q.shape)) return;
  for (Index number = 0; number < call.sequences(); ++number) {
    const Sequence sequence = sequence_at(call, number);
    if (sequence.queries.count > 0) visit(sequence);
  }
}

inline Viewers viewers_of(const Plan& plan, const Sequence& sequence) {
  return {plan.call, plan.mask, sequence, {0, plan.call.heads()}, sequence.queries};
}

/// How many keys any query may see, in whole blocks. Only where they are enough to split is it
/// worth asking the mask.
inline Index visible_keys(const Plan& plan, const Sequence& sequence, Index block) {
  if (sequence.keys.count < 2 * tuning::shortest_split(sequence.queries.count))
    return sequence.keys.count;
  Index count = 0;
  viewers_of(plan, sequence)
      .for_each_run(sequence.keys, block,
                    [&](const Tokens& run, bool /*all*/) { count += run.count; });
  return count;
}

/// Calls visit(keys) at least once, for splits that each have `task_keys` that may be visible.
template <class Visit>
void for_each_split(const Viewers& viewers, const Tiling& tiling, const Visit& visit) {
  const Tokens& all = viewers.sequence.keys;
  if (tiling.task_keys >= all.count) return visit(all);
  Tokens split = all.slice(0, 0);
  Index held = 0;
  viewers.for_each_run(all, tiling.key_block, [&](Tokens run, bool /*all*/) {
    while (run.count > 0) {
      if (held == tiling.task_keys) visit(split);
      if (held % tiling.task_keys == 0) {
        split = run;
        held = 0;
      }
      const Index taken = std::min(run.count, tiling.task_keys - held);
      held += taken;
      run = run.slice(taken, run.count - taken);
      split.count = run.index - split.index;
    }
  });
  visit(split);
}

/// Calls visit(Task), for the heads in runs of `together` and within those from the last queries to
/// the first, since a causal mask gives late queries the most keys.
template <class Visit>
void for_each_task(const Plan& plan, const Sequence& sequence, const Tiling& tiling, Index together,
                   const Visit& visit) {
  const Call& call = plan.call;
  // Only a decode task takes the heads of more than one group.
  const Index group = tiling.decode ? call.heads() : call.group();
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

/// `products` is how many of them the pass does for each tile.
inline void choose_workers(Plan& plan, double products) {
  const Call& call = plan.call;
  double pairs = 0;
  for_each_sequence(call, [&](const Sequence& sequence) {
    const Index rows =
        sequence.queries.count * call.heads() + tuning::rows_per_read * call.k.shape.heads;
    pairs += static_cast<double>(rows) *
             static_cast<double>(visible_keys(plan, sequence, word_bits) + tuning::rows_per_read);
  });
  const double worthwhile = pairs * static_cast<double>(call.dim() + call.v_dim()) / 2 * products /
                            tuning::multiply_adds_per_worker;
  if (worthwhile < 2) return;
  plan.executor = call.options.executor != nullptr ? call.options.executor : &default_executor();
  const int threads = plan.executor->threads();
  require(threads >= 1, "the Executor reports ", threads, " threads; expected 1 or more");
  plan.workers = static_cast<Index>(std::min<double>(worthwhile, threads));
}

/// The rows of a task that gives each thread enough tasks.
inline Index rows_per_share(const Plan& plan) {
  const Axes& q = plan.call.q.shape;
  return q.batch * q.seq * q.heads /
         (plan.workers == 1 ? 1 : tuning::tasks_per_worker * plan.workers);
}

/// Tells each task the numbers of its neighbours that are `alike` and of its sequence.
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

/// Those wait for memory more than they compute, and it arrives faster as whole sequences, in
/// order, than head by head. Two of them have to fit the second-level cache.
inline bool has_many_short_sequences(const Plan& plan) {
  const Call& call = plan.call;
  const Index head_bytes = (call.dim() + call.v_dim()) * size_of(call.q.type);
  const auto is_short = [&](const Task& task) {
    const Index keys = task.sequence.keys.count;
    return !task.tiling.decode && task.rows() == task.sequence.queries.count * call.group() &&
           keys <= task.tiling.key_block &&
           task.rows() + keys <= tuning::cache_bytes().level2 / 2 / head_bytes / call.k.shape.heads;
  };
  return plan.any_panels && call.cache == nullptr &&
         std::ssize(plan.tasks) / call.k.shape.heads >=
             std::min(tuning::tasks_per_worker * plan.workers, tuning::least_claims) &&
         std::ranges::all_of(plan.tasks, is_short);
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
    std::ranges::sort(numbers, end, {}, [&](Index number) {
      return std::pair(-pairs(sequence_at(call, number)), number);
    });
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
    plan.key_block = std::max(plan.key_block, task.tiling.key_block);
    plan.keys = std::max(plan.keys, task.keys.count);
    plan.blocks = std::max(plan.blocks, ceil_div(task.keys.count, task.tiling.key_block));
    if (plan.reads_pages_in_place(task)) return;
    plan.any_panels |= !task.tiling.decode;
    if (task.tiling.decode)
      plan.decode_heads = std::max(plan.decode_heads, task.heads.size() / call.group());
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
