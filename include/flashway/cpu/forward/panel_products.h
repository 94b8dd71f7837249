// Forward's two products for many queries: on packed copies, with queries along the lanes.
#pragma once

#include "flashway/cpu/tile/visibility.h"

namespace flashway::detail {

class PanelProducts {
 public:
  PanelProducts(const Plan& plan, Arena& arena, Lookahead& lookahead)
      : plan_(plan), call_(plan.call), simd_(plan.simd), lookahead_(lookahead) {
    if (!plan.any_panels) return;
    const Index key_pairs = ceil_div(plan.key_block, simd_.per_word);
    queries_ = arena.panels(plan.panels, call_.dim(), simd_.per_word);
    outputs_ = arena.panels(plan.panels, call_.v_dim());
    packed_keys_ = arena.matrix(plan.key_block, query_words());
    packed_values_ = arena.matrix(key_pairs, call_.v_dim());
    spare_ = arena.matrix(key_pairs, call_.v_dim()).data;
    staging_ = arena.matrix(panel_lanes, std::max(query_words(), call_.v_dim()));
    starts_ = arena.take<std::byte*>(plan.key_block);
  }

  const Routines& routines() const { return simd_; }

  /// Packs a panel's queries, and zeroes its output.
  void begin(const Task& task, Index number) {
    const Panel panel = task.panel(number);
    simd_.of(call_.q.type).pack_channels(PanelRows(call_.q, task.sequence.batch, panel), staging_);
    simd_.transpose(staging_, panel.lanes(), query_words(), queries_[number]);
    zero_output(number, panel.lanes());
    packed_key_ = -1;
    if (number == 0) lookahead_.expect_task_end(task, call_.out, {&call_.q});
  }

  void scores(const Task& task, const KeyBlock& block, const VisibleTile& at, float* scores) {
    if (packed_key_ != block.keys.index) pack(task, block.keys, at.tile);
    simd_.dot(at.tile, keys_.from(at.skip), call_.dim(), queries_[at.panel_number].data,
              plan_.scale, scores);
  }

  void accumulate(const VisibleTile& at, const float* weights, const float* rescale) {
    simd_.sum_over_keys(at.tile, weights, values_.from(at.skip / simd_.per_word), call_.v_dim(),
                        rescale, outputs_[at.panel_number].data, spare_);
  }

  /// A panel's output so far, as [lane][channel]. Valid until the next call.
  Matrix output(Index number, Index lanes) {
    simd_.transpose(outputs_[number], call_.v_dim(), lanes, staging_);
    return staging_;
  }

  void zero_output(Index number, Index /*lanes*/) { zero(outputs_[number], call_.v_dim()); }

 private:
  Index query_words() const { return ceil_div(call_.dim(), simd_.per_word); }

  /// A copy pays if several panels share it, or if the rows are enough to crowd a cache set.
  /// A partial tile needs one too, to look for NaN.
  bool needs_copy(const Task& task, const Tile& tile) const {
    constexpr Index few_keys = 32;
    return task.panels() > 1 || task.keys.count > few_keys || tile.visible != nullptr ||
           call_.paged() || call_.k.type != ElementType::f32 || simd_.per_word > 1;
  }

  /// Once for all panels, and only if one of them sees the block.
  void pack(const Task& task, const Tokens& keys, const Tile& first_tile) {
    const Index kv_head = task.heads.begin / call_.group();
    const auto operand = [&](const Tensor& tensor, auto copy, Matrix packed) {
      if (tensor.strides.dim == 1 && !needs_copy(task, first_tile)) {
        std::byte* const first = tensor.address(task.sequence.batch, keys.index, kv_head);
        return Matrix{reinterpret_cast<float*>(first), tensor.strides.seq};
      }
      copy(key_rows(call_, tensor, task.sequence, kv_head, keys, starts_), packed);
      return packed;
    };
    keys_ = operand(call_.k, simd_.of(call_.k.type).pack_channels, packed_keys_);
    values_ = operand(call_.v, simd_.of(call_.v.type).pack_rows, packed_values_);
    packed_key_ = keys.index;
    lookahead_.expect_keys(task, Lookahead::block_after(task, keys), {&call_.k, &call_.v});
  }

  const Plan& plan_;
  const Call& call_;
  const Routines& simd_;
  Lookahead& lookahead_;
  Blocks queries_{};
  Blocks outputs_{};
  Matrix packed_keys_{}, packed_values_{};
  Matrix keys_{}, values_{};  ///< The current block.
  Matrix staging_{};
  float* spare_ = nullptr;
  std::byte** starts_ = nullptr;
  Index packed_key_ = -1;
};

}  // namespace flashway::detail
