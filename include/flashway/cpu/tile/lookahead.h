// Says which rows of the caller's tensors a thread will need next. They are often kilobytes apart,
// where hardware prefetchers do not follow.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "flashway/cpu/kv/reader.h"
#include "flashway/cpu/tile/key_walk.h"

namespace flashway::detail {

/// What a task writes: a row for each query, and in backward two for each key.
struct Results {
  const Tensor* of_queries;
  const Tensor* d_keys = nullptr;
  const Tensor* d_values = nullptr;
};

class Lookahead {
 public:
  Lookahead(const Plan& plan, Arena& arena, const KvReader& k, const KvReader& v)
      : plan_(plan),
        k_(k),
        v_(v),
        soon_(make_queue(arena, plan.key_block * std::max<Index>(4, plan.decode_heads))),
        later_(make_queue(arena,
                          plan.any_panels ? 4 * plan.call.group() + 2 * plan.key_block + 2 : 0)) {}

  /// What the next matmul should prefetch.
  PrefetchQueue* queue() { return soon_.empty() ? &later_ : &soon_; }

  /// Asks for these keys of some of K and V, in place of those that were asked for before.
  void expect_keys(const Task& task, const Tokens& keys,
                   std::initializer_list<const KvReader*> readers) {
    soon_.clear();
    for (const KvReader* reader : readers) reader->prefetch(task, keys, soon_);
  }

  /// Few rows have few matmuls to spread the requests over, so the pace follows the last block.
  /// `more(queue)` adds what else the block needs.
  template <class More>
  void expect_block_after(const Task& task, const KeyBlock& block, const More& more) {
    const Index bursts = this->bursts() - std::exchange(bursts_before_block_, this->bursts());
    soon_.clear();
    more(soon_);
    k_.prefetch(task, block.next, soon_);
    if (plan_.reads_values) v_.prefetch(task, block.next, soon_);
    soon_.spread_over(bursts, tuning::usual_pace,
                      task.gathered != nullptr ? tuning::gathering_pace : tuning::hurried_pace);
  }

  void expect_block_after(const Task& task, const KeyBlock& block) {
    expect_block_after(task, block, [](PrefetchQueue& /*queue*/) {});
  }

  /// Asks, at a lower priority, for a task's results, and then for what the thread's next task
  /// starts with. The pace follows the last task.
  void expect_task_end(const Task& task, const Results& results,
                       std::initializer_list<const Tensor*> next_inputs) {
    const Index bursts = this->bursts() - std::exchange(bursts_before_task_, this->bursts());
    later_.clear();
    add_queries(task, *results.of_queries);
    for (const Tensor* tensor : {results.d_keys, results.d_values}) {
      if (tensor == nullptr || !task.fits_one_tile() || task.tiling.gathers) continue;
      prefetch_rows(*tensor, task.sequence.batch, task.keys, task.kv_heads(plan_.call), later_);
    }
    expect_task_after(task, next_inputs);
    later_.spread_over(bursts, tuning::usual_pace, tuning::hurried_pace);
  }

 private:
  static PrefetchQueue make_queue(Arena& arena, Index capacity) {
    return {arena.take<PrefetchQueue::Region>(capacity), capacity, tuning::usual_pace};
  }

  Index bursts() const { return soon_.bursts() + later_.bursts(); }

  /// Which task comes next is a guess, which is right while the threads keep in step.
  void expect_task_after(const Task& task, std::initializer_list<const Tensor*> inputs) {
    if (task.tiling.gathers) return;
    const Index others = task.ends_a_claim ? (plan_.workers - 1) * plan_.tasks_per_run : 0;
    const Index number = &task - plan_.tasks.data() + 1 + others;
    if (number >= std::ssize(plan_.tasks) || plan_.task(number).tiling.decode) return;
    const Task& next = plan_.task(number);
    for (const Tensor* tensor : inputs) add_queries(next, *tensor);
    const Tokens first_block = next.keys.slice(0, std::min(next.keys.count, next.tiling.key_block));
    if (first_block.count == 0 || next.tiling.gathers ||
        viewers_of(plan_, next).classify(first_block) == Visibility::hidden)
      return;
    for (const KvReader* reader : {&k_, &v_}) reader->prefetch(next, first_block, later_);
  }

  void add_queries(const Task& task, const Tensor& tensor) {
    prefetch_rows(tensor, task.sequence.batch, task.queries, task.heads, later_);
  }

  const Plan& plan_;
  const KvReader& k_;
  const KvReader& v_;
  PrefetchQueue soon_;
  PrefetchQueue later_;
  Index bursts_before_block_ = 0;
  Index bursts_before_task_ = 0;
};

}  // namespace flashway::detail
