// Backward's matmuls on packed copies, with queries along the lanes.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

template <class Cell>
class PanelBackward final : public QueryGradients {
 public:
  PanelBackward(const MatmulContext& context, const GradientCall& d)
      : QueryGradients(context, d, ceil_div(context.plan.key_block, Cell::size)),
        keys_(context, context.k, {.over_channels = true, .over_keys = d.q.given()}),
        values_(context, context.v, {.over_channels = true}),
        q_panels_(packed_panels<Cell>(context, call_.dim())),
        d_out_panels_(packed_panels<Cell>(context, call_.v_dim())),
        q_rows_(context.arena.matrices(plan_.panels, panel_lanes / Cell::size, call_.dim())),
        d_out_rows_(context.arena.matrices(plan_.panels, panel_lanes / Cell::size, call_.v_dim())) {
  }

  void begin(const Task& task, Index number, PerLane<float>& d_out_dot_out) override {
    const Panel panel = task.panel(number);
    const PanelRows q(call_.q, task.sequence.batch, panel);
    const PanelRows d_out(d_.out, task.sequence.batch, panel);
    pack(call_.q.type, q, q_panels_[number], q_rows_[number]);
    pack(d_.out.type, d_out, d_out_panels_[number], d_out_rows_[number]);
    read_rows_of(d_.out.type, d_out, staging_);
    begin_panel<Cell>(task, number, d_out_dot_out);
  }

  void begin_block(const Tokens& keys) override {
    keys_.read(*task_, keys);
    values_.read(*task_, keys);
    forget_mean_of_keys();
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

 private:
  void add_keys(const VisibleTile& at, const float* factors, float* panel) override {
    sum_over_keys<Cell>(at.tile, factors, keys_.by_rows(at), call_.dim(), nullptr, panel,
                        staging_.data);
  }

  void find_mean_of_keys(const VisibleTile& at, float* mean) override {
    mean_of_keys<Cell>(at.tile, keys_.by_rows(at), call_.dim(), mean);
  }

  /// Q and dO are each needed twice: transposed for S and dP, and as rows for dK and dV.
  void pack(ElementType type, const Rows& from, Matrix transposed, Matrix rows) const {
    const Operand packed = Cell::pack(type, from, {.by_channels = staging_, .by_rows = rows});
    transpose(packed.by_channels, from.count, ceil_div(from.width, Cell::size), transposed);
  }

  PackedBlock<Cell> keys_, values_;
  Matrices q_panels_, d_out_panels_;
  Matrices q_rows_, d_out_rows_;
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
