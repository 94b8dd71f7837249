// Says which rows of the caller's tensors a thread will need next. They are often kilobytes apart,
// where hardware prefetchers do not follow.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "flashway/kernel/plan.h"
#include "flashway/kernel/rows.h"
#include "flashway/kernel/scratch.h"

namespace flashway::detail {

class Lookahead {
 public:
  Lookahead(const Plan& plan, Arena& arena)
      : plan_(plan),
        starts_(arena.take<std::byte*>(plan.key_block)),
        soon_(make_queue(arena, plan.key_block * std::max<Index>(2, plan.decode_heads))),
        later_(make_queue(
            arena, plan.any_panels ? 4 * plan.panels * panel_lanes + 2 * plan.key_block : 0)) {}

  /// What the next product should prefetch.
  PrefetchQueue* queue() { return soon_.empty() ? &later_ : &soon_; }

  /// Asks for these keys of some of K and V, in place of those that were asked for before.
  void expect_keys(const Task& task, const Tokens& keys,
                   std::initializer_list<const Tensor*> tensors) {
    soon_.clear();
    for (const Tensor* tensor : tensors) add_keys(task, keys, *tensor, soon_);
  }

  /// When there is time: a task's rows of `result`, then what the thread's next task starts with.
  /// That one is a guess, which is right while the threads keep in step.
  void expect_task_end(const Task& task, const Tensor& result,
                       std::initializer_list<const Tensor*> next_inputs) {
    later_.clear();
    add_queries(task, result);
    const Index next = &task - plan_.tasks.data() + plan_.workers;
    if (next >= std::ssize(plan_.tasks)) return;
    const Task& guess = plan_.tasks[to_size(next)];
    if (guess.tiling.decode) return;
    for (const Tensor* tensor : next_inputs) add_queries(guess, *tensor);
    const Tokens first_block = block_after(guess, guess.keys.slice(0, 0));
    for (const Tensor* tensor : {&plan_.call.k, &plan_.call.v}) {
      add_keys(guess, first_block, *tensor, later_);
    }
  }

  /// The task's next block, which may be empty.
  static Tokens block_after(const Task& task, const Tokens& keys) {
    const Index left = task.keys.index + task.keys.count - (keys.index + keys.count);
    return keys.slice(keys.count, std::min(task.tiling.key_block, left));
  }

 private:
  static PrefetchQueue make_queue(Arena& arena, Index capacity) {
    return {arena.take<PrefetchQueue::Region>(capacity), capacity};
  }

  void add_keys(const Task& task, const Tokens& keys, const Tensor& tensor,
                PrefetchQueue& to) const {
    if (tensor.strides.dim != 1) return;
    const Call& call = plan_.call;
    const Index heads = ceil_div(task.heads.size(), call.group());
    const Index together = tensor.strides.heads == tensor.shape.dim ? heads : 1;
    const Index size = size_of(tensor.type);
    key_rows(call, tensor, task.sequence, task.heads.begin / call.group(), keys, starts_);
    for (Index head = 0; head < heads; head += together) {
      for (Index key = 0; key < keys.count; ++key) {
        to.add(starts_[key] + head * tensor.strides.heads * size,
               together * tensor.shape.dim * size);
      }
    }
  }

  void add_queries(const Task& task, const Tensor& tensor) {
    if (tensor.strides.dim != 1) return;
    for (Index query = 0; query < task.queries.count; ++query) {
      for (Index head = task.heads.begin; head < task.heads.end; ++head) {
        later_.add(tensor.address(task.sequence.batch, task.queries.index + query, head),
                   tensor.shape.dim * size_of(tensor.type));
      }
    }
  }

  const Plan& plan_;
  std::byte** starts_;
  PrefetchQueue soon_;
  PrefetchQueue later_;
};

}  // namespace flashway::detail
