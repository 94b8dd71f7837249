// Weighs a plan's work, and shares it out among threads.
#pragma once

#include "flashway/cpu/schedule/split_kv.h"
#include "flashway/cpu/schedule/threads.h"

namespace flashway::detail {

/// `matmuls` is how many matmuls the pass does for each tile.
inline void choose_workers(Plan& plan, double matmuls) {
  const Call& call = plan.call;
  double pairs = 0;
  for_each_sequence(call, [&](const Sequence& sequence) {
    const Index rows =
        sequence.queries.count * call.heads() + tuning::rows_per_read * call.k.shape.heads;
    // Among few keys, what the mask hides changes the count only of threads that are awake.
    const bool is_long = sequence.keys.count >= 2 * tuning::shortest_split(sequence.queries.count);
    const Index keys = is_long ? visible_keys(plan, sequence, word_bits)
                       : is_awake(call.options.executor)
                           ? visible_keys(plan, sequence, widest_vector)
                           : sequence.keys.count;
    pairs += static_cast<double>(rows) * static_cast<double>(keys + tuning::rows_per_read);
  });
  const Threads threads = threads_worth(
      call.options.executor, pairs * static_cast<double>(call.dim() + call.v_dim()) / 2 * matmuls);
  plan.executor = threads.executor;
  plan.workers = threads.workers;
}

/// The rows of a task that gives each thread enough tasks.
inline Index rows_per_share(const Plan& plan) {
  const Axes& q = plan.call.q.shape;
  return q.batch * q.seq * q.heads /
         (plan.workers == 1 ? 1 : tuning::tasks_per_worker * plan.workers);
}

}  // namespace flashway::detail
