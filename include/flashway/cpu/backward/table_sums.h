// The gradient of a relative bias. A task sums dS along each distance by itself, in double, and
// adds that to the table when it ends.
#pragma once

#include <algorithm>
#include <numeric>

#include "flashway/cpu/tile/pair_sums.h"

namespace flashway::detail {

/// One thread's way to add to it. The table may be left out, and then nothing is done.
class TableSums {
 public:
  TableSums(const Plan& plan, Arena& arena, const PairTensor& d_table, OrderedReduction& reduction)
      : plan_(plan), call_(plan.call), d_table_(d_table), reduction_(reduction) {
    if (!d_table.given()) return;
    strips_ = Diagonals::strips(plan, arena);
    width_ = std::min(d_table.shape.keys, plan.keys + plan.panels * panel_lanes);
    const Index heads = std::min({d_table.shape.heads, call_.group(), plan.panels * panel_lanes});
    totals_ = arena.take_filled(checked_product({heads, width_}, "the scratch memory"), 0.0);
  }

  void begin_task(Index number) {
    if (totals_ == nullptr) return;
    number_ = number;
    task_ = &plan_.task(number);
    first_entry_ = call_.bias_entry(task_->keys.position - task_->queries.last_position());
    touched_ = {d_table_.shape.keys, 0};
  }

  void add_tile(const VisibleTile& at, const float* tile, float factor) {
    at.for_each_run(
        [&](const VisibleTile& run, Index start) { add_run(run, tile + start, factor); });
  }

  void end_task() {
    if (totals_ == nullptr || touched_.size() <= 0) return;
    reduction_.wait(number_, OrderedReduction::finished, [&](Index other) {
      return share_rows(d_table_.shape, *task_, plan_.task(other));
    });
    const Index end = d_table_.shape.heads == 1 ? task_->heads.begin + 1 : task_->heads.end;
    for (Index head = task_->heads.begin; head < end; ++head) {
      for (Index entry = touched_.begin; entry < touched_.end; ++entry) {
        *reinterpret_cast<float*>(d_table_.address(task_->sequence.batch, head, 0, entry)) +=
            static_cast<float>(std::exchange(total(head, entry), 0));
      }
    }
  }

 private:
  void add_run(const VisibleTile& at, const float* tile, float factor) {
    const Diagonals diagonals(at.panel.queries, at.keys);
    const auto entry = [&](Index i) { return call_.bias_entry(diagonals.largest_distance - i); };
    touched_ = {std::min(touched_.begin, entry(diagonals.count - 1)),
                std::max(touched_.end, entry(0) + 1)};
    zero(strips_, at.panel.heads.size());
    select_pair_kernels().add_diagonals(at.tile, at.panel.queries.count, tile, strips_);
    for (Index head = at.panel.heads.begin; head < at.panel.heads.end; ++head) {
      const float* const strip = strips_.row(head - at.panel.heads.begin);
      if (entry(0) == entry(diagonals.count - 1)) {
        total(head, entry(0)) += factor * std::accumulate(strip, strip + diagonals.count, 0.0);
        continue;
      }
      for (Index i = 0; i < diagonals.count; ++i)
        total(head, entry(i)) += double{factor} * strip[i];
    }
  }

  double& total(Index head, Index entry) const {
    const Index row = d_table_.shape.heads == 1 ? 0 : head - task_->heads.begin;
    return totals_[row * width_ + entry - first_entry_];
  }

  const Plan& plan_;
  const Call& call_;
  PairTensor d_table_;
  OrderedReduction& reduction_;
  Matrix strips_{};
  Index width_ = 0;           ///< The most entries that a task reaches.
  double* totals_ = nullptr;  ///< Zeros between tasks.
  Index number_ = 0;
  const Task* task_ = nullptr;
  Index first_entry_ = 0;
  Range touched_{};
};

}  // namespace flashway::detail
