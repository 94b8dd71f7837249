// Forward's two matmuls for many queries: on packed copies, with queries along the lanes.
#ifndef FLASHWAY_MATMUL_PANEL_FORWARD_INL_H
#define FLASHWAY_MATMUL_PANEL_FORWARD_INL_H

#include <limits>

#include "flashway/cpu/kv/reader.h"
#include "flashway/cpu/kv/tensor_reader.h"
#include "flashway/cpu/matmul/concept.h"
#include "flashway/cpu/matmul/panel_results-inl.h"
#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/schedule/task.h"
#include "flashway/cpu/simd/cell-inl.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/softmax-inl.h"
#include "flashway/cpu/simd/tile_gemms-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/cpu/tile/key_walk.h"
#include "flashway/cpu/tile/rows.h"
#include "flashway/cpu/tile/visibility.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// A packed copy pays only if several tiles share it.
inline bool reads_in_place(const Task& task) { return task.fits_one_tile() && task.panels() == 1; }

/// A block of K or V as packed cells.
template <class Cell>
class PackedBlock {
 public:
  PackedBlock(const MatmulContext& context, const KvReader& reader, Sums sums) : reader_(reader) {
    const Index keys = round_up(context.plan.key_block, widest_vector);  // AMX reads that many.
    const Index dim = reader.tensor().shape.dim;
    if (sums.over_channels)
      room_.by_channels = context.arena.matrix(keys, ceil_div(dim, Cell::size));
    if (sums.over_keys) room_.by_rows = context.arena.matrix(ceil_div(keys, Cell::size), dim);
  }

  /// `may_stay` allows float rows to be used where they lie.
  void read(const Task& task, const Tokens& keys, bool may_stay = false) {
    const TensorReader& tensor = reader_.of_tensor;
    if (reader_.is_cached() && task.gathered != nullptr) {
      block_ = in_place_or_packed<Cell>(ElementType::f32, reader_.of_cache.load(task, keys), room_);
    } else if (reader_.is_cached()) {
      block_ = reader_.of_cache.copy(task, keys, room_);
    } else if (may_stay || tensor.has_blocks()) {
      block_ = in_place_or_packed<Cell>(tensor.row_type(), tensor.rows(task, keys), room_);
    } else {
      block_ = Cell::pack(tensor.row_type(), tensor.rows(task, keys), room_);
    }
  }

  Matrix by_channels(const VisibleTile& at) const { return block_.by_channels.from(at.skip); }
  Matrix by_rows(const VisibleTile& at) const { return block_.by_rows.from(at.skip / Cell::size); }
  Matrix all_by_rows() const { return block_.by_rows; }

 private:
  const KvReader& reader_;
  Operand room_{}, block_{};
};

/// [cell][lane] panels. The padding of the head size lies at the end of each, out of the way.
template <class Cell>
Matrices packed_panels(const MatmulContext& context, Index dim) {
  return context.arena.panels_of(context.plan.panels, padded_head_dim(dim) / Cell::size);
}

/// Reads one of a task's panels of Q, by way of `staging`.
template <class Cell>
void pack_queries(const Call& call, const Task& task, Index number, Matrix staging, Matrix to) {
  const Panel panel = task.panel(number);
  const PanelRows q(call.q, task.sequence.batch, panel);
  transpose(in_place_or_packed<Cell>(call.q.type, q, {.by_channels = staging}).by_channels,
            panel.lanes(), ceil_div(call.dim(), Cell::size), to);
}

template <class Cell>
class PanelForward final : public PanelOutputs {
 public:
  explicit PanelForward(const MatmulContext& context)
      : PanelOutputs(context, cells(context.plan.call.dim())),
        keys_(context, context.k, {.over_channels = true}),
        values_(context, context.v, {.over_keys = plan_.reads_values}),
        queries_(packed_panels<Cell>(context, call_.dim())),
        spare_(context.arena.matrix(cells(plan_.key_block), call_.v_dim())) {}

  void begin(const Task& task, Index number) override {
    pack_queries<Cell>(call_, task, number, staging_, queries_[number]);
    begin_output(task, number, /*by_rows=*/task.fits_one_tile());
  }

  const float* scores(const Task& task, const KeyBlock& block, const VisibleTile& at,
                      float* scores) override {
    if (is_new(task, block)) read(task, block);
    row_maxima_.fill(std::numeric_limits<float>::lowest());
    dot<Cell>(at.tile, keys_.by_channels(at), call_.dim(), queries_[at.panel_number].data,
              plan_.scale, scores, row_maxima_.data());
    return row_maxima_.data();
  }

  void exp_and_sum(const Tile& tile, const float* keep, SoftmaxState& state,
                   float* logits) override {
    exp_and_sum_as<Cell>(tile, keep, state, logits);
  }

  void accumulate(const VisibleTile& at, float* weights, const float* rescale) override {
    sum_over_keys<Cell>(at.tile, weights, values_.by_rows(at), call_.v_dim(),
                        outputs_.by_rows() ? nullptr : rescale, outputs_[at.panel_number], spare_);
  }

 private:
  static Index cells(Index numbers) { return ceil_div(numbers, Cell::size); }

  void read(const Task& task, const KeyBlock& block) {
    keys_.read(task, block.keys, reads_in_place(task));
    if (plan_.reads_values) values_.read(task, block.keys, reads_in_place(task));
  }

  PackedBlock<Cell> keys_, values_;
  Matrices queries_;
  Matrix spare_;
  alignas(64) PerLane<float> row_maxima_{};
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_PANEL_FORWARD_INL_H
#include "flashway/cpu/matmul/panel_forward-inl.h"
#endif
#endif
