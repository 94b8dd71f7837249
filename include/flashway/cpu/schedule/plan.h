// A call's tasks and threads, and the most scratch that any task needs.
#pragma once

#include <cmath>
#include <span>

#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/schedule/tiling.h"
#include "flashway/cpu/schedule/visible_keys.h"
#include "flashway/executor.h"

namespace flashway::detail {

/// Whether a sequence gathers its keys, and how.
struct Gathering {
  Index queries = 0;     ///< Those that share a panel; 0 if the sequence takes tiles.
  Index keys = 0;        ///< About as many as a panel sees.
  bool decodes = false;  ///< Whether forward takes the decode matmuls.
};

/// What the loops need to know besides their own task.
struct Plan {
  const Call& call;
  const ErasedMask& mask;
  MatmulTraits matmul;  ///< Of the kind that multiplies panels.
  const Kernels& simd = select_kernels();
  float scale = call.options.scale.value_or(
      static_cast<float>(1 / std::sqrt(static_cast<double>(call.dim()))));

  bool reads_values = true;

  const Gathering* gatherings = nullptr;  ///< For each sequence, or null if none gathers.

  Executor* executor = nullptr;  ///< Null if the calling thread works alone.
  Index workers = 1;
  std::span<Task> tasks{};
  const Index* turns = nullptr;  ///< Forward's tasks by number, if they run out of their order.
  Index tasks_per_sequence = 1;  ///< More if sequences are so short that a thread takes each whole.
  Index tasks_per_run = 1;       ///< Those of as many such sequences as a thread claims at a time.
  Index split_rows = 0;          ///< Of all forward tasks that have only a split of their keys.

  // The most that any task needs.
  Index panels = 0;
  Index key_block = 0;
  Index keys = 0;
  Index blocks = 0;
  Index decode_heads = 0;  ///< KV heads; 0 if no task decodes.
  bool any_panels = false;

  Gathering gathering(const Sequence& sequence) const {
    return gatherings != nullptr ? gatherings[sequence.number] : Gathering{};
  }

  const Task& task(Index number) const { return tasks[to_size(number)]; }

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

}  // namespace flashway::detail
