// Says which rows of the caller's tensors a thread will need next. They are often kilobytes apart,
// where hardware prefetchers do not follow.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "flashway/cpu/schedule/plan.h"
#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/tile/rows.h"

namespace flashway::detail {

class Lookahead {
 public:
  Lookahead(const Plan& plan, Arena& arena)
      : plan_(plan),
        starts_(arena.take<std::byte*>(plan.key_block)),
        soon_(
            make_queue(arena, plan.key_block * std::max<Index>(2, plan.decode_heads), usual_pace)),
        later_(make_queue(arena,
                          plan.any_panels ? 4 * plan.panels * panel_lanes + 2 * plan.key_block : 0,
                          plan.run > 1 ? hurried_pace : usual_pace)) {}

  /// What the next product should prefetch.
  PrefetchQueue* queue() { return soon_.empty() ? &later_ : &soon_; }

  /// Asks for these keys of some of K and V, in place of those that were asked for before.
  void expect_keys(const Task& task, const Tokens& keys,
                   std::initializer_list<const Tensor*> tensors) {
    soon_.clear();
    for (const Tensor* tensor : tensors) add_keys(task, keys, *tensor, soon_);
  }

  /// When there is time: a task's rows of `result`, then what the thread's next task starts with.
  /// That one is a guess, which is right while the threads keep in step. Where a thread claims
  /// whole sequences, it asks for all of the next one instead.
  void expect_task_end(const Task& task, const Tensor& result,
                       std::initializer_list<const Tensor*> next_inputs) {
    const Index number = &task - plan_.tasks.data();
    if (number % plan_.run != 0) return;
    later_.clear();
    if (plan_.run == 1) add_queries(task, result);
    const Index next = number + plan_.workers * plan_.run;
    if (next >= std::ssize(plan_.tasks)) return;
    Task guess = plan_.tasks[to_size(next)];
    if (guess.tiling.decode) return;
    if (plan_.run > 1) {
      guess.heads.end = plan_.call.heads();
      add_queries(guess, result);
    }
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
  // Lines for each register tile: few enough that none has to wait for a free miss buffer, or all
  // that a short sequence needs.
  static constexpr Index usual_pace = 10;
  static constexpr Index hurried_pace = 32;

  static PrefetchQueue make_queue(Arena& arena, Index capacity, Index pace) {
    return {arena.take<PrefetchQueue::Region>(capacity), capacity, pace};
  }

  /// Adds `heads` rows for each token, whose first lies at start_of(its number).
  template <class Start>
  static void add_rows(const Tensor& tensor, Index tokens, Index heads, const Start& start_of,
                       PrefetchQueue& to) {
    if (tensor.strides.dim != 1) return;
    const Index together = tensor.strides.heads == tensor.shape.dim ? heads : 1;
    const Index size = size_of(tensor.type);
    const Index bytes = together * tensor.shape.dim * size;
    for (Index head = 0; head < heads; head += together) {
      const Index skip = head * tensor.strides.heads * size;
      for (Index token = 0; token < tokens; ++token) to.add(start_of(token) + skip, bytes);
    }
  }

  void add_keys(const Task& task, const Tokens& keys, const Tensor& tensor,
                PrefetchQueue& to) const {
    const Call& call = plan_.call;
    key_rows(call, tensor, task.sequence, task.heads.begin / call.group(), keys, starts_);
    add_rows(
        tensor, keys.count, ceil_div(task.heads.size(), call.group()),
        [&](Index key) { return starts_[key]; }, to);
  }

  void add_queries(const Task& task, const Tensor& tensor) {
    const auto start_of = [&](Index query) {
      return tensor.address(task.sequence.batch, task.queries.index + query, task.heads.begin);
    };
    add_rows(tensor, task.queries.count, task.heads.size(), start_of, later_);
  }

  const Plan& plan_;
  std::byte** starts_;
  PrefetchQueue soon_;
  PrefetchQueue later_;
};

}  // namespace flashway::detail
