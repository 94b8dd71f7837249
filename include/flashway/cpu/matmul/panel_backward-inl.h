// Backward's matmuls on packed copies, with queries along the lanes.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

template <class Cell>
class PanelBackward final : public BackwardMatmul {
 public:
  PanelBackward(const MatmulContext& context, const GradientCall& d)
      : plan_(context.plan),
        call_(plan_.call),
        d_(d),
        corrects_(corrects_d_queries(plan_, d)),
        keys_(context, context.k, {.over_channels = true, .over_keys = d.q.given()}),
        values_(context, context.v, {.over_channels = true}) {
    Arena& arena = context.arena;
    const Index dim = call_.dim();
    const Index v_dim = call_.v_dim();
    q_panels_ = packed_panels<Cell>(context, dim);
    d_out_panels_ = packed_panels<Cell>(context, v_dim);
    d_q_panels_ = arena.panels(d.q.given() ? plan_.panels : 0, dim);
    weighted_keys_ = arena.panels(corrects_ ? plan_.panels : 0, dim);
    key_mean_ = arena.matrix(1, dim).data;
    q_rows_ = arena.matrices(plan_.panels, panel_lanes / Cell::size, dim);
    d_out_rows_ = arena.matrices(plan_.panels, panel_lanes / Cell::size, v_dim);
    staging_ = arena.matrix(std::max(panel_lanes, ceil_div(plan_.key_block, Cell::size)),
                            std::max(dim, v_dim));
    more_staging_ = arena.matrix(panel_lanes, std::max(dim, v_dim));
  }

  void begin(const Task& task, Index number, PerLane<float>& d_out_dot_out) override {
    task_ = &task;
    const Panel panel = task.panel(number);
    pack(call_.q, panel, q_panels_[number], q_rows_[number]);
    pack(d_.out, panel, d_out_panels_[number], d_out_rows_[number]);
    if (d_.q.given()) zero(d_q_panels_[number], call_.dim());
    if (corrects_) zero(weighted_keys_[number], call_.dim());

    read_rows_of(d_.out.type, PanelRows(d_.out, batch(), panel), staging_);
    read_rows_of(call_.out.type, PanelRows(call_.out, batch(), panel), more_staging_);
    d_out_dot_out.fill(0.0f);
    dot_rows<Cell>(staging_, more_staging_, panel.lanes(), call_.v_dim(), d_out_dot_out.data());
  }

  void begin_block(const Tokens& keys) override {
    keys_.read(*task_, keys);
    values_.read(*task_, keys);
    mean_of_ = {};
  }

  void scores(const VisibleTile& at, float* tile) override {
    dot<Cell>(at.tile, keys_.by_channels(at), call_.dim(), q_panels_[at.panel_number].data,
              plan_.scale, tile, nullptr);
  }

  void d_weights(const VisibleTile& at, float* tile) override {
    dot<Cell>(at.tile, values_.by_channels(at), call_.v_dim(), d_out_panels_[at.panel_number].data,
              1.0f, tile, nullptr);
  }

  const float* softmax_gradient(const Tile& tile, const GradientState& state,
                                const GradientTiles& tiles, RowSums* sums) override {
    return HWY_NAMESPACE::softmax_gradient<Cell>(tile, state, tiles, sums);
  }

  void add_d_values(const VisibleTile& at, const float* weights, Matrix sums) override {
    sum_over_lanes<Cell>(at.tile, weights, d_out_rows_[at.panel_number], call_.v_dim(),
                         sums.from(at.skip), staging_.data);
  }

  void add_d_keys(const VisibleTile& at, const float* d_scores, Matrix sums) override {
    sum_over_lanes<Cell>(at.tile, d_scores, q_rows_[at.panel_number], call_.dim(),
                         sums.from(at.skip), staging_.data);
  }

  void add_d_queries(const VisibleTile& at, const float* d_scores_by_keys) override {
    add_keys(at, d_scores_by_keys, d_q_panels_);
  }

  /// Where all lanes see all keys, the keys' plain mean stands in for them, which spares a matmul.
  void add_weighted_keys(const VisibleTile& at, const float* shares, const RowSums& sums) override {
    if (at.tile.visible != nullptr) return add_keys(at, shares, weighted_keys_);
    const bool known = mean_of_.index == at.keys.index && mean_of_.count == at.keys.count;
    mean_of_ = at.keys;
    add_mean_of_keys<Cell>(at.tile, sums.tile_shares.data(), keys_.by_rows(at), call_.dim(), known,
                           key_mean_, weighted_keys_[at.panel_number].data);
  }

  void write_d_queries(Index number, const PerLane<float>& corrections) override {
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

 private:
  Index batch() const { return task_->sequence.batch; }

  void add_keys(const VisibleTile& at, const float* factors, const Matrices& panels) const {
    sum_over_keys<Cell>(at.tile, factors, keys_.by_rows(at), call_.dim(), nullptr,
                        panels[at.panel_number].data, staging_.data);
  }

  void write_scaled(Matrix rows, const Tensor& to, const Panel& panel) const {
    plan_.simd.of(to.type).write(rows, &plan_.scale, 0, PanelRows(to, batch(), panel));
  }

  /// Q and dO are each needed twice: transposed for S and dP, and as rows for dK and dV.
  void pack(const Tensor& tensor, const Panel& panel, Matrix transposed, Matrix rows) const {
    const Operand packed = Cell::pack(tensor.type, PanelRows(tensor, batch(), panel),
                                      {.by_channels = staging_, .by_rows = rows});
    transpose(packed.by_channels, panel.lanes(), ceil_div(tensor.shape.dim, Cell::size),
              transposed);
  }

  const Plan& plan_;
  const Call& call_;
  const GradientCall& d_;
  bool corrects_;
  const Task* task_ = nullptr;
  PackedBlock<Cell> keys_, values_;
  Matrices q_panels_{}, d_out_panels_{}, d_q_panels_{}, weighted_keys_{};
  Matrices q_rows_{}, d_out_rows_{};
  float* key_mean_ = nullptr;
  Tokens mean_of_{};
  Matrix staging_{}, more_staging_{};
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
