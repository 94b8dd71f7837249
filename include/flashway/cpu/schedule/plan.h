// Lists a call's tasks, longest first, and decides how many threads they are worth.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <span>
#include <tuple>

#include "flashway/cpu/schedule/tiling.h"
#include "flashway/executor.h"
#include "flashway/workspace.h"

namespace flashway::detail {

/// What the loops need to know besides their own task.
struct Plan {
  const Call& call;
  const TileOracle& mask;
  const Engine& engine;
  const Routines& simd;  ///< For queries along the lanes.
  float scale;

  Executor* executor = nullptr;  ///< Null if the calling thread works alone.
  Index workers = 1;
  std::span<Task> tasks{};
  Index run = 1;  ///< Consecutive tasks that a thread claims at once: one, or a whole sequence's.
  Index split_rows = 0;  ///< Of all forward tasks that have only a split of their keys.

  // The most that any task needs.
  Index panels = 0;
  Index key_block = 0;
  Index keys = 0;
  Index blocks = 0;
  Index decode_heads = 0;  ///< KV heads; 0 if no task decodes.
  bool any_panels = false;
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

template <class Visit>
void for_each_task(const Call& call, const Sequence& sequence, const Tiling& tiling,
                   const Visit& visit) {
  const auto part = [](const Tokens& all, Index skip, Index most) {
    return all.slice(skip, std::min(most, all.count - skip));
  };
  // Only a decode task takes the heads of more than one group.
  const Index run = tiling.decode ? call.heads() : call.group();
  for (Index head = 0; head < call.heads();) {
    const Range heads{head, std::min(head + tiling.task_heads, (head / run + 1) * run)};
    for (Index query = 0; query < sequence.queries.count; query += tiling.task_queries) {
      for (Index key = 0; key == 0 || key < sequence.keys.count; key += tiling.task_keys) {
        visit(Task{sequence, tiling, heads, part(sequence.queries, query, tiling.task_queries),
                   part(sequence.keys, key, tiling.task_keys)});
      }
    }
    head = heads.end;
  }
}

/// Waking a thread takes about 50 µs, so each one has to get more work than that.
inline void choose_workers(Plan& plan, bool backward) {
  const Call& call = plan.call;
  constexpr double products_per_worker = 3e6;
  constexpr Index rows_per_read = 8;  // Reading a key costs about as much as using it this often.
  double products = 0;
  for_each_sequence(call, [&](const Sequence& sequence) {
    const Index rows = sequence.queries.count * call.heads() + rows_per_read * call.k.shape.heads;
    products +=
        static_cast<double>(rows) * static_cast<double>(sequence.keys.count + rows_per_read);
  });
  products *= static_cast<double>(call.dim() + call.v_dim()) * (backward ? 2.5 : 1.0);
  const double worthwhile = products / products_per_worker;
  if (worthwhile < 2) return;
  plan.executor = call.options.executor != nullptr ? call.options.executor : &default_executor();
  const int threads = plan.executor->threads();
  require(threads >= 1, "the Executor reports ", threads, " threads; expected 1 or more");
  plan.workers = static_cast<Index>(std::min<double>(worthwhile, threads));
}

/// Puts long sequences first and, as a causal mask gives them the most keys, late queries too.
/// Siblings end up side by side, in an order that does not depend on the rest of the batch.
inline void order_tasks(std::span<Task> tasks, Index group, bool backward) {
  const auto family = [&](const Task& task) {
    return std::tuple(-task.sequence.queries.count * task.sequence.keys.count, task.sequence.number,
                      backward ? task.heads.begin / group : -task.queries.index,
                      backward ? 0 : task.heads.begin);
  };
  // In backward a task cannot pass its elder, so neighbours should have equally many heads.
  const auto birth = [](const Task& task) {
    return std::tuple(task.heads.begin, -task.queries.index, task.keys.index);
  };
  std::sort(tasks.begin(), tasks.end(), [&](const Task& a, const Task& b) {
    return family(a) != family(b) ? family(a) < family(b) : birth(a) < birth(b);
  });
  for (std::size_t first = 0, end = 0; first < tasks.size(); first = end) {
    while (end < tasks.size() && family(tasks[end]) == family(tasks[first])) ++end;
    for (Task& task : tasks.subspan(first, end - first)) {
      task.siblings = {static_cast<Index>(first), static_cast<Index>(end)};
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
           task.rows() + keys <= cache_bytes().level2 / 2 / head_bytes / call.k.shape.heads;
  };
  return !plan.tasks.empty() && std::ssize(plan.tasks) / call.k.shape.heads >= 4 * plan.workers &&
         std::ranges::all_of(plan.tasks, is_short);
}

inline Plan make_plan(const Call& call, const TileOracle& mask, const Engine& engine, bool backward,
                      Buffer& memory) {
  const auto usual_scale = static_cast<float>(1 / std::sqrt(static_cast<double>(call.dim())));
  Plan plan{call, mask, engine, panel_routines(call, engine),
            call.options.scale.value_or(usual_scale)};
  choose_workers(plan, backward);

  constexpr Index tasks_per_worker = 4;
  const Index rows = call.q.shape.batch * call.q.shape.seq * call.heads();
  const Index parallel_rows = plan.workers == 1 ? rows : rows / (tasks_per_worker * plan.workers);
  const auto for_all_tasks = [&](const auto& visit) {
    for_each_sequence(call, [&](const Sequence& sequence) {
      for_each_task(call, sequence,
                    choose_tiling(call, sequence, plan.simd.per_word, backward, parallel_rows),
                    visit);
    });
  };

  Index count = 0;
  for_all_tasks([&](const Task& /*task*/) { ++count; });
  auto* next = reinterpret_cast<Task*>(
      memory.reserve(checked_product({count, sizeof(Task)}, "the list of tasks")));
  plan.tasks = {next, to_size(count)};
  for_all_tasks([&](const Task& task) {
    std::construct_at(next++, task);
    plan.panels = std::max(plan.panels, task.panels());
    plan.key_block = std::max(plan.key_block, task.tiling.key_block);
    plan.keys = std::max(plan.keys, task.keys.count);
    plan.blocks = std::max(plan.blocks, ceil_div(task.keys.count, task.tiling.key_block));
    plan.any_panels |= !task.tiling.decode;
    if (task.tiling.decode)
      plan.decode_heads = std::max(plan.decode_heads, task.heads.size() / call.group());
  });
  order_tasks(plan.tasks, call.group(), backward);
  for (Task& task : plan.tasks) {
    task.first_part = plan.split_rows;
    if (!backward && task.siblings.size() > 1) plan.split_rows += task.rows();
  }
  plan.workers = std::min(plan.workers, count);
  if (has_many_short_sequences(plan)) plan.run = call.k.shape.heads;
  return plan;
}

}  // namespace flashway::detail
