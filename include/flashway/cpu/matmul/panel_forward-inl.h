// Forward's two matmuls for many queries: on packed copies, with queries along the lanes.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// A block of K or V as packed cells.
template <class Cell>
class PackedBlock {
 public:
  PackedBlock(const MatmulContext& context, const KvReader& reader, Sums sums) : reader_(reader) {
    const Index keys = context.plan.key_block;
    const Index dim = reader.tensor().shape.dim;
    if (sums.over_channels)
      room_.by_channels = context.arena.matrix(keys, ceil_div(dim, Cell::size));
    if (sums.over_keys) room_.by_rows = context.arena.matrix(ceil_div(keys, Cell::size), dim);
  }

  /// `may_stay` allows float rows to be used where they lie.
  void read(const Task& task, const Tokens& keys, bool may_stay = false) {
    const TensorReader& tensor = reader_.of_tensor;
    if (reader_.is_cached()) {
      block_ = reader_.of_cache.copy(task, keys, room_);
    } else if (Cell::size == 1 && (tensor.has_blocks() || (may_stay && tensor.is_float_matrix()))) {
      block_.by_channels = block_.by_rows = tensor.matrix(task, keys);
    } else {
      block_ = Cell::pack(tensor.row_type(), tensor.rows(task, keys), room_);
    }
  }

  Matrix by_channels(const VisibleTile& at) const { return block_.by_channels.from(at.skip); }
  Matrix by_rows(const VisibleTile& at) const { return block_.by_rows.from(at.skip / Cell::size); }

 private:
  const KvReader& reader_;
  Operand room_{}, block_{};
};

/// [cell][lane] panels. The padding of the head size lies at the end of each, out of the way.
template <class Cell>
Matrices packed_panels(const MatmulContext& context, Index dim) {
  return context.arena.panels_of(context.plan.panels, padded_head_dim(dim) / Cell::size);
}

template <class Cell>
class PanelForward final : public PanelOutputs {
 public:
  explicit PanelForward(const MatmulContext& context)
      : PanelOutputs(context, cells(context.plan.call.dim())),
        keys_(context, context.k, {.over_channels = true}),
        values_(context, context.v, {.over_keys = plan_.reads_values}),
        queries_(packed_panels<Cell>(context, call_.dim())),
        spare_(context.arena.matrix(cells(plan_.key_block), call_.v_dim()).data) {}

  void begin(const Task& task, Index number) override {
    const Panel panel = task.panel(number);
    Cell::pack(call_.q.type, PanelRows(call_.q, task.sequence.batch, panel),
               {.by_channels = staging_});
    transpose(staging_, panel.lanes(), cells(call_.dim()), queries_[number]);
    begin_output(task, number);
  }

  const float* scores(const Task& task, const KeyBlock& block, const VisibleTile& at,
                      float* scores) override {
    if (is_new(task, block)) read(task, block, at.tile);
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
    sum_over_keys<Cell>(at.tile, weights, values_.by_rows(at), call_.v_dim(), rescale,
                        outputs_[at.panel_number].data, spare_);
  }

 private:
  static Index cells(Index numbers) { return ceil_div(numbers, Cell::size); }

  void read(const Task& task, const KeyBlock& block, const Tile& first_tile) {
    // A copy pays if several panels share it. A partial tile needs one too, to look for NaN.
    const bool may_stay = task.panels() == 1 && task.keys.count <= tuning::most_keys_in_place &&
                          first_tile.visible == nullptr;
    keys_.read(task, block.keys, may_stay);
    if (plan_.reads_values) values_.read(task, block.keys, may_stay);
  }

  PackedBlock<Cell> keys_, values_;
  Matrices queries_;
  float* spare_;
  alignas(64) PerLane<float> row_maxima_{};
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
