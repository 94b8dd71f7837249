// Says which rows of the caller's tensors a thread will need next. They are often kilobytes apart,
// where hardware prefetchers do not follow.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "flashway/cpu/kv/reader.h"
#include "flashway/cpu/tile/key_walk.h"

namespace flashway::detail {

class Lookahead {
 public:
  Lookahead(const Plan& plan, Arena& arena, const KvReader& k, const KvReader& v)
      : plan_(plan),
        k_(k),
        v_(v),
        soon_(make_queue(arena, plan.key_block * std::max<Index>(2, plan.decode_heads),
                         tuning::usual_pace)),
        later_(make_queue(
            arena, plan.any_panels ? 4 * plan.panels * panel_lanes + 2 * plan.key_block : 0,
            plan.tasks_per_sequence > 1 ? tuning::hurried_pace : tuning::usual_pace)) {}

  /// What the next matmul should prefetch.
  PrefetchQueue* queue() { return soon_.empty() ? &later_ : &soon_; }

  /// Asks for these keys of some of K and V, in place of those that were asked for before.
  void expect_keys(const Task& task, const Tokens& keys,
                   std::initializer_list<const KvReader*> readers) {
    soon_.clear();
    for (const KvReader* reader : readers) reader->prefetch(task, keys, soon_);
  }

  void expect_block_after(const Task& task, const KeyBlock& block) {
    expect_keys(task, block.next, {&k_});
    if (plan_.reads_values) v_.prefetch(task, block.next, soon_);
  }

  /// Asks, at a lower priority, for a task's rows of `result`, and then for what the thread's next
  /// task starts with. Which task comes next is a guess, which is right while the threads keep in
  /// step. Where a thread claims whole sequences, it asks for all of the next sequence instead.
  void expect_task_end(const Task& task, const Tensor& result,
                       std::initializer_list<const Tensor*> next_inputs) {
    const Index number = &task - plan_.tasks.data();
    const Index unit = plan_.tasks_per_sequence;
    if (number % unit != 0) return;
    later_.clear();
    if (unit == 1) add_queries(task, result);
    Index next = number + unit;
    if (plan_.task(next - 1).ends_a_claim) next += (plan_.workers - 1) * plan_.tasks_per_run;
    if (next >= std::ssize(plan_.tasks)) return;
    Task guess = plan_.task(next);
    if (guess.tiling.decode) return;
    if (unit > 1) {
      guess.heads.end = plan_.call.heads();
      add_queries(guess, result);
    }
    for (const Tensor* tensor : next_inputs) add_queries(guess, *tensor);
    const Tokens first_block =
        guess.keys.slice(0, std::min(guess.keys.count, guess.tiling.key_block));
    if (first_block.count == 0 ||
        viewers_of(plan_, guess).classify(first_block) == Visibility::hidden)
      return;
    for (const KvReader* reader : {&k_, &v_}) reader->prefetch(guess, first_block, later_);
  }

 private:
  static PrefetchQueue make_queue(Arena& arena, Index capacity, Index pace) {
    return {arena.take<PrefetchQueue::Region>(capacity), capacity, pace};
  }

  void add_queries(const Task& task, const Tensor& tensor) {
    const auto start_of = [&](Index query) {
      return tensor.address(task.sequence.batch, task.queries.index + query, task.heads.begin);
    };
    prefetch_rows(tensor, task.queries.count, task.heads.size(), start_of, later_);
  }

  const Plan& plan_;
  const KvReader& k_;
  const KvReader& v_;
  PrefetchQueue soon_;
  PrefetchQueue later_;
};

}  // namespace flashway::detail
