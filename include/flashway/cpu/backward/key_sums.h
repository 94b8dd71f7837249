// The gradients that several tasks add to: dK, dV, dBias and dSinks. All are summed in float or
// better, in a fixed order, and rounded once.
#pragma once

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>

#include "flashway/cpu/schedule/plan.h"
#include "flashway/cpu/schedule/turnstile.h"
#include "flashway/cpu/tile/denominator.h"
#include "flashway/cpu/tile/rows.h"

namespace flashway::detail {

/// Shared by the threads of a call.
class GradientSums {
 public:
  GradientSums(const Plan& plan, Arena& arena, const GradientCall& gradients)
      : d(gradients),
        plan_(plan),
        call_(plan.call),
        turnstile_(std::ssize(plan.tasks), arena),
        families_(arena.take<Family>(std::ssize(plan.tasks))),
        sink_terms_(arena.take<float>(d.sinks.empty() ? 0 : call_.lse.size())) {
    // No more KV heads are under way than there are threads, so that many slots are enough.
    const auto is_eldest = [&](const Task& task) { return &task == &task_at(task.siblings.begin); };
    free_count_ = std::min<Index>(plan.workers, std::ranges::count_if(plan.tasks, is_eldest));
    free_slots_ = arena.take<Index>(free_count_);
    d_keys_ = arena.dense_blocks(d.k.given() ? free_count_ : 0, plan.keys, call_.dim());
    d_values_ = arena.dense_blocks(d.v.given() ? free_count_ : 0, plan.keys, call_.v_dim());
    if (families_ == nullptr) return;
    std::fill_n(families_, plan.tasks.size(), Family());
    std::iota(free_slots_, free_slots_ + free_count_, 0);
  }

  const GradientCall& d;

  /// Zeroes what is added to, and what no task writes.
  void begin_call() const {
    for (Index batch = 0; !is_empty(d.bias.shape) && batch < d.bias.shape.batch; ++batch) {
      zero(d.bias, batch, {0, d.bias.shape.heads});
    }
    if (!d.sinks.empty()) std::fill_n(sink_terms_, call_.lse.size(), 0.0f);
    for (const Tensor* tensor : {&d.q, &d.k, &d.v}) {
      for_each_unused(call_, *tensor, tensor == &d.q ? &Sequence::queries : &Sequence::keys,
                      [&](Index batch, Range tokens) { zero(*tensor, batch, tokens); });
    }
  }

  /// The first task of a KV head takes a slot for its dK and dV.
  void begin_task(Index number) {
    const Task& task = task_at(number);
    if (number != task.siblings.begin) return;
    {
      const std::scoped_lock lock(mutex_);
      families_[number].slot = free_slots_[--free_count_];
    }
    if (d.k.given()) zero(d_keys_[families_[number].slot], task.keys.count);
    if (d.v.given()) zero(d_values_[families_[number].slot], task.keys.count);
  }

  void begin_block(Index number, const Tokens& keys) {
    turnstile_.advance(number, keys.index);
    if (!d.bias.given()) return;
    const Index end = d.bias.shape.keys == 1 ? Turnstile::past_all_keys : keys.index + keys.count;
    turnstile_.wait(number, end,
                    [&](Index other) { return share_bias(task_at(number), task_at(other)); });
  }

  /// Adds a tile's [lane][key] rows to dBias. Lane by lane, since they may be the same row.
  void add_bias(const Task& task, const Panel& panel, const Tokens& keys, Matrix rows,
                float factor) const {
    const Index step = d.bias.strides.keys;
    panel.for_each_lane([&](Index lane, Index head, Index query) {
      auto* const target = reinterpret_cast<float*>(
          d.bias.address(task.sequence.batch, head, panel.queries.index + query, keys.index));
      const float* const row = rows.row(lane);
      if (d.bias.shape.keys == 1) {  // Rounded once a row, since its terms mostly cancel.
        *target += factor * static_cast<float>(std::accumulate(row, row + keys.count, 0.0));
      } else {
        for (Index key = 0; key < keys.count; ++key) target[key * step] += factor * row[key];
      }
    });
  }

  /// Adds one task's part of a block's dK and dV.
  void add_block(Index number, const Tokens& keys, Matrix d_keys, Matrix d_values) {
    if (!d.k.given() && !d.v.given()) return;
    const Task& task = task_at(number);
    turnstile_.wait(number, keys.index + keys.count,
                    [&](Index other) { return other >= task.siblings.begin; });
    const Index slot = families_[task.siblings.begin].slot;
    const auto add = [&](Matrix part, Matrix sums, Index width) {
      plan_.simd.add_rows(part, nullptr, keys.count, width,
                          sums.from(keys.index - task.keys.index));
    };
    if (d.k.given()) add(d_keys, d_keys_[slot], call_.dim());
    if (d.v.given()) add(d_values, d_values_[slot], call_.v_dim());
  }

  /// A row's gradient for its head's largest sink.
  void set_sink_term(Index row, float term) const { sink_terms_[row] = term; }

  /// The last task of a KV head to finish writes its dK and dV. `starts` has room for a key block.
  void end_task(Index number, std::byte** starts) {
    turnstile_.advance(number, Turnstile::past_all_keys);
    const Task& task = task_at(number);
    Family& family = families_[task.siblings.begin];
    std::unique_lock lock(mutex_);
    if (++family.finished < task.siblings.size()) return;
    lock.unlock();
    if (d.k.given()) write(task, d_keys_[family.slot], plan_.scale, d.k, starts);
    if (d.v.given()) write(task, d_values_[family.slot], 1.0f, d.v, starts);
    lock.lock();
    free_slots_[free_count_++] = family.slot;
  }

  void end_call() const {
    std::fill(d.sinks.begin(), d.sinks.end(), 0.0f);
    for (Index head = 0; !d.sinks.empty() && !call_.lse.empty() && head < call_.heads(); ++head) {
      double total = 0;
      for (Index batch = 0; batch < call_.q.shape.batch; ++batch) {
        const float* const terms = sink_terms_ + call_.row_index(batch, head, 0);
        total = std::accumulate(terms, terms + call_.q.shape.seq, total);
      }
      const Span<const float> sinks = call_.sinks_of(head);
      const float largest = Denominator::of(sinks).max;
      float* target = d.sinks.data() + (sinks.data() - call_.sinks.logits.data());
      for (const float sink : sinks)
        *target++ += static_cast<float>(total) * std::exp(sink - largest);
    }
  }

  void abandon() { turnstile_.abandon(); }

 private:
  /// The state of a KV head's tasks, kept at the first one's number.
  struct Family {
    Index slot = 0;
    Index finished = 0;
  };

  const Task& task_at(Index number) const { return plan_.tasks[to_size(number)]; }

  bool share_bias(const Task& a, const Task& b) const {
    const auto indices = [](const Tokens& tokens) {
      return Range{tokens.index, tokens.index + tokens.count};
    };
    const PairAxes& shape = d.bias.shape;
    return (shape.batch == 1 || a.sequence.batch == b.sequence.batch) &&
           (shape.heads == 1 || a.heads.overlaps(b.heads)) &&
           (shape.queries == 1 || indices(a.queries).overlaps(indices(b.queries))) &&
           (shape.keys == 1 || indices(a.keys).overlaps(indices(b.keys)));
  }

  void write(const Task& task, Matrix sums, float factor, const Tensor& tensor,
             std::byte** starts) const {
    const Index kv_head = task.heads.begin / call_.group();
    for (Index skip = 0; skip < task.keys.count; skip += plan_.key_block) {
      const Tokens keys = task.keys.slice(skip, std::min(plan_.key_block, task.keys.count - skip));
      plan_.simd.of(tensor.type)
          .write(sums.from(skip), &factor, 0,
                 key_rows(call_, tensor, task.sequence, kv_head, keys, starts));
    }
  }

  const Plan& plan_;
  const Call& call_;
  Turnstile turnstile_;
  Family* families_;
  float* sink_terms_;
  Blocks d_keys_{};
  Blocks d_values_{};
  std::mutex mutex_;  ///< For the free slots and the families' counts.
  Index* free_slots_ = nullptr;
  Index free_count_ = 0;
};

}  // namespace flashway::detail
