// Forward's two products for many queries: on packed copies, with queries along the lanes.
#pragma once

#include <algorithm>
#include <limits>

#include "flashway/cpu/tile/visibility.h"

namespace flashway::detail {

class PanelProducts {
 public:
  PanelProducts(const Plan& plan, Arena& arena, const KeyReader& k, const KeyReader& v,
                Lookahead& lookahead)
      : plan_(plan), call_(plan.call), simd_(plan.simd), k_(k), v_(v), lookahead_(lookahead) {
    if (!plan.any_panels || plan.bytes != nullptr) return;
    queries_ = arena.packed_panels(plan.panels, call_.dim(), simd_);
    outputs_ = arena.panels(plan.panels, call_.v_dim());
    spare_ = arena.matrix(simd_.cells(plan.key_block), call_.v_dim()).data;
    staging_ = arena.matrix(panel_lanes, std::max(simd_.cells(call_.dim()), call_.v_dim()));
  }

  const Routines& routines() const { return simd_; }

  /// Packs a panel's queries, and zeroes its output.
  void begin(const Task& task, Index number) {
    const Panel panel = task.panel(number);
    simd_.of(call_.q.type)
        .pack(PanelRows(call_.q, task.sequence.batch, panel), {.by_channels = staging_});
    simd_.transpose(staging_, panel.lanes(), simd_.cells(call_.dim()), queries_[number]);
    zero_output(number, panel.lanes());
    first_key_read_ = -1;
    if (number == 0 && plan_.reads_values) lookahead_.expect_task_end(task, call_.out, {&call_.q});
  }

  /// Returns each lane's largest score, which the product has at hand. Other products return null.
  const float* scores(const Task& task, const KeyBlock& block, const VisibleTile& at,
                      float* scores) {
    if (first_key_read_ != block.keys.index) read(task, block, at.tile);
    peaks_.fill(std::numeric_limits<float>::lowest());
    simd_.dot(at.tile, simd_.after(at.skip, keys_).by_channels, call_.dim(),
              queries_[at.panel_number].data, plan_.scale, scores, peaks_.data());
    return peaks_.data();
  }

  void accumulate(const VisibleTile& at, const float* weights, const float* rescale) {
    simd_.sum_over_keys(at.tile, weights, simd_.after(at.skip, values_).by_rows, call_.v_dim(),
                        rescale, outputs_[at.panel_number].data, spare_);
  }

  /// A panel's output so far, as [lane][channel]. Valid until the next call.
  Matrix output(Index number, Index lanes) {
    simd_.transpose(outputs_[number], call_.v_dim(), lanes, staging_);
    return staging_;
  }

  void zero_output(Index number, Index /*lanes*/) { zero(outputs_[number], call_.v_dim()); }

 private:
  /// Once for all panels, and only if one of them sees the block.
  void read(const Task& task, const KeyBlock& block, const Tile& first_tile) {
    const Tokens& keys = block.keys;
    // A copy pays if several panels share it. A partial tile needs one too, to look for NaN.
    const bool may_stay = task.panels() == 1 && task.keys.count <= tuning::most_keys_in_place &&
                          first_tile.visible == nullptr;
    keys_ = k_.operand(task, keys, may_stay);
    if (plan_.reads_values) values_ = v_.operand(task, keys, may_stay);
    first_key_read_ = keys.index;
    lookahead_.expect_block_after(task, block);
  }

  const Plan& plan_;
  const Call& call_;
  const Routines& simd_;
  const KeyReader& k_;
  const KeyReader& v_;
  Lookahead& lookahead_;
  Matrices queries_{};
  Matrices outputs_{};
  Operand keys_{}, values_{};  ///< The current block.
  Matrix staging_{};
  float* spare_ = nullptr;
  alignas(64) PerLane<float> peaks_{};
  Index first_key_read_ = -1;
};

}  // namespace flashway::detail
