// Shares a call of the indexer out among threads. Each score is summed in one order, and ties go by
// index, so no result depends on how it is shared out.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <exception>
#include <functional>
#include <memory>
#include <vector>

#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/schedule/threads.h"
#include "flashway/indexer/call.h"

namespace flashway::detail {

/// Some queries of one sequence against all its keys, or against one *split* of them.
struct IndexerTask {
  Sequence sequence;
  Tokens queries;
  Tokens keys;
  Index split = 0;
  Index splits = 1;  ///< The splits of the same queries are neighbours, in the order of their keys.

  double pairs() const { return static_cast<double>(queries.count * keys.count); }
  MaskTile tile(const Tokens& some) const {
    return {sequence.batch, sequence.number, 0, queries, some};
  }
};

class IndexerPlan {
 public:
  IndexerPlan(const IndexerCall& indexer_call, const ErasedMask& erased_mask)
      : call(indexer_call), mask(erased_mask), pairs(call.pairs()) {
    std::vector<IndexerTask> whole = list_blocks_of_queries();
    std::sort(whole.begin(), whole.end(),
              [](const IndexerTask& a, const IndexerTask& b) { return a.pairs() > b.pairs(); });
    double all = 0;
    for (const IndexerTask& task : whole) all += task.pairs();
    threads_ =
        threads_worth(call.options.executor, all * static_cast<double>(call.heads() * call.dim()));
    // Only a task above this size is split, so the splits are at most 8 for each thread.
    const double most =
        threads_.workers > 1 ? all / static_cast<double>(4 * threads_.workers) : all;
    for (const IndexerTask& task : whole)
      add_splits(task,
                 task.pairs() > most ? static_cast<Index>(std::ceil(task.pairs() / most)) : 1);
  }

  /// Builds a `Worker` for each thread, which takes the last of the call's memory, and then calls
  /// worker.run(task number) for each task.
  template <class Worker, class... Shared>
  void run(Arena& arena, const Shared&... shared) const {
    const Index count = std::min<Index>(threads_.workers, std::ssize(tasks));
    auto** const workers = arena.take<Worker*>(count);
    for (Index number = 0; number < count; ++number)
      workers[number] = std::construct_at(arena.take<Worker>(1), *this, arena, shared...);
    std::atomic<std::size_t> next = 0;
    std::atomic<bool> failed = false;
    std::exception_ptr failure;
    const auto job = [&](int number) noexcept {
      const FloatMode mode;
      try {
        for (std::size_t task = next++; task < tasks.size() && !failed; task = next++)
          workers[number]->run(task);
      } catch (...) {  // From the user's mask.
        if (!failed.exchange(true)) failure = std::current_exception();
      }
    };
    if (count == 1) job(0);
    if (count > 1) threads_.executor->run(static_cast<int>(count), std::cref(job));
    if (failure) std::rethrow_exception(failure);
  }

  const IndexerCall& call;
  const ErasedMask& mask;
  const Call pairs;
  std::vector<IndexerTask> tasks;
  Index most_queries = 0;  ///< Of any task.

 private:
  std::vector<IndexerTask> list_blocks_of_queries() {
    // A task's queries share the work of transposing the keys, and stay in the second-level cache.
    constexpr Index cached_floats = 65536;
    const Index block =
        std::clamp<Index>(cached_floats / (call.heads() * call.dim()), 1, word_bits);
    std::vector<IndexerTask> blocks;
    for (Index number = 0; number < pairs.sequences() && call.q.shape.seq > 0; ++number) {
      const Sequence sequence = sequence_at(pairs, number);
      for (Index skip = 0; skip < sequence.queries.count; skip += block) {
        const Index count = std::min(block, sequence.queries.count - skip);
        blocks.push_back({sequence, sequence.queries.slice(skip, count), sequence.keys});
        drop_hidden_ends(blocks.back());
        most_queries = std::max(most_queries, count);
      }
    }
    return blocks;
  }

  /// Drops runs of ever fewer tiles from both ends, so that splits share the keys that are seen.
  void drop_hidden_ends(IndexerTask& task) const {
    Tokens& keys = task.keys;
    const auto hides = [&](Index skip, Index count) {
      return count <= keys.count &&
             mask.classify(task.tile(keys.slice(skip, count))) == Visibility::hidden;
    };
    for (auto run = static_cast<Index>(std::bit_floor(to_size(keys.count))); run >= word_bits;
         run /= 2) {
      if (hides(0, run)) keys = keys.slice(run, keys.count - run);
      if (hides(keys.count - run, run)) keys.count -= run;
    }
  }

  void add_splits(IndexerTask task, Index wanted) {
    const Tokens all = task.keys;
    const Index size = std::max(word_bits, round_up(ceil_div(all.count, wanted), word_bits));
    task.splits = std::max<Index>(1, ceil_div(all.count, size));
    for (; task.split < task.splits; ++task.split) {
      task.keys = all.slice(task.split * size, std::min(size, all.count - task.split * size));
      tasks.push_back(task);
    }
  }

  Threads threads_;
};

}  // namespace flashway::detail
