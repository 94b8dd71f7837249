// Backward's products on one tile, and the packed operands that they need.
#pragma once

#include <algorithm>

#include "flashway/cpu/backward/key_sums.h"
#include "flashway/cpu/tile/visibility.h"

namespace flashway::detail {

class BackwardProducts {
 public:
  BackwardProducts(const Plan& plan, Arena& arena, const GradientCall& d, const KeyReader& k,
                   const KeyReader& v)
      : plan_(plan), call_(plan.call), simd_(plan.simd), d_(d), k_(k), v_(v) {
    const Index dim = call_.dim();
    const Index v_dim = call_.v_dim();
    const auto if_given = [](const Tensor& tensor, Index count) {
      return tensor.given() ? count : 0;
    };
    q_panels_ = arena.packed_panels(plan.panels, dim, simd_);
    d_out_panels_ = arena.packed_panels(plan.panels, v_dim, simd_);
    d_q_panels_ = arena.panels(if_given(d.q, plan.panels), dim);
    weighted_keys_ = arena.panels(corrects_d_queries() ? plan.panels : 0, dim);
    key_mean_ = arena.matrix(1, dim).data;
    q_rows_ = arena.matrices(plan.panels, simd_.cells(panel_lanes), dim);
    d_out_rows_ = arena.matrices(plan.panels, simd_.cells(panel_lanes), v_dim);
    own_sums_ = {arena.matrix(if_given(d.k, plan.key_block), dim),
                 arena.matrix(if_given(d.v, plan.key_block), v_dim)};
    staging_ =
        arena.matrix(std::max(panel_lanes, simd_.cells(plan.key_block)), std::max(dim, v_dim));
    more_staging_ = arena.matrix(panel_lanes, std::max(dim, v_dim));
  }

  /// Where O or dS is rounded to 16 bits, the error in a row's dS has a sum that is not 0. That
  /// moves dQ along the mean of its keys: by tens of percent, if they share a direction.
  bool corrects_d_queries() const {
    return d_.q.given() && (call_.out.type != ElementType::f32 || simd_.rounds_operands());
  }

  /// Packs a panel's Q and dO, and zeroes its dQ.
  void begin(const Task& task, Index number) {
    task_ = &task;
    const Panel panel = task.panel(number);
    pack(call_.q, panel, q_panels_[number], q_rows_[number]);
    pack(d_.out, panel, d_out_panels_[number], d_out_rows_[number]);
    if (d_.q.given()) zero(d_q_panels_[number], call_.dim());
    if (corrects_d_queries()) zero(weighted_keys_[number], call_.dim());
  }

  /// With dO rounded as it is for dP, so that a mean of the values cancels in dP - Δ.
  void d_out_dot_out(Index number, PerLane<float>& products) const {
    const Panel panel = task_->panel(number);
    simd_.of(d_.out.type).read(PanelRows(d_.out, batch(), panel), staging_);
    simd_.of(call_.out.type).read(PanelRows(call_.out, batch(), panel), more_staging_);
    products.fill(0.0f);
    simd_.dot_rows(staging_, more_staging_, panel.lanes(), call_.v_dim(), products.data());
  }

  /// Packs a block's K and V.
  void begin_block(const Tokens& keys) {
    keys_ = k_.operand(*task_, keys);
    values_ = v_.operand(*task_, keys);
    mean_of_ = {};
  }

  /// Room for a block's dK and dV.
  KeyGradients zeroed_sums(Index keys) const {
    if (d_.k.given()) zero(own_sums_.d_keys, keys);
    if (d_.v.given()) zero(own_sums_.d_values, keys);
    return own_sums_;
  }

  void scores(const VisibleTile& at, float* tile) const {
    simd_.dot(at.tile, simd_.after(at.skip, keys_).by_channels, call_.dim(),
              q_panels_[at.panel_number].data, plan_.scale, tile, nullptr);
  }

  void d_weights(const VisibleTile& at, float* tile) const {
    simd_.dot(at.tile, simd_.after(at.skip, values_).by_channels, call_.v_dim(),
              d_out_panels_[at.panel_number].data, 1.0f, tile, nullptr);
  }

  void add_d_values(const VisibleTile& at, const float* weights, Matrix sums) const {
    simd_.sum_over_lanes(at.tile, weights, d_out_rows_[at.panel_number], call_.v_dim(),
                         sums.from(at.skip), staging_.data);
  }

  void add_d_keys(const VisibleTile& at, const float* d_scores, Matrix sums) const {
    simd_.sum_over_lanes(at.tile, d_scores, q_rows_[at.panel_number], call_.dim(),
                         sums.from(at.skip), staging_.data);
  }

  void add_d_queries(const VisibleTile& at, const float* d_scores_by_keys) const {
    sum_over_keys(at, d_scores_by_keys, d_q_panels_);
  }

  /// Adds a tile to each lane's Σ share · key. Where all lanes see all keys, the keys' plain mean
  /// stands in for them, which spares a product.
  void add_weighted_keys(const VisibleTile& at, const float* shares, const RowSums& sums) {
    if (at.tile.visible != nullptr) return sum_over_keys(at, shares, weighted_keys_);
    const bool known = mean_of_.index == at.keys.index && mean_of_.count == at.keys.count;
    mean_of_ = at.keys;
    simd_.add_mean_of_keys(at.tile, sums.tile_shares.data(), simd_.after(at.skip, keys_).by_rows,
                           call_.dim(), known, key_mean_, weighted_keys_[at.panel_number].data);
  }

  /// Writes scale · (dQ + corrections[lane] · the lane's weighted keys).
  void write_d_queries(Index number, const PerLane<float>& corrections) const {
    const Panel panel = task_->panel(number);
    simd_.transpose(d_q_panels_[number], call_.dim(), panel.lanes(), staging_);
    if (corrects_d_queries()) {
      simd_.transpose(weighted_keys_[number], call_.dim(), panel.lanes(), more_staging_);
      simd_.add_rows(more_staging_, corrections.data(), panel.lanes(), call_.dim(), staging_);
      if (d_.part && d_.part->weighted_keys.given()) {
        write_scaled(more_staging_, d_.part->weighted_keys, panel);
      }
    }
    write_scaled(staging_, d_.q, panel);
  }

 private:
  Index batch() const { return task_->sequence.batch; }

  void sum_over_keys(const VisibleTile& at, const float* factors, const Matrices& panels) const {
    simd_.sum_over_keys(at.tile, factors, simd_.after(at.skip, keys_).by_rows, call_.dim(), nullptr,
                        panels[at.panel_number].data, staging_.data);
  }

  void write_scaled(Matrix rows, const Tensor& to, const Panel& panel) const {
    simd_.of(to.type).write(rows, &plan_.scale, 0, PanelRows(to, batch(), panel));
  }

  /// Q and dO are each needed twice: transposed for a dot, and as rows for a sum over the lanes.
  void pack(const Tensor& tensor, const Panel& panel, Matrix transposed, Matrix rows) const {
    const Operand packed =
        simd_.of(tensor.type)
            .pack(PanelRows(tensor, batch(), panel), {.by_channels = staging_, .by_rows = rows});
    simd_.transpose(packed.by_channels, panel.lanes(), simd_.cells(tensor.shape.dim), transposed);
  }

  const Plan& plan_;
  const Call& call_;
  const Routines& simd_;
  const GradientCall& d_;
  const KeyReader& k_;
  const KeyReader& v_;
  const Task* task_ = nullptr;
  Matrices q_panels_{}, d_out_panels_{}, d_q_panels_{}, weighted_keys_{};
  Matrices q_rows_{}, d_out_rows_{};
  Operand keys_{}, values_{};  ///< The current block.
  float* key_mean_ = nullptr;
  Tokens mean_of_{};
  KeyGradients own_sums_{};
  Matrix staging_{}, more_staging_{};
};

}  // namespace flashway::detail
