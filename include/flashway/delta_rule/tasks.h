// Shares a call of the delta rule out among threads. Heads are independent, and so are the columns
// of a state, so no result depends on how they are shared out.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>

#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/schedule/threads.h"
#include "flashway/cpu/tile/rows.h"
#include "flashway/delta_rule/call.h"

namespace flashway::detail {

/// Longer chunks suit the GEMMs better, but the work on a chunk's pairs of tokens grows with them.
inline constexpr Index chunk_tokens = 16;

/// One head of one sequence, or some of its columns: the channels of v.
struct DeltaHead {
  DeltaSequence sequence;
  Index head;
  Index key_head;
  Range columns;

  Index chunks() const { return ceil_div(sequence.tokens.size(), chunk_tokens); }
  Range chunk(Index number) const {
    const Index begin = sequence.tokens.begin + number * chunk_tokens;
    return {std::min(begin, sequence.tokens.end),
            std::min(begin + chunk_tokens, sequence.tokens.end)};
  }
};

inline Index longest_sequence(const DeltaCall& call) {
  Index longest = 0;
  for (Index number = 0; number < call.sequences(); ++number)
    longest = std::max(longest, call.sequence(number).tokens.size());
  return longest;
}

/// `products` is how many times the pass multiplies a state for each token.
inline Threads threads_worth(const DeltaCall& call, double products) {
  constexpr Index tokens_per_read = 4;  // Reading and writing a state takes as long as these.
  double tokens = 0;
  for (Index number = 0; number < call.sequences(); ++number)
    tokens += static_cast<double>(call.sequence(number).tokens.size() + tokens_per_read);
  return threads_worth(
      call.options.executor,
      products * tokens * static_cast<double>(call.heads() * call.dim() * call.v_dim()));
}

/// Builds a `Worker` for each thread, which takes all the call's memory, and then calls
/// run(worker, task) for each task.
template <class Worker, class Results, class Run>
void run_tasks(const DeltaCall& call, const Results& results, Threads threads, Index tasks,
               const Run& run) {
  const FloatMode mode;
  Arena arena(call.options.workspace);
  const Index count = std::min(threads.workers, tasks);
  auto** const workers = arena.take<Worker*>(count);
  for (Index number = 0; number < count; ++number)
    workers[number] = std::construct_at(arena.take<Worker>(1), call, results, arena);
  std::atomic<Index> next = 0;
  const auto job = [&](int number) noexcept {
    // Products of decays pass through the subnormal range all the time.
    const FloatMode flushing(Subnormals::may_be_flushed);
    for (Index task = next++; task < tasks; task = next++) run(*workers[number], task);
  };
  if (count == 1) job(0);
  if (count > 1) threads.executor->run(static_cast<int>(count), std::cref(job));
}

/// With fewer heads than threads, each head's columns are shared out too.
template <class Worker>
void run_forward_tasks(const DeltaCall& call, const DeltaResults& results) {
  constexpr Index least_columns = 32;
  const Threads threads = threads_worth(call, 3);
  const Index heads = call.sequences() * call.heads();
  const Index wanted_parts = std::max<Index>(1, threads.workers / std::max<Index>(1, heads));
  const Index columns = round_up(ceil_div(call.v_dim(), wanted_parts), least_columns);
  const Index parts = ceil_div(call.v_dim(), columns);
  run_tasks<Worker>(call, results, threads, heads * parts, [&](Worker& worker, Index task) {
    const Index head = task / parts % call.heads();
    const Index first = task % parts * columns;
    worker.run({call.sequence(task / parts / call.heads()),
                head,
                call.key_head_of(head),
                {first, std::min(first + columns, call.v_dim())}});
  });
}

/// The heads of a group add to the same dQ and dK, so one thread takes them in turn.
template <class Worker>
void run_backward_tasks(const DeltaCall& call, const DeltaGradients& d) {
  const Index key_heads = call.k.shape.heads;
  run_tasks<Worker>(
      call, d, threads_worth(call, 10), call.sequences() * key_heads,
      [&](Worker& worker, Index task) {
        const Index key_head = task % key_heads;
        for (Index head = key_head * call.group(); head < (key_head + 1) * call.group(); ++head)
          worker.run({call.sequence(task / key_heads), head, key_head, {0, call.v_dim()}});
      });
}

/// Zeroes the tokens that no sequence has.
inline void zero_unused_rows(const DeltaCall& call, const Tensor& tensor) {
  const Ints starts = call.lengths.bounds.begins;
  for (Index batch = 0; batch < tensor.shape.batch; ++batch) {
    const Range used = call.lengths.packed ? Range{starts[0], starts[call.sequences()]}
                                           : call.sequence(batch).tokens;
    zero(tensor, batch, {0, used.begin});
    zero(tensor, batch, {used.end, tensor.shape.seq});
  }
}

}  // namespace flashway::detail
