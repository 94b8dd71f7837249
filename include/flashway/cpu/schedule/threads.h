// Decides how many threads a call is worth.
#pragma once

#include <algorithm>

#include "flashway/cpu/schedule/split_kv.h"

namespace flashway::detail {

struct Threads {
  Executor* executor = nullptr;  ///< Null if the calling thread works alone.
  Index workers = 1;
};

inline bool is_awake(const Executor* executor) {
  return executor != nullptr && executor->is_awake();
}

/// A null `executor` means the default one.
inline Threads threads_worth(Executor* executor, double multiply_adds) {
  const double worthwhile = multiply_adds / tuning::multiply_adds_per_worker(is_awake(executor));
  if (worthwhile < 2) return {};
  if (executor == nullptr) executor = &default_executor();
  const int threads = executor->threads();
  require(threads >= 1, "the Executor reports ", threads, " threads; expected 1 or more");
  return {executor, static_cast<Index>(std::min<double>(worthwhile, threads))};
}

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
