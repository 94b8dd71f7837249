// Adds tiles to a tensor of pairs, summed over its axes of size 1: dBias, or the weights.
//
// Where other tasks add to the same elements, a task first sums a block by itself, or a thread a
// run of short sequences. It then waits only for its turn to add that.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>

#include "flashway/cpu/schedule/ordered_reduction.h"
#include "flashway/cpu/tile/visibility.h"

namespace flashway::detail {

inline void zero(const PairTensor& tensor) {
  for (Index batch = 0; !is_empty(tensor.shape) && batch < tensor.shape.batch; ++batch) {
    zero(tensor, batch, {0, tensor.shape.heads});
  }
}

/// Whether two tasks have rows that lie in the same place in a tensor of this shape.
inline bool share_rows(const PairAxes& shape, const Task& a, const Task& b) {
  return (shape.batch == 1 || a.sequence.batch == b.sequence.batch) &&
         (shape.heads == 1 || a.heads.overlaps(b.heads)) &&
         (shape.queries == 1 || indices_of(a.queries).overlaps(indices_of(b.queries)));
}

/// One thread's way to add to it. The tensor may be left out, and then nothing is done.
class PairSums {
 public:
  PairSums(const Plan& plan, Arena& arena, const PairTensor& sums, OrderedReduction& reduction)
      : plan_(plan), result_(sums), sums_(sums), reduction_(reduction) {
    if (!sums.given()) return;
    const Axes& q = plan.call.q.shape;
    const Index most_rows = plan.panels * panel_lanes;
    transposed_ = arena.matrix(panel_lanes, plan.key_block);
    if (sums.shape.keys == 1) {
      row_totals_ = arena.take<double>(most_rows);
    } else if (const auto [batch, heads, queries, keys] = sums.shape;
               plan.tasks_per_run > plan.tasks_per_sequence && batch == 1 &&
               heads * queries * keys <= tuning::most_copied_sums) {
      copy_ = arena.matrix(heads * queries, keys);
      zero(copy_, heads * queries);
      sums_ = erase(copy_.data, ElementType::f32, sums.shape,
                    {0, queries * copy_.pitch, copy_.pitch, 1});
    } else if (sums.shape != PairAxes{q.batch, q.heads, q.seq, sums.shape.keys}) {
      block_ = arena.matrix(most_rows, plan.key_block);
    }
  }

  void begin_task(Index number) {
    number_ = number;
    task_ = &plan_.task(number);
    queries_ = sums_.shape.queries == 1 ? 1 : task_->queries.count;
    rows_ = queries_ * (sums_.shape.heads == 1 ? 1 : task_->heads.size());
    if (row_totals_ != nullptr) std::fill_n(row_totals_, rows_, 0.0);
  }

  /// Gathered keys are no block, so each run of them counts as one.
  void add_tile(const VisibleTile& at, float* tile, float factor) {
    at.for_each_run([&](const VisibleTile& run, Index start) {
      add_run(run, tile + start, factor);
      if (at.gathered != nullptr) end_block(run.keys);
    });
  }

  void end_block(const Tokens& keys) {
    if (!std::exchange(holds_a_block_, false)) return;
    reduction_.wait(number_, keys.index + keys.count, [&](Index other) {
      const Task& task = plan_.task(other);
      return share_rows(sums_.shape, *task_, task) &&
             indices_of(task.keys).overlaps(indices_of(keys));
    });
    for (Index first = 0; first < rows_; first += panel_lanes) {
      PerLane<std::byte*> starts;
      const Index count = std::min(panel_lanes, rows_ - first);
      for (Index i = 0; i < count; ++i) starts[to_size(i)] = address(first + i, keys.index);
      select_pair_kernels().add_to_tensor(block_.from(first), 1.0f,
                                          {starts.data(), count, keys.count, sums_.strides.keys});
    }
  }

  void end_task() const {
    if (copy_.data != nullptr) add_copy_if_run_ends();
    if (row_totals_ == nullptr) return;
    reduction_.wait(number_, OrderedReduction::finished, [&](Index other) {
      return share_rows(sums_.shape, *task_, plan_.task(other));
    });
    for (Index row = 0; row < rows_; ++row) {
      *reinterpret_cast<float*>(address(row, 0)) += static_cast<float>(row_totals_[row]);
    }
  }

 private:
  void add_run(const VisibleTile& at, float* tile, float factor) {
    plan_.simd.transpose({tile, panel_lanes}, at.tile.keys, at.tile.lanes, transposed_);
    if (row_totals_ != nullptr) {  // In double, since the terms of dBias mostly cancel.
      at.panel.for_each_lane([&](Index lane, Index head, Index query) {
        const float* const terms = transposed_.row(lane);
        row_totals_[row_of(at, head, query)] +=
            factor * std::accumulate(terms, terms + at.keys.count, 0.0);
      });
    } else if (block_.data == nullptr) {
      select_pair_kernels().add_to_tensor(
          transposed_, factor, PanelRows(sums_, task_->sequence.batch, at.panel, at.keys));
    } else {
      if (!std::exchange(holds_a_block_, true)) zero(block_, rows_);
      PerLane<std::byte*> starts;
      at.panel.for_each_lane([&](Index lane, Index head, Index query) {
        starts[to_size(lane)] =
            reinterpret_cast<std::byte*>(block_.row(row_of(at, head, query)) + at.skip);
      });
      select_pair_kernels().add_to_tensor(transposed_, factor,
                                          {starts.data(), at.tile.lanes, at.keys.count, 1});
    }
  }

  void add_copy_if_run_ends() const {
    if (!task_->ends_a_claim) return;
    reduction_.wait(number_, OrderedReduction::finished, [](Index /*other*/) { return true; });
    const PairAxes& shape = result_.shape;
    for (Index row = 0; row < shape.heads * shape.queries; ++row) {
      std::byte* const start = result_.address(0, row / shape.queries, row % shape.queries);
      select_pair_kernels().add_to_tensor(copy_.from(row), 1.0f,
                                          {&start, 1, shape.keys, result_.strides.keys});
    }
    zero(copy_, shape.heads * shape.queries);
  }

  /// Among the task's rows that differ in the tensor.
  Index row_of(const VisibleTile& at, Index head, Index query) const {
    return (sums_.shape.heads == 1 ? 0 : head - task_->heads.begin) * queries_ +
           (queries_ == 1 ? 0 : at.panel.queries.index + query - task_->queries.index);
  }

  std::byte* address(Index row, Index key) const {
    return sums_.address(task_->sequence.batch, task_->heads.begin + row / queries_,
                         task_->queries.index + row % queries_, key);
  }

  const Plan& plan_;
  PairTensor result_;
  PairTensor sums_;  ///< The result, or the copy.
  OrderedReduction& reduction_;
  Matrix transposed_{};
  Matrix copy_{};                 ///< For a run of short sequences.
  Matrix block_{};                ///< Null if each pair has an element of its own.
  double* row_totals_ = nullptr;  ///< In its place, if the keys are summed.
  bool holds_a_block_ = false;
  Index number_ = 0;
  const Task* task_ = nullptr;
  Index queries_ = 0;
  Index rows_ = 0;
};

}  // namespace flashway::detail
