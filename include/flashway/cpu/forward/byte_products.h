// Forward's two products under Precision::int8: as in panel_products.h, on copies rounded to bytes.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "flashway/cpu/tile/visibility.h"

namespace flashway::detail {

class ByteProducts {
 public:
  ByteProducts(const Plan& plan, Arena& arena, const KeyReader& k, const KeyReader& v,
               Lookahead& lookahead)
      : plan_(plan),
        call_(plan.call),
        k_(k),
        v_(v),
        lookahead_(lookahead),
        width_(round_up(call_.dim(), widest_vector)),
        v_width_(round_up(call_.v_dim(), widest_vector)) {
    if (!plan.any_panels || plan.bytes == nullptr) return;
    const Index rows = round_up(std::max(plan.key_block, panel_lanes), cell_rows);
    queries_ = arena.panels(plan.panels, width_ / 4);
    query_scales_ = arena.matrix(plan.panels, panel_lanes);
    outputs_ = arena.panels(plan.panels, call_.v_dim());
    staging_ = arena.matrix(panel_lanes, v_width_);
    floats_ = arena.matrix(rows, std::max(width_, v_width_));
    keys_ = {arena.matrix(rows, width_ / 4), arena.take<float>(rows),
             arena.take<std::int32_t>(rows)};
    values_ = {arena.matrix(rows / 4, v_width_), arena.take<float>(rows)};
  }

  const Routines& routines() const { return *plan_.engine.floats; }

  void begin(const Task& task, Index number) {
    const Panel panel = task.panel(number);
    float* const scales = query_scales_.row(number);
    if (width_ != call_.dim()) zero(floats_, panel.lanes());
    routines().of(call_.q.type).read(PanelRows(call_.q, task.sequence.batch, panel), floats_);
    plan_.bytes->round_rotated(floats_, panel.lanes(), width_, {keys_.cells, scales});
    routines().transpose(keys_.cells, panel.lanes(), width_ / 4, queries_[number]);
    for (Index lane = 0; lane < panel_lanes; ++lane)
      scales[lane] = lane < panel.lanes() ? scales[lane] * plan_.scale : 0;
    zero_output(number, panel.lanes());
    first_key_read_ = -1;
    if (number == 0 && plan_.reads_values) lookahead_.expect_task_end(task, call_.out, {&call_.q});
  }

  const float* scores(const Task& task, const KeyBlock& block, const VisibleTile& at,
                      float* scores) {
    if (first_key_read_ != block.keys.index) read(task, block);
    const ByteRows keys{keys_.cells.from(at.skip), keys_.scales + at.skip, keys_.excess + at.skip};
    plan_.bytes->dot(at.tile, keys, width_,
                     {queries_[at.panel_number], query_scales_.row(at.panel_number)}, scores);
    return nullptr;
  }

  void accumulate(const VisibleTile& at, float* weights, const float* rescale) {
    if (!values_are_finite_) add_what_is_not_finite(at, weights);
    plan_.bytes->sum(at.tile, weights, {values_.cells.from(at.skip / 4), values_.scales + at.skip},
                     call_.v_dim(), rescale, outputs_[at.panel_number].data);
  }

  /// A panel's output so far, as [lane][channel]. Valid until the next call.
  Matrix output(Index number, Index lanes) {
    routines().transpose(outputs_[number], call_.v_dim(), lanes, staging_);
    return staging_;
  }

  void zero_output(Index number, Index /*lanes*/) { zero(outputs_[number], call_.v_dim()); }

 private:
  void read(const Task& task, const KeyBlock& block) {
    k_.read(task, block.keys, floats_);
    plan_.bytes->round_rotated(floats_, block.keys.count, width_, keys_);
    if (plan_.reads_values) {
      v_.read(task, block.keys, floats_);
      values_are_finite_ = plan_.bytes->round_values(floats_, block.keys.count, v_width_, values_);
    }
    first_key_read_ = block.keys.index;
    lookahead_.expect_block_after(task, block);
  }

  /// The bytes have zeros in its place. No rescaling makes it finite again, so it may come first.
  void add_what_is_not_finite(const VisibleTile& at, const float* weights) const {
    for (Index key = 0; key < at.keys.count; ++key) {
      const std::uint64_t seers =
          at.tile.visible != nullptr ? at.tile.visible[key] : low_bits(at.tile.lanes);
      for (Index channel = 0; channel < call_.v_dim(); ++channel) {
        const float value = floats_.row(at.skip + key)[channel];
        for (std::uint64_t bits = std::isfinite(value) ? 0 : seers; bits != 0; bits &= bits - 1) {
          const Index lane = std::countr_zero(bits);
          outputs_[at.panel_number].row(channel)[lane] += value * weights[key * panel_lanes + lane];
        }
      }
    }
  }

  const Plan& plan_;
  const Call& call_;
  const KeyReader& k_;
  const KeyReader& v_;
  Lookahead& lookahead_;
  Index width_, v_width_;
  Matrices queries_{}, outputs_{};
  Matrix query_scales_{};
  Matrix staging_{};
  Matrix floats_{};  ///< Rows before they are rounded. A block's values stay.
  ByteRows keys_{}, values_{};
  bool values_are_finite_ = true;
  Index first_key_read_ = -1;
};

}  // namespace flashway::detail
