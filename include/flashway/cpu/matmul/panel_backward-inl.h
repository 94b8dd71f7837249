// Backward's matmuls on packed copies, with queries along the lanes.
#ifndef FLASHWAY_MATMUL_PANEL_BACKWARD_INL_H
#define FLASHWAY_MATMUL_PANEL_BACKWARD_INL_H

#include "flashway/cpu/matmul/concept.h"
#include "flashway/cpu/matmul/panel_forward-inl.h"
#include "flashway/cpu/matmul/panel_results-inl.h"
#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/schedule/task.h"
#include "flashway/cpu/simd/cell-inl.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/softmax_gradient-inl.h"
#include "flashway/cpu/simd/tile_gemms-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/cpu/tile/rows.h"
#include "flashway/cpu/tile/visibility.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// A task's panels of Q or dO. Each is needed twice: transposed for S and dP, and as rows for dK
/// and dV.
template <class Cell>
class PackedPanels {
 public:
  PackedPanels(const MatmulContext& context, const Tensor& tensor)
      : tensor_(tensor),
        transposed_(packed_panels<Cell>(context, tensor.shape.dim)),
        room_(context.arena.matrices(context.plan.panels, panel_lanes / Cell::size,
                                     tensor.shape.dim)),
        rows_(context.arena.take<Matrix>(context.plan.panels)) {}

  void read(const Task& task, Index number, Matrix staging) {
    const Panel panel = task.panel(number);
    const PanelRows from(tensor_, task.sequence.batch, panel);
    const Operand room{.by_channels = staging, .by_rows = room_[number]};
    const Operand cells = reads_in_place(task) ? in_place_or_packed<Cell>(tensor_.type, from, room)
                                               : Cell::pack(tensor_.type, from, room);
    rows_[number] = cells.by_rows;
    transpose(cells.by_channels, panel.lanes(), ceil_div(tensor_.shape.dim, Cell::size),
              transposed_[number]);
  }

  const float* transposed(Index number) const { return transposed_[number].data; }
  Matrix by_rows(Index number) const { return rows_[number]; }

 private:
  const Tensor& tensor_;
  Matrices transposed_, room_;
  Matrix* rows_;
};

/// Backward's operands as packed cells.
template <class Cell>
class PackedGradients : public QueryGradients {
 protected:
  PackedGradients(const MatmulContext& context, const GradientCall& d)
      : QueryGradients(context, d, ceil_div(context.plan.key_block, Cell::size)),
        keys_(context, context.k, {.over_channels = true, .over_keys = d.q.given()}),
        values_(context, context.v, {.over_channels = true}),
        queries_(context, call_.q),
        d_outs_(context, d.out) {}
  ~PackedGradients() = default;

  /// Does what begin() has to. `by_rows` is the layout of dQ's sums.
  void read_panel(const Task& task, Index number, PerLane<float>& d_out_dot_out, bool by_rows) {
    queries_.read(task, number, staging_);
    d_outs_.read(task, number, staging_);
    const PanelRows d_out(d_.out, task.sequence.batch, task.panel(number));
    begin_panel<Cell>(task, number, floats_of(d_.out.type, d_out, staging_), d_out_dot_out,
                      by_rows);
  }

  void pack_block(const Tokens& keys) {
    keys_.read(*task_, keys, reads_in_place(*task_));
    values_.read(*task_, keys, reads_in_place(*task_));
  }

  PackedBlock<Cell> keys_, values_;
  PackedPanels<Cell> queries_, d_outs_;

 private:
  void find_mean_of_keys(const VisibleTile& at, float* mean) final {
    mean_of_keys<Cell>(at.tile, keys_.by_rows(at), call_.dim(), mean);
  }
};

template <class Cell>
class PanelBackward final : public PackedGradients<Cell> {
  using Base = PackedGradients<Cell>;
  using Base::call_, Base::plan_, Base::staging_;
  using Base::keys_, Base::values_, Base::queries_, Base::d_outs_;

 public:
  PanelBackward(const MatmulContext& context, const GradientCall& d) : Base(context, d) {}

  void begin(const Task& task, Index number, PerLane<float>& d_out_dot_out) override {
    Base::read_panel(task, number, d_out_dot_out, /*by_rows=*/task.fits_one_tile());
  }

  void scores(const VisibleTile& at, float* tile) override {
    dot<Cell>(at.tile, keys_.by_channels(at), call_.dim(), queries_.transposed(at.panel_number),
              plan_.scale, tile, nullptr);
  }

  void d_weights(const VisibleTile& at, float* tile) override {
    dot<Cell>(at.tile, values_.by_channels(at), call_.v_dim(), d_outs_.transposed(at.panel_number),
              1.0f, tile, nullptr);
  }

  GradientCells softmax_gradient(const Tile& tile, const GradientState& state,
                                 const GradientTiles& tiles, RowSums* sums) override {
    return HWY_NAMESPACE::softmax_gradient<Cell>(tile, state, tiles, sums);
  }

  void add_d_values(const VisibleTile& at, const float* weights, Matrix sums) override {
    sum_over_lanes<Cell>(at.tile, weights, d_outs_.by_rows(at.panel_number), call_.v_dim(),
                         sums.from(at.skip), staging_);
  }

  void add_d_keys(const VisibleTile& at, const float* d_scores, Matrix sums) override {
    sum_over_lanes<Cell>(at.tile, d_scores, queries_.by_rows(at.panel_number), call_.dim(),
                         sums.from(at.skip), staging_);
  }

 private:
  void read_block(const Tokens& keys) override { Base::pack_block(keys); }

  void add_keys(const VisibleTile& at, const float* factors, const PanelSums& sums) override {
    sum_over_keys<Cell>(at.tile, factors, keys_.by_rows(at), call_.dim(), nullptr, sums, staging_);
  }
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_PANEL_BACKWARD_INL_H
#include "flashway/cpu/matmul/panel_backward-inl.h"
#endif
#endif
