// Both passes' matmuls under Precision::int16. One instruction multiplies twice as many of those
// integers as of floats.
#ifndef FLASHWAY_MATMUL_INT16_INL_H
#define FLASHWAY_MATMUL_INT16_INL_H

#include <algorithm>
#include <limits>
#include <utility>

#include "flashway/cpu/kv/reader.h"
#include "flashway/cpu/kv/tensor_reader.h"
#include "flashway/cpu/matmul/concept.h"
#include "flashway/cpu/matmul/int16_gemms-inl.h"
#include "flashway/cpu/matmul/int16_tokens-inl.h"
#include "flashway/cpu/matmul/panel_results-inl.h"
#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/schedule/task.h"
#include "flashway/cpu/simd/bf16_cell-inl.h"
#include "flashway/cpu/simd/cell-inl.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/softmax-inl.h"
#include "flashway/cpu/simd/softmax_gradient-inl.h"
#include "flashway/cpu/simd/targets.h"
#include "flashway/cpu/simd/tensor_rows-inl.h"
#include "flashway/cpu/simd/tile_gemms-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/cpu/tile/key_walk.h"
#include "flashway/cpu/tile/rows.h"
#include "flashway/cpu/tile/visibility.h"
#include "flashway/detail/os/cpu.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// A block of K or V as codes.
class Int16Block {
 public:
  Int16Block(const MatmulContext& context, const KvReader& reader, Sums sums)
      : reader_(reader.of_tensor), dim_(reader.tensor().shape.dim) {
    Arena& arena = context.arena;
    const Index keys = context.plan.key_block;
    floats_ = arena.matrix(keys, dim_);
    tokens_ = Int16Tokens::in(arena, keys,
                              {arena.matrix(sums.over_channels ? keys : 0, ceil_div(dim_, 2)),
                               arena.matrix(sums.over_keys ? ceil_div(keys, 2) : 0, dim_)});
  }

  void read(const Task& task, const Tokens& keys) {
    rows_ = reader_.rows(task, keys);
    read_rows_of(reader_.row_type(), rows_, floats_);
    is_finite_ = round_tokens(floats_, keys.count, dim_, tokens_);
  }

  const Int16Tokens& tokens() const { return tokens_; }
  Matrix by_rows(const VisibleTile& at) const { return tokens_.cells.by_rows.from(at.skip / 2); }
  /// With 0 for what is not finite.
  Matrix floats(const VisibleTile& at) const { return floats_.from(at.skip); }
  bool is_finite() const { return is_finite_; }
  float number(Index key, Index channel) const {
    return number_of(reader_.row_type(), rows_, key, channel);
  }

 private:
  const TensorReader& reader_;
  Index dim_;
  Matrix floats_{};
  Int16Tokens tokens_{};
  Rows rows_{};
  bool is_finite_ = true;
};

/// A task's panels of Q or dO as codes: transposed for dot products, and if asked for also by rows.
class Int16Panels {
 public:
  /// `scale` joins the steps for dot products.
  Int16Panels(const MatmulContext& context, const Tensor& tensor, float scale, bool by_rows)
      : tensor_(tensor),
        scale_(scale),
        panels_(context.arena.take<Int16Tokens>(context.plan.panels)),
        cells_(context.arena.matrix(panel_lanes, ceil_div(tensor.shape.dim, 2))) {
    Arena& arena = context.arena;
    const Index dim = tensor.shape.dim;
    for (Index number = 0; number < context.plan.panels; ++number) {
      panels_[number] = Int16Tokens::in(arena, panel_lanes,
                                        {arena.panels_of(1, padded_head_dim(dim) / 2)[0],
                                         arena.matrix(by_rows ? panel_lanes / 2 : 0, dim)});
    }
  }

  /// Leaves the finite part of the rows in `floats`, and returns whether that was all.
  bool read(const Task& task, Index number, Matrix floats) const {
    const Panel panel = task.panel(number);
    const Index dim = tensor_.shape.dim;
    Int16Tokens tokens = panels_[number];
    const Matrix transposed = std::exchange(tokens.cells.by_channels, cells_);
    read_rows_of(tensor_.type, PanelRows(tensor_, task.sequence.batch, panel), floats);
    const bool is_finite = round_tokens(floats, panel.lanes(), dim, tokens);
    transpose(cells_, panel.lanes(), ceil_div(dim, 2), transposed);
    scale_rows({tokens.dot_steps, 0}, 1, panel.lanes(), scale_);
    return is_finite;
  }

  const Int16Tokens& operator[](Index number) const { return panels_[number]; }

 private:
  const Tensor& tensor_;
  float scale_;
  Int16Tokens* panels_;
  Matrix cells_;
};

class Int16Forward final : public PanelOutputs {
 public:
  explicit Int16Forward(const MatmulContext& context)
      : PanelOutputs(context, context.plan.call.dim()),
        queries_(context, call_.q, plan_.scale, /*by_rows=*/false),
        keys_(context, context.k, {.over_channels = true}),
        values_(context, context.v, {.over_keys = true}),
        weights_(context.arena.tile(plan_.key_block)) {}

  void begin(const Task& task, Index number) override {
    queries_.read(task, number, staging_);
    begin_output(task, number);
  }

  const float* scores(const Task& task, const KeyBlock& block, const VisibleTile& at,
                      float* scores) override {
    if (is_new(task, block)) {
      keys_.read(task, block.keys);
      if (plan_.reads_values) values_.read(task, block.keys);
    }
    skip_ = at.skip;
    row_maxima_.fill(std::numeric_limits<float>::lowest());
    int16_dot(at.tile, keys_.tokens(), skip_, call_.dim(), queries_[at.panel_number], scores,
              row_maxima_.data());
    return row_maxima_.data();
  }

  void exp_and_sum(const Tile& tile, const float* keep, SoftmaxState& state,
                   float* logits) override {
    if (!values_.is_finite()) keep_float_weights(tile, keep, state, logits);
    exp_and_round(tile, keep, state, values_.tokens(), skip_, {logits, weight_steps_.data()});
  }

  void accumulate(const VisibleTile& at, float* weights, const float* rescale) override {
    const Matrix out = outputs_[at.panel_number].numbers;
    int16_sum_over_keys(at.tile, {weights, weight_steps_.data()}, values_.by_rows(at),
                        call_.v_dim(), rescale, out.data);
    for (Index key = 0; !values_.is_finite() && key < at.keys.count; ++key) {
      add_non_finite_values(
          at.tile.lanes_seeing(key), call_.v_dim(),
          [&](Index channel) { return values_.number(at.skip + key, channel); },
          [&](Index lane) { return weights_[key * panel_lanes + lane]; },
          [&](Index lane, Index channel) -> float& { return out.row(channel)[lane]; });
    }
  }

 private:
  /// A weight whose code is 0 must still carry an infinite value as infinite.
  void keep_float_weights(const Tile& tile, const float* keep, const SoftmaxState& state,
                          const float* logits) const {
    SoftmaxState unused = state;
    std::copy_n(logits, round_up(tile.keys, key_group) * panel_lanes, weights_);
    exp_and_sum_as<FloatCell>(tile, keep, unused, weights_);
  }

  Int16Panels queries_;
  Int16Block keys_, values_;
  float* weights_;
  Index skip_ = 0;
  alignas(64) PerLane<float> row_maxima_{};
  alignas(64) PerLane<float> weight_steps_{};
};

class Int16Backward final : public QueryGradients {
 public:
  Int16Backward(const MatmulContext& context, const GradientCall& d)
      : QueryGradients(context, d),
        queries_(context, call_.q, plan_.scale, /*by_rows=*/d.k.given()),
        d_outs_(context, d.out, 1, /*by_rows=*/d.v.given()),
        keys_(context, context.k, {.over_channels = true, .over_keys = d.q.given()}),
        values_(context, context.v, {.over_channels = true}),
        factors_{context.arena.tile(plan_.key_block),
                 context.arena.matrix(1, std::max(plan_.key_block, panel_lanes)).data},
        d_out_is_finite_(context.arena.take<bool>(plan_.panels)) {}

  void begin(const Task& task, Index number, PerLane<float>& d_out_dot_out) override {
    queries_.read(task, number, staging_);
    d_out_is_finite_[number] = d_outs_.read(task, number, staging_);
    to_rounded_numbers(staging_, task.panel(number).lanes(), call_.v_dim(), d_outs_[number].steps);
    begin_panel<FloatCell>(task, number, staging_, d_out_dot_out);
  }

  void scores(const VisibleTile& at, float* tile) override {
    int16_dot(at.tile, keys_.tokens(), at.skip, call_.dim(), queries_[at.panel_number], tile,
              unused_maxima_.data());
  }

  void d_weights(const VisibleTile& at, float* tile) override {
    int16_dot(at.tile, values_.tokens(), at.skip, call_.v_dim(), d_outs_[at.panel_number], tile,
              unused_maxima_.data());
  }

  GradientCells softmax_gradient(const Tile& tile, const GradientState& state,
                                 const GradientTiles& tiles, RowSums* sums) override {
    return HWY_NAMESPACE::softmax_gradient<FloatCell>(tile, state, tiles, sums);
  }

  void add_d_values(const VisibleTile& at, const float* weights, Matrix sums) override {
    add_rows_of(d_outs_[at.panel_number], call_.v_dim(), at, weights, sums);
    if (d_out_is_finite_[at.panel_number]) return;
    const PanelRows rows(d_.out, batch(), at.panel);
    for (Index lane = 0; lane < at.tile.lanes; ++lane) {
      add_non_finite_row(
          at.tile, lane, call_.v_dim(),
          [&](Index channel) { return number_of(d_.out.type, rows, lane, channel); },
          [&](Index key) { return weights[key * panel_lanes + lane]; }, sums.from(at.skip));
    }
  }

  /// A query or a key that is not finite has made dS NaN for all of its visible pairs.
  void add_d_keys(const VisibleTile& at, const float* d_scores, Matrix sums) override {
    add_rows_of(queries_[at.panel_number], call_.dim(), at, d_scores, sums);
  }

 private:
  void add_rows_of(const Int16Tokens& rows, Index dim, const VisibleTile& at, const float* factors,
                   Matrix sums) const {
    round_over_lanes(at.tile, factors, rows, factors_);
    int16_sum_over_lanes(at.tile, factors_, rows.cells.by_rows, dim, sums.from(at.skip));
  }

  void read_block(const Tokens& keys) override {
    keys_.read(*task_, keys);
    values_.read(*task_, keys);
  }

  void add_keys(const VisibleTile& at, const float* factors, const PanelSums& sums) override {
    round_over_keys(at.tile, factors, keys_.tokens(), at.skip, factors_);
    int16_sum_over_keys(at.tile, factors_, keys_.by_rows(at), call_.dim(), nullptr,
                        sums.numbers.data);
  }

  void find_mean_of_keys(const VisibleTile& at, float* mean) override {
    mean_of_keys<FloatCell>(at.tile, keys_.floats(at), call_.dim(), mean);
  }

  Int16Panels queries_, d_outs_;
  Int16Block keys_, values_;
  Int16Factors factors_;
  bool* d_out_is_finite_;
  alignas(64) PerLane<float> unused_maxima_{};
};

struct Int16Matmul {
  using Forward = Int16Forward;
  using Backward = Int16Backward;
  static constexpr bool is_built = may_have_int16_products;
  static constexpr Reach least_reach = Reach::all;
  static constexpr Arithmetic arithmetic = Arithmetic::all(Rounding::int16);

  static MatmulTraits traits(const Call& /*call*/) {
    return {
        .arithmetic = arithmetic, .numbers_per_cell = 2, .most_keys_per_block = int16_longest_sum};
  }
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_INT16_INL_H
#include "flashway/cpu/matmul/int16-inl.h"
#endif
#endif
