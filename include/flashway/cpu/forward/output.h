// Turns forward's running sums into the output and lse, joining the splits of the keys if any.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include "flashway/cpu/schedule/plan.h"
#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/tile/denominator.h"
#include "flashway/cpu/tile/rows.h"

namespace flashway::detail {

/// Shared by the threads of a call.
class ForwardOutput {
 public:
  ForwardOutput(const Plan& plan, Arena& arena) : plan_(plan), call_(plan.call) {
    parts_ = arena.matrix(plan.split_rows, call_.v_dim());
    denominators_ = arena.take<Denominator>(plan.split_rows);
    const Index counters = plan.split_rows > 0 ? std::ssize(plan.tasks) : 0;
    finished_ = arena.take<std::atomic<Index>>(counters);
    std::uninitialized_value_construct_n(finished_, counters);
  }

  /// Takes the unnormalised output of a panel that starts at row `first_row` of its task.
  void add_panel(const Task& task, const Panel& panel, Index first_row, Matrix sums,
                 PanelDenominators&& denominators) {
    if (task.splits.size() == 1) return write(task, panel, sums, denominators);
    const Index part = task.first_part + first_row;
    for (Index lane = 0; lane < panel.lanes(); ++lane) {
      denominators_[part + lane] = denominators[lane];
      std::copy_n(sums.row(lane), round_up(call_.v_dim(), widest_vector), parts_.row(part + lane));
    }
  }

  /// The last split to finish joins them all, in key order, whichever threads ran them.
  void end_task(const Task& task, Matrix staging) {
    if (task.splits.size() == 1 || ++finished_[task.splits.begin] < task.splits.size()) return;
    Index first_row = 0;
    for (Index number = 0; number < task.panels(); ++number) {
      join(task, task.panel(number), first_row, staging);
      first_row += task.panel(number).lanes();
    }
  }

  /// Rows outside every sequence are as if they saw no key.
  void write_unused_rows() const {
    for_each_unused(call_, call_.out, &Sequence::queries, [&](Index batch, Range tokens) {
      zero(call_.out, batch, tokens);
      if (call_.lse.empty() || tokens.size() == 0) return;
      for (Index head = 0; head < call_.heads(); ++head) {
        std::fill_n(&call_.lse[call_.row_index(batch, head, tokens.begin)], tokens.size(),
                    Denominator::of(call_.sinks_of(head)).log());
      }
    });
  }

 private:
  void join(const Task& task, const Panel& panel, Index first_row, Matrix sums) const {
    const auto splits =
        plan_.tasks.subspan(to_size(task.splits.begin), to_size(task.splits.size()));
    const auto lanes = to_size(panel.lanes());
    PerLane<Denominator> totals{};
    for (const Task& split : splits) {
      const Denominator* const part = denominators_ + split.first_part + first_row;
      for (std::size_t lane = 0; lane < lanes; ++lane) totals[lane].merge(part[lane]);
    }
    zero(sums, panel.lanes());
    for (const Task& split : splits) {
      const Index part = split.first_part + first_row;
      PerLane<float> factors;
      for (std::size_t lane = 0; lane < lanes; ++lane) {
        factors[lane] = std::exp((denominators_ + part)[lane].max - totals[lane].max);
      }
      plan_.simd.add_rows(parts_.from(part), factors.data(), panel.lanes(), call_.v_dim(), sums);
    }
    PanelDenominators joined{};
    for (Index lane = 0; lane < panel.lanes(); ++lane) joined.set(lane, totals[to_size(lane)]);
    write(task, panel, sums, joined);
  }

  /// O = o / l and lse = m + log l. The sinks enter here, and so once for each row.
  void write(const Task& task, const Panel& panel, Matrix sums, PanelDenominators& totals) const {
    // Without a score function, a row whose visible logits are all -inf has an infinite input.
    if (call_.options.score != nullptr) totals.saw_a_key = 0;
    totals.rows.rescale.fill(1.0f);
    if (!call_.sinks.logits.empty()) add_sinks(panel, totals);
    alignas(64) PerLane<float> factors;
    alignas(64) PerLane<float> lse;
    plan_.simd.finish_softmax(totals.rows, totals.saw_a_key, panel.lanes(), factors.data(),
                              lse.data());
    const Index batch = task.sequence.batch;
    plan_.simd.of(call_.out.type)
        .write(sums, factors.data(), 1, PanelRows(call_.out, batch, panel));

    const Index queries = panel.queries.count;
    for (Index head = panel.heads.begin, lane = 0; !call_.lse.empty() && head < panel.heads.end;
         ++head, lane += queries) {
      const Index row = call_.row_index(batch, head, panel.queries.index);
      std::copy_n(lse.begin() + lane, queries, &call_.lse[row]);
      for (Index query = 0; call_.key_shard != nullptr && query < queries; ++query) {
        call_.key_shard->lse_remainders[row + query] =
            totals[lane + query].log_remainder(call_.lse[row + query]);
      }
    }
  }

  /// A sink may raise a row's maximum, and `rescale` then has the factor for its output.
  void add_sinks(const Panel& panel, PanelDenominators& totals) const {
    Denominator sinks;
    panel.for_each_lane([&](Index lane, Index head, Index query) {
      if (query == 0) sinks = Denominator::of(call_.sinks_of(head));
      Denominator total = totals[lane].or_nan();
      total.merge(sinks);
      totals.rows.rescale[to_size(lane)] = std::exp(totals[lane].max - total.max);
      totals.set(lane, total);
    });
  }

  const Plan& plan_;
  const Call& call_;
  Matrix parts_{};
  Denominator* denominators_ = nullptr;
  /// The splits that are done, kept at the first one's number.
  std::atomic<Index>* finished_ = nullptr;
};

}  // namespace flashway::detail
