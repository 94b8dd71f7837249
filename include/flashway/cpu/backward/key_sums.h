// dK and dV, which all tasks of a KV head add to: in float, a panel at a time, in order, and
// rounded once.
#pragma once

#include <algorithm>
#include <mutex>
#include <numeric>

#include "flashway/cpu/schedule/ordered_reduction.h"
#include "flashway/cpu/schedule/plan.h"
#include "flashway/cpu/tile/rows.h"

namespace flashway::detail {

/// dK and dV from some key on. One that is not asked for is null.
struct KeyGradients {
  Matrix d_keys{};
  Matrix d_values{};
};

/// Shared by the threads of a call.
class KeySums {
 public:
  KeySums(const Plan& plan, Arena& arena, const GradientCall& d, OrderedReduction& reduction)
      : plan_(plan),
        call_(plan.call),
        d_(d),
        reduction_(reduction),
        kv_heads_(arena.take_filled(std::ssize(plan.tasks), KvHead())) {
    for (Index number = 0; number < std::ssize(plan.tasks); ++number)
      kv_heads_[number].oldest = number;
    // No more KV heads are under way than there are threads, so that many slots are enough.
    const auto is_first = [&](const Task& task) {
      return &task == &plan.task(task.kv_head_tasks.begin) && is_shared(task);
    };
    free_count_ = std::min<Index>(plan.workers, std::ranges::count_if(plan.tasks, is_first));
    free_slots_ = arena.take<Index>(free_count_);
    std::iota(free_slots_, free_slots_ + free_count_, 0);
    d_keys_ = arena.dense_matrices(d.k.given() ? free_count_ : 0, plan.keys, call_.dim());
    d_values_ = arena.dense_matrices(d.v.given() ? free_count_ : 0, plan.keys, call_.v_dim());
  }

  /// A task that has all queries of its KV head in one tile shares nothing, and needs only write().
  static bool is_shared(const Task& task) {
    return task.kv_head_tasks.size() > 1 || !task.fits_one_tile() || task.tiling.gathers;
  }

  /// The first task of a KV head takes a slot for its sums.
  void begin_task(Index number) {
    const Task& task = plan_.task(number);
    if (number != task.kv_head_tasks.begin || !is_shared(task)) return;
    {
      const std::scoped_lock lock(mutex_);
      kv_heads_[number].slot = free_slots_[--free_count_];
    }
    if (d_.k.given()) zero(d_keys_[kv_heads_[number].slot], task.keys.count);
    if (d_.v.given()) zero(d_values_[kv_heads_[number].slot], task.keys.count);
  }

  /// The sums of a block, once the tasks before this one have added to them.
  KeyGradients wait_for(Index number, const Tokens& keys) {
    if (!d_.k.given() && !d_.v.given()) return {};
    const Task& task = plan_.task(number);
    KvHead& kv_head = kv_heads_[task.kv_head_tasks.begin];
    reduction_.wait(
        number, keys.index + keys.count, [](Index /*other*/) { return true; }, kv_head.oldest);
    return sums_from(kv_head.slot, keys.index - task.keys.index);
  }

  /// Waits for the earlier tasks, and adds a part that was computed meanwhile.
  void add_block(Index number, const Task& task, const Tokens& keys, const KeyGradients& part) {
    const Index first = task.key_index(keys.index);
    const Index last = task.key_index(keys.index + keys.count - 1);
    const KeyGradients sums = wait_for(number, {.index = first, .count = last + 1 - first});
    const auto add = [&](Matrix from, Index width, Matrix to) {
      if (task.gathered == nullptr)
        return plan_.simd.add_rows(from, nullptr, keys.count, width, to);
      for (Index key = 0; key < keys.count; ++key) {
        plan_.simd.add_rows(from.from(key), nullptr, 1, width,
                            to.from(task.key_index(keys.index + key) - first));
      }
    };
    if (d_.k.given()) add(part.d_keys, call_.dim(), sums.d_keys);
    if (d_.v.given()) add(part.d_values, call_.v_dim(), sums.d_values);
  }

  /// Asks for the sums of gathered keys. A task knows where they are once it has added to some.
  void prefetch(const Task& task, const Tokens& keys, PrefetchQueue& queue) const {
    if (!d_.k.given() && !d_.v.given()) return;
    const Index slot = kv_heads_[task.kv_head_tasks.begin].slot;
    for (Index key = keys.index; key < keys.index + keys.count; ++key) {
      const KeyGradients sums = sums_from(slot, task.key_index(key) - task.sequence.keys.index);
      if (d_.k.given()) queue.add(sums.d_keys.data, call_.dim() * Index{sizeof(float)});
      if (d_.v.given()) queue.add(sums.d_values.data, call_.v_dim() * Index{sizeof(float)});
    }
  }

  /// The last task of a KV head to finish writes its dK and dV.
  void end_task(const Task& task) {
    KvHead& kv_head = kv_heads_[task.kv_head_tasks.begin];
    std::unique_lock lock(mutex_);
    if (++kv_head.finished < task.kv_head_tasks.size()) return;
    lock.unlock();
    write(task, sums_from(kv_head.slot, 0));
    lock.lock();
    free_slots_[free_count_++] = kv_head.slot;
  }

  /// Rounds the finished sums of a KV head into the call's dK and dV.
  void write(const Task& task, const KeyGradients& sums) const {
    if (d_.k.given()) write(task, sums.d_keys, plan_.scale, d_.k);
    if (d_.v.given()) write(task, sums.d_values, 1.0f, d_.v);
  }

 private:
  /// A KV head's state, indexed by the number of its first task.
  struct KvHead {
    Index slot = 0;
    Index finished = 0;
    Index oldest = 0;  ///< Its tasks before this one are finished.
  };

  KeyGradients sums_from(Index slot, Index key) const {
    return {d_.k.given() ? d_keys_[slot].from(key) : Matrix{},
            d_.v.given() ? d_values_[slot].from(key) : Matrix{}};
  }

  void write(const Task& task, Matrix sums, float factor, const Tensor& tensor) const {
    const Index head = task.heads.begin / call_.group();
    for (Index skip = 0; skip < task.keys.count; skip += panel_lanes) {
      const Panel keys{{head, head + 1},
                       task.keys.slice(skip, std::min(panel_lanes, task.keys.count - skip))};
      plan_.simd.of(tensor.type)
          .write(sums.from(skip), &factor, 0, PanelRows(tensor, task.sequence.batch, keys));
    }
  }

  const Plan& plan_;
  const Call& call_;
  const GradientCall& d_;
  OrderedReduction& reduction_;
  KvHead* kv_heads_;
  Matrices d_keys_{};
  Matrices d_values_{};
  std::mutex mutex_;  ///< For the free slots and the counts of finished tasks.
  Index* free_slots_ = nullptr;
  Index free_count_ = 0;
};

}  // namespace flashway::detail
