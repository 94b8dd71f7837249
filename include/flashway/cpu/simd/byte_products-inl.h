// Forward's two products under Precision::int8, and the rounding of their operands.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// Four bytes. A, the keys or the values, is signed. B is not: the weights, or the queries + 128.
struct ByteCell : PlainCell {
  static constexpr Index size = 4;
  static constexpr bool has_own_epilogue = true;
  static constexpr int query_zero = 128;

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    return add_quads(b, a, sum);
  }

  template <std::size_t RowCount, std::size_t VectorCount>
  static HWY_INLINE void finish(const Product& p, Index row, Index column,
                                const Vector (&sums)[RowCount][VectorCount]) {
    const Product own = p;  // A local copy, which the stores cannot alias.
    HWY_UNROLL(4)
    for (std::size_t v = 0; v < VectorCount; ++v, column += vector_lanes) {
      const Vector scales = load(own.column_scales + column);
      float* c = own.c.row(row) + column;
      if (own.accumulate) {
        const Vector rescale = load(own.rescale + column);
        HWY_UNROLL(6)
        for (std::size_t r = 0; r < RowCount; ++r, c += panel_lanes) {
          const Vector sum = hn::ConvertTo(df, hn::BitCast(di, sums[r][v]));
          store(hn::MulAdd(sum, scales, hn::Mul(load(c), rescale)), c);
        }
      } else {
        HWY_UNROLL(6)
        for (std::size_t r = 0; r < RowCount; ++r, c += panel_lanes) {
          const Vector sum = hn::ConvertTo(
              df,
              hn::Sub(hn::BitCast(di, sums[r][v]), hn::Set(di, own.row_excess[to_size(row) + r])));
          store(hn::Mul(hn::Mul(sum, splat(own.row_scales[to_size(row) + r])), scales), c);
        }
      }
    }
  }
};

/// A row's largest size, or NaN or infinity if it has one: as integers, those are the largest.
HWY_INLINE Vector largest_size(const float* row, Index width) {
  auto largest = hn::Zero(di);
  for (Index i = 0; i < width; i += vector_lanes)
    largest = hn::Max(largest, hn::BitCast(di, hn::Abs(load(row + i))));
  return hn::BitCast(df, hn::MaxOfLanes(di, largest));
}

/// Adding 1.5·2^23 rounds, and leaves the whole number in the lowest byte.
HWY_INLINE hn::Vec<decltype(du)> rounded_product(Vector a, Vector b, float zero = 0) {
  return hn::BitCast(du, hn::MulAdd(a, b, splat(0x1.8p23f + zero)));
}

/// The cells whose bytes are the lowest of these.
HWY_INLINE Vector join_bytes(const hn::Vec<decltype(du)> (&numbers)[4]) {
  const auto pair = [&](int first) HWY_ATTR {
    return hn::BitwiseIfThenElse(hn::Set(du, 0xff), numbers[first],
                                 hn::ShiftLeft<8>(numbers[first + 1]));
  };
  return hn::BitCast(
      df, hn::BitwiseIfThenElse(hn::Set(du, 0xffff), pair(0), hn::ShiftLeft<16>(pair(2))));
}

template <class Cell>
void round_rotated(Matrix rows, Index count, Index width, const ByteRows& to) {
  rotate(rows, count, width, false);
  for (Index row = 0; row < count; ++row) {
    const Vector largest = largest_size(rows.row(row), width);
    to.scales[row] = hn::GetLane(hn::MulAdd(largest, hn::Zero(df), scale_for(largest, 127)));
  }
  const float zero = to.excess != nullptr ? 0 : Cell::query_zero;
  const hn::Rebind<std::uint8_t, Floats> narrow_tag;
  for (Index row = 0; row < count; ++row) {
    const Vector factor = splat(1 / to.scales[row]);
    auto* const bytes = reinterpret_cast<std::uint8_t*>(to.cells.row(row));
    auto sum = hn::Zero(du);
    for (Index i = 0; i < width; i += vector_lanes) {
      const auto numbers = rounded_product(load(rows.row(row) + i), factor, zero);
      hn::StoreU(hn::TruncateTo(narrow_tag, numbers), narrow_tag, bytes + i);
      sum = hn::Add(sum, hn::Sub(numbers, rounded_product(hn::Zero(df), hn::Zero(df))));
    }
    if (to.excess != nullptr)
      to.excess[row] = static_cast<std::int32_t>(hn::ReduceSum(du, sum) * Cell::query_zero);
  }
}

HWY_INLINE Vector finite_part(Vector numbers) {
  return hn::IfThenElseZero(hn::IsFinite(numbers), numbers);
}

template <class Cell>
bool round_values(Matrix rows, Index count, Index width, const ByteRows& to) {
  bool all_finite = true;
  for (Index row = 0; row < count; ++row) {
    Vector largest = largest_size(rows.row(row), width);
    if (HWY_UNLIKELY(!hwy::ScalarIsFinite(hn::GetLane(largest)))) {
      all_finite = false;
      largest = hn::Zero(df);
      for (Index i = 0; i < width; i += vector_lanes)
        largest = hn::Max(largest, hn::Abs(finite_part(load(rows.row(row) + i))));
      largest = hn::MaxOfLanes(df, largest);
    }
    to.scales[row] = hn::GetLane(scale_for(largest, 127));
  }
  for (Index first = 0; first < count; first += Cell::size) {
    // Past the last row it repeats, with the scale 0.
    const float* sources[4];
    Vector factors[4];
    HWY_UNROLL(4)
    for (int k = 0; k < 4; ++k) {
      const Index row = std::min(first + k, count - 1);
      if (first + k >= count) to.scales[first + k] = 0;
      sources[k] = rows.row(row);
      factors[k] = splat(1 / to.scales[row]);
    }
    for (Index i = 0; i < width; i += vector_lanes) {
      hn::Vec<decltype(du)> numbers[4];
      HWY_UNROLL(4)
      for (int k = 0; k < 4; ++k) {
        numbers[k] = rounded_product(
            all_finite ? load(sources[k] + i) : finite_part(load(sources[k] + i)), factors[k]);
      }
      store(join_bytes(numbers), to.cells.row(first / Cell::size) + i);
    }
  }
  return all_finite;
}

template <class Cell>
void byte_dot(const Tile& tile, const ByteRows& keys, Index width, const ByteRows& panel,
              float* scores) {  // NOLINT(readability-non-const-parameter): it is the product's C.
  multiply<Cell>({.rows = tile.keys,
                  .columns = tile.lanes,
                  .steps = width / Cell::size,
                  .a = keys.cells.data,
                  .a_row = keys.cells.pitch,
                  .a_step = 1,
                  .b = panel.cells.data,
                  .b_pitch = panel_lanes,
                  .c = {scores, panel_lanes},
                  .prefetch = tile.prefetch,
                  .accumulate = false,
                  .column_scales = panel.scales,
                  .row_scales = keys.scales,
                  .row_excess = keys.excess});
}

/// Folds each value's scale into its weights, and rounds those with a scale for each lane. The
/// weights go on, as zeros, to a whole cell.
HWY_INLINE Vector round_column(float* column, Index keys, const float* value_scales) {
  Vector largest[4] = {hn::Zero(df), hn::Zero(df), hn::Zero(df), hn::Zero(df)};
  for (Index key = 0; key < keys; key += 4) {
    HWY_UNROLL(4)
    for (int k = 0; k < 4; ++k) {
      float* const at = column + (key + k) * panel_lanes;
      const Vector scaled = hn::Mul(load(at), splat(value_scales[key + k]));
      largest[k] = hn::Max(largest[k], scaled);
      store(scaled, at);
    }
  }
  const Vector scale =
      scale_for(hn::Max(hn::Max(largest[0], largest[1]), hn::Max(largest[2], largest[3])), 255);
  const Vector factor = hn::Div(splat(1), scale);
  for (Index key = 0; key < keys; key += 4) {
    hn::Vec<decltype(du)> numbers[4];
    HWY_UNROLL(4)
    for (int k = 0; k < 4; ++k)
      numbers[k] = rounded_product(load(column + (key + k) * panel_lanes), factor);
    store(join_bytes(numbers), column + key / 4 * panel_lanes);
  }
  return scale;
}

template <class Cell>
void byte_sum(const Tile& tile, float* weights, const ByteRows& values, Index channels,
              const float* rescale,
              float* panel) {  // NOLINT(readability-non-const-parameter): it is the product's C.
  alignas(64) PerLane<float> scales;
  for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
    store(round_column(weights + lane, tile.keys, values.scales), scales.data() + lane);
  }
  multiply<Cell>({.rows = channels,
                  .columns = tile.lanes,
                  .steps = ceil_div(tile.keys, Cell::size),
                  .a = values.cells.data,
                  .a_row = 1,
                  .a_step = values.cells.pitch,
                  .b = weights,
                  .b_pitch = panel_lanes,
                  .c = {panel, panel_lanes},
                  .prefetch = tile.prefetch,
                  .rescale = rescale,
                  .column_scales = scales.data()});
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
