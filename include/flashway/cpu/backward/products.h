// Backward's five products on one tile, and the packed operands that they need.
#pragma once

#include <algorithm>

#include "flashway/cpu/tile/visibility.h"

namespace flashway::detail {

class BackwardProducts {
 public:
  BackwardProducts(const Plan& plan, Arena& arena, const GradientCall& d)
      : plan_(plan), call_(plan.call), simd_(plan.simd), d_(d) {
    const Index dim = call_.dim();
    const Index v_dim = call_.v_dim();
    const Index key_pairs = words(plan.key_block);
    const auto if_given = [](const Tensor& tensor, Index count) {
      return tensor.given() ? count : 0;
    };
    q_panels_ = arena.panels(plan.panels, dim, simd_.per_word);
    d_out_panels_ = arena.panels(plan.panels, v_dim, simd_.per_word);
    d_q_panels_ = arena.panels(if_given(d.q, plan.panels), dim);
    weighted_keys_ = arena.panels(corrects_d_queries() ? plan.panels : 0, dim);
    key_mean_ = arena.matrix(1, dim).data;
    q_rows_ = arena.blocks(plan.panels, words(panel_lanes), dim);
    d_out_rows_ = arena.blocks(plan.panels, words(panel_lanes), v_dim);
    keys_ = arena.matrix(plan.key_block, words(dim));
    keys_by_rows_ = simd_.per_word == 1 ? keys_ : arena.matrix(key_pairs, dim);
    values_ = arena.matrix(plan.key_block, words(v_dim));
    d_keys_ = arena.matrix(if_given(d.k, plan.key_block), dim);
    d_values_ = arena.matrix(if_given(d.v, plan.key_block), v_dim);
    staging_ = arena.matrix(std::max(panel_lanes, key_pairs), std::max(dim, v_dim));
    outputs_ = arena.matrix(panel_lanes, std::max(dim, v_dim));
    starts_ = arena.take<std::byte*>(plan.key_block);
  }

  /// Whether O or dS is rounded to 16 bits. The error in a row's dS then has a sum that is not 0,
  /// which moves dQ along the mean of its keys: by tens of percent, if they share a direction.
  bool rounds() const { return call_.out.type != ElementType::f32 || simd_.per_word > 1; }
  bool corrects_d_queries() const { return d_.q.given() && rounds(); }

  /// Packs a panel's Q and dO, and zeroes its dQ.
  void begin(const Task& task, Index number) {
    task_ = &task;
    const Panel panel = task.panel(number);
    pack(call_.q, panel, q_panels_[number], q_rows_[number]);
    pack(d_.out, panel, d_out_panels_[number], d_out_rows_[number]);
    if (d_.q.given()) zero(d_q_panels_[number], call_.dim());
    if (corrects_d_queries()) zero(weighted_keys_[number], call_.dim());
  }

  void d_out_dot_out(Index number, PerLane<float>& products) const {
    const Panel panel = task_->panel(number);
    const Matrix d_out = simd_.per_word == 1 ? d_out_rows_[number] : staging_;
    if (simd_.per_word > 1) simd_.of(d_.out.type).read(PanelRows(d_.out, batch(), panel), d_out);
    simd_.of(call_.out.type).read(PanelRows(call_.out, batch(), panel), outputs_);
    products.fill(0.0f);
    simd_.dot_rows(d_out, outputs_, panel.lanes(), call_.v_dim(), products.data());
  }

  /// Packs a block's K and V, and zeroes this task's part of their gradients.
  void begin_block(const Tokens& keys) {
    const Index kv_head = task_->heads.begin / call_.group();
    const ElementRoutines& cache = simd_.of(call_.k.type);
    const Rows k = key_rows(call_, call_.k, task_->sequence, kv_head, keys, starts_);
    cache.pack_channels(k, keys_);
    if (simd_.per_word > 1 && d_.q.given()) cache.pack_rows(k, keys_by_rows_);
    cache.pack_channels(key_rows(call_, call_.v, task_->sequence, kv_head, keys, starts_), values_);
    mean_of_ = {};
    if (d_.k.given()) zero(d_keys_, keys.count);
    if (d_.v.given()) zero(d_values_, keys.count);
  }

  void scores(const VisibleTile& at, float* tile) const {
    simd_.dot(at.tile, keys_.from(at.skip), call_.dim(), q_panels_[at.panel_number].data,
              plan_.scale, tile);
  }

  void d_weights(const VisibleTile& at, float* tile) const {
    simd_.dot(at.tile, values_.from(at.skip), call_.v_dim(), d_out_panels_[at.panel_number].data,
              1.0f, tile);
  }

  void add_d_values(const VisibleTile& at, const float* weights) const {
    simd_.sum_over_lanes(at.tile, weights, d_out_rows_[at.panel_number], call_.v_dim(),
                         d_values_.from(at.skip), staging_.data);
  }

  void add_d_keys(const VisibleTile& at, const float* d_scores) const {
    simd_.sum_over_lanes(at.tile, d_scores, q_rows_[at.panel_number], call_.dim(),
                         d_keys_.from(at.skip), staging_.data);
  }

  void add_d_queries(const VisibleTile& at, const float* d_scores_by_keys) const {
    simd_.sum_over_keys(at.tile, d_scores_by_keys, keys_by_rows_.from(words(at.skip)), call_.dim(),
                        nullptr, d_q_panels_[at.panel_number].data, staging_.data);
  }

  /// Adds a tile to each lane's Σ share · key. Where all lanes see all keys, the keys' plain mean
  /// stands in for them, which spares a product.
  void add_weighted_keys(const VisibleTile& at, const float* shares, const RowSums& sums) {
    const Matrix keys = keys_by_rows_.from(words(at.skip));
    float* const panel = weighted_keys_[at.panel_number].data;
    if (at.tile.visible != nullptr) {
      return simd_.sum_over_keys(at.tile, shares, keys, call_.dim(), nullptr, panel, staging_.data);
    }
    const bool known = mean_of_.index == at.keys.index && mean_of_.count == at.keys.count;
    mean_of_ = at.keys;
    simd_.add_mean_of_keys(at.tile, sums.tile_shares.data(), keys, call_.dim(), known, key_mean_,
                           panel);
  }

  /// Writes scale · (dQ + corrections[lane] · the lane's weighted keys).
  void write_d_queries(Index number, const PerLane<float>& corrections) const {
    const Panel panel = task_->panel(number);
    simd_.transpose(d_q_panels_[number], call_.dim(), panel.lanes(), staging_);
    if (corrects_d_queries()) {
      simd_.transpose(weighted_keys_[number], call_.dim(), panel.lanes(), outputs_);
      simd_.add_rows(outputs_, corrections.data(), panel.lanes(), call_.dim(), staging_);
      if (d_.weighted_keys.given()) write_scaled(outputs_, d_.weighted_keys, panel);
    }
    write_scaled(staging_, d_.q, panel);
  }

  Matrix d_keys() const { return d_keys_; }
  Matrix d_values() const { return d_values_; }
  std::byte** key_starts() const { return starts_; }

 private:
  Index words(Index numbers) const { return ceil_div(numbers, simd_.per_word); }
  Index batch() const { return task_->sequence.batch; }

  void write_scaled(Matrix rows, const Tensor& to, const Panel& panel) const {
    simd_.of(to.type).write(rows, &plan_.scale, 0, PanelRows(to, batch(), panel));
  }

  /// Q and dO are each needed twice: transposed for a dot, and as rows for a sum over the lanes.
  void pack(const Tensor& tensor, const Panel& panel, Matrix transposed, Matrix rows) const {
    const PanelRows source(tensor, batch(), panel);
    simd_.of(tensor.type).pack_rows(source, rows);
    if (simd_.per_word > 1) simd_.of(tensor.type).pack_channels(source, staging_);
    simd_.transpose(simd_.per_word > 1 ? staging_ : rows, panel.lanes(), words(tensor.shape.dim),
                    transposed);
  }

  const Plan& plan_;
  const Call& call_;
  const Routines& simd_;
  const GradientCall& d_;
  const Task* task_ = nullptr;
  Blocks q_panels_{}, d_out_panels_{}, d_q_panels_{}, weighted_keys_{};
  float* key_mean_ = nullptr;
  Tokens mean_of_{};
  Blocks q_rows_{}, d_out_rows_{};
  Matrix keys_{}, keys_by_rows_{}, values_{};
  Matrix d_keys_{}, d_values_{};
  Matrix staging_{}, outputs_{};
  std::byte** starts_ = nullptr;
};

}  // namespace flashway::detail
