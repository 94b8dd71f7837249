// The float results of the matmuls that have queries along the lanes: O and dQ.
#ifndef FLASHWAY_MATMUL_PANEL_RESULTS_INL_H
#define FLASHWAY_MATMUL_PANEL_RESULTS_INL_H

#include <algorithm>
#include <utility>

#include "flashway/cpu/matmul/concept.h"
#include "flashway/cpu/schedule/plan.h"
#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/schedule/task.h"
#include "flashway/cpu/simd/cell-inl.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/tile_gemms-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/cpu/tile/key_walk.h"
#include "flashway/cpu/tile/lookahead.h"
#include "flashway/cpu/tile/rows.h"
#include "flashway/cpu/tile/visibility.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// A sum over the keys for each panel of a task.
///
/// With many tiles, the sums are panels, [channel][lane], so that the softmax rescales whole
/// vectors and any head size fills them. A task that fits one tile rescales nothing, and
/// transposing would cost a fifth of its matmuls. So its sums are rows, as the result has them.
class TaskSums {
 public:
  TaskSums(Arena& arena, Index panels, Index dim) : room_(arena.panels(panels, dim)), dim_(dim) {}

  /// Zeroes a panel's sums. All panels of a task have the same layout.
  void begin(Index number, Index lanes, bool by_rows) {
    by_rows_ = by_rows;
    zero((*this)[number].numbers, by_rows ? lanes : dim_);
  }

  bool by_rows() const { return by_rows_; }

  PanelSums operator[](Index number) const {
    return {{room_[number].data, by_rows_ ? round_up(dim_, widest_vector) : panel_lanes}, by_rows_};
  }

  /// A panel's sums as [lane][channel], in `staging` unless they are rows already.
  Matrix rows(Index number, Index lanes, Matrix staging) const {
    if (by_rows_) return (*this)[number].numbers;
    transpose(room_[number], dim_, lanes, staging);
    return staging;
  }

 private:
  Matrices room_;
  Index dim_;
  bool by_rows_ = false;
};

/// Forward's output, and which block of keys is at hand.
class PanelOutputs : public ForwardMatmul {
 public:
  Matrix output(Index number, Index lanes) override {
    return outputs_.rows(number, lanes, staging_);
  }

  void zero_output(Index number, Index lanes) final {
    outputs_.begin(number, lanes, outputs_.by_rows());
  }

 protected:
  /// `staging_` also has room for a panel's rows of this width.
  PanelOutputs(const MatmulContext& context, Index width)
      : plan_(context.plan),
        call_(plan_.call),
        outputs_(context.arena, plan_.panels, call_.v_dim()),
        staging_(context.arena.matrix(panel_lanes, std::max(width, call_.v_dim()))),
        lookahead_(context.lookahead) {}
  ~PanelOutputs() = default;

  void begin_output(const Task& task, Index number, bool by_rows = false) {
    outputs_.begin(number, task.panel(number).lanes(), by_rows);
    first_key_read_ = -1;
    if (number == 0 && plan_.reads_values)
      lookahead_.expect_task_end(task, {&call_.out}, {&call_.q});
  }

  /// True once for each block, when the first panel sees it. The next block is then asked for.
  bool is_new(const Task& task, const KeyBlock& block) {
    if (std::exchange(first_key_read_, block.keys.index) == block.keys.index) return false;
    lookahead_.expect_block_after(task, block);
    return true;
  }

  const Plan& plan_;
  const Call& call_;
  TaskSums outputs_;
  Matrix staging_;

 private:
  Lookahead& lookahead_;
  Index first_key_read_ = -1;
};

/// Backward's dQ, and the mean of keys that corrects it.
class QueryGradients : public BackwardMatmul {
 public:
  void begin_block(const Tokens& keys) final {
    read_block(keys);
    mean_of_ = {};
  }

  void add_d_queries(const VisibleTile& at, const float* d_scores_by_keys) final {
    add_keys(at, d_scores_by_keys, d_queries_[at.panel_number]);
  }

  /// Where all lanes see all keys, the keys' plain mean stands in for them, which spares a matmul.
  void add_weighted_keys(const VisibleTile& at, const float* shares, const RowSums& sums) final {
    const PanelSums panel = weighted_keys_[at.panel_number];
    if (at.tile.visible != nullptr) return add_keys(at, shares, panel);
    if (mean_of_.index != at.keys.index || mean_of_.count != at.keys.count) {
      find_mean_of_keys(at, key_mean_);
    }
    mean_of_ = at.keys;
    add_outer_product(at.tile, sums.tile_shares.data(), key_mean_, call_.dim(), panel);
  }

  void write_d_queries(Index number, const PerLane<float>& corrections) final {
    const Panel panel = task_->panel(number);
    const Matrix d_queries = d_queries_.rows(number, panel.lanes(), staging_);
    if (corrects_) {
      const Matrix keys = weighted_keys_.rows(number, panel.lanes(), more_staging_);
      plan_.simd.add_rows(keys, corrections.data(), panel.lanes(), call_.dim(), d_queries);
      if (d_.part && d_.part->weighted_keys.given()) {
        write_scaled(keys, d_.part->weighted_keys, panel);
      }
    }
    write_scaled(d_queries, d_.q, panel);
  }

 protected:
  /// `staging_` has room for a panel's rows of Q or dO, and for at least `staged_rows` such rows.
  QueryGradients(const MatmulContext& context, const GradientCall& d, Index staged_rows = 0)
      : plan_(context.plan),
        call_(plan_.call),
        d_(d),
        corrects_(corrects_d_queries(plan_, d)),
        d_queries_(context.arena, d.q.given() ? plan_.panels : 0, call_.dim()),
        weighted_keys_(context.arena, corrects_ ? plan_.panels : 0, call_.dim()) {
    Arena& arena = context.arena;
    const Index widest = std::max(call_.dim(), call_.v_dim());
    staging_ = arena.matrix(std::max(panel_lanes, staged_rows), widest);
    more_staging_ = arena.matrix(panel_lanes, widest);
    key_mean_ = arena.matrix(1, call_.dim()).data;
  }
  ~QueryGradients() = default;

  /// Zeroes the panel's sums, and gives dO · O for these floats of dO, which the Cell may round.
  template <class Cell>
  void begin_panel(const Task& task, Index number, Matrix d_out, PerLane<float>& d_out_dot_out,
                   bool by_rows = false) {
    task_ = &task;
    const Panel panel = task.panel(number);
    if (d_.q.given()) d_queries_.begin(number, panel.lanes(), by_rows);
    if (corrects_) weighted_keys_.begin(number, panel.lanes(), by_rows);
    const Matrix out =
        floats_of(call_.out.type, PanelRows(call_.out, batch(), panel), more_staging_);
    d_out_dot_out.fill(0.0f);
    dot_rows<Cell>(d_out, out, panel.lanes(), call_.v_dim(), d_out_dot_out.data());
  }

  static Matrix floats_of(ElementType type, const Rows& rows, Matrix room) {
    return in_place_or_packed<FloatCell>(type, rows, {.by_rows = room}).by_rows;
  }

  Index batch() const { return task_->sequence.batch; }

  const Plan& plan_;
  const Call& call_;
  const GradientCall& d_;
  const Task* task_ = nullptr;
  Matrix staging_{};

 private:
  virtual void read_block(const Tokens& keys) = 0;
  /// sums(lane, channel) += Σ factors[key][lane] · key[channel]
  virtual void add_keys(const VisibleTile& at, const float* factors, const PanelSums& sums) = 0;
  virtual void find_mean_of_keys(const VisibleTile& at, float* mean) = 0;

  void write_scaled(Matrix rows, const Tensor& to, const Panel& panel) const {
    plan_.simd.of(to.type).write(rows, &plan_.scale, 0, PanelRows(to, batch(), panel));
  }

  bool corrects_;
  Matrix more_staging_{};
  TaskSums d_queries_, weighted_keys_;
  float* key_mean_ = nullptr;
  Tokens mean_of_{};
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_PANEL_RESULTS_INL_H
#include "flashway/cpu/matmul/panel_results-inl.h"
#endif
#endif
