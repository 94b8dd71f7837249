// The results of the matmuls that have queries along the lanes: float panels, [channel][lane].

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// Forward's output, and which block of keys is at hand.
class PanelOutputs : public ForwardMatmul {
 public:
  Matrix output(Index number, Index lanes) final {
    transpose(outputs_[number], call_.v_dim(), lanes, staging_);
    return staging_;
  }

  void zero_output(Index number, Index /*lanes*/) final { zero(outputs_[number], call_.v_dim()); }

 protected:
  /// `staging_` also has room for a panel's rows of this width.
  PanelOutputs(const MatmulContext& context, Index width)
      : plan_(context.plan),
        call_(plan_.call),
        outputs_(context.arena.panels(plan_.panels, call_.v_dim())),
        staging_(context.arena.matrix(panel_lanes, std::max(width, call_.v_dim()))),
        lookahead_(context.lookahead) {}
  ~PanelOutputs() = default;

  void begin_output(const Task& task, Index number) {
    zero(outputs_[number], call_.v_dim());
    first_key_read_ = -1;
    if (number == 0 && plan_.reads_values) lookahead_.expect_task_end(task, call_.out, {&call_.q});
  }

  /// True once for each block, when the first panel sees it. The next block is then asked for.
  bool is_new(const Task& task, const KeyBlock& block) {
    if (std::exchange(first_key_read_, block.keys.index) == block.keys.index) return false;
    lookahead_.expect_block_after(task, block);
    return true;
  }

  const Plan& plan_;
  const Call& call_;
  Matrices outputs_;
  Matrix staging_;

 private:
  Lookahead& lookahead_;
  Index first_key_read_ = -1;
};

/// Backward's dQ, and the mean of keys that corrects it.
class QueryGradients : public BackwardMatmul {
 public:
  void add_d_queries(const VisibleTile& at, const float* d_scores_by_keys) final {
    add_keys(at, d_scores_by_keys, d_q_panels_[at.panel_number].data);
  }

  /// Where all lanes see all keys, the keys' plain mean stands in for them, which spares a matmul.
  void add_weighted_keys(const VisibleTile& at, const float* shares, const RowSums& sums) final {
    float* const panel = weighted_keys_[at.panel_number].data;
    if (at.tile.visible != nullptr) return add_keys(at, shares, panel);
    if (mean_of_.index != at.keys.index || mean_of_.count != at.keys.count) {
      find_mean_of_keys(at, key_mean_);
    }
    mean_of_ = at.keys;
    add_outer_product(at.tile, sums.tile_shares.data(), key_mean_, call_.dim(), panel);
  }

  void write_d_queries(Index number, const PerLane<float>& corrections) final {
    const Panel panel = task_->panel(number);
    transpose(d_q_panels_[number], call_.dim(), panel.lanes(), staging_);
    if (corrects_) {
      transpose(weighted_keys_[number], call_.dim(), panel.lanes(), more_staging_);
      plan_.simd.add_rows(more_staging_, corrections.data(), panel.lanes(), call_.dim(), staging_);
      if (d_.part && d_.part->weighted_keys.given()) {
        write_scaled(more_staging_, d_.part->weighted_keys, panel);
      }
    }
    write_scaled(staging_, d_.q, panel);
  }

 protected:
  /// `staging_` has room for a panel's rows of Q or dO, and for at least `staged_rows` such rows.
  QueryGradients(const MatmulContext& context, const GradientCall& d, Index staged_rows = 0)
      : plan_(context.plan), call_(plan_.call), d_(d), corrects_(corrects_d_queries(plan_, d)) {
    Arena& arena = context.arena;
    const Index widest = std::max(call_.dim(), call_.v_dim());
    staging_ = arena.matrix(std::max(panel_lanes, staged_rows), widest);
    more_staging_ = arena.matrix(panel_lanes, widest);
    d_q_panels_ = arena.panels(d.q.given() ? plan_.panels : 0, call_.dim());
    weighted_keys_ = arena.panels(corrects_ ? plan_.panels : 0, call_.dim());
    key_mean_ = arena.matrix(1, call_.dim()).data;
  }
  ~QueryGradients() = default;

  /// Zeroes the panel's sums, and gives dO · O for the dO in `staging_`, which the Cell may round.
  template <class Cell>
  void begin_panel(const Task& task, Index number, PerLane<float>& d_out_dot_out) {
    task_ = &task;
    const Panel panel = task.panel(number);
    if (d_.q.given()) zero(d_q_panels_[number], call_.dim());
    if (corrects_) zero(weighted_keys_[number], call_.dim());
    read_rows_of(call_.out.type, PanelRows(call_.out, batch(), panel), more_staging_);
    d_out_dot_out.fill(0.0f);
    dot_rows<Cell>(staging_, more_staging_, panel.lanes(), call_.v_dim(), d_out_dot_out.data());
  }

  void forget_mean_of_keys() { mean_of_ = {}; }
  Index batch() const { return task_->sequence.batch; }

  const Plan& plan_;
  const Call& call_;
  const GradientCall& d_;
  const Task* task_ = nullptr;
  Matrix staging_{};

 private:
  /// panel[channel][lane] += Σ factors[key][lane] · key[channel]
  virtual void add_keys(const VisibleTile& at, const float* factors, float* panel) = 0;
  virtual void find_mean_of_keys(const VisibleTile& at, float* mean) = 0;

  void write_scaled(Matrix rows, const Tensor& to, const Panel& panel) const {
    plan_.simd.of(to.type).write(rows, &plan_.scale, 0, PanelRows(to, batch(), panel));
  }

  bool corrects_;
  Matrix more_staging_{};
  Matrices d_q_panels_{}, weighted_keys_{};
  float* key_mean_ = nullptr;
  Tokens mean_of_{};
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
