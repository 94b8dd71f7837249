// Forward's two matmuls under Precision::int8. Each token is quantised with a scale of its own, and
// a key after centring. Rows of floats are padded with zeros to `widest_vector`.
#ifndef FLASHWAY_MATMUL_INT8_INL_H
#define FLASHWAY_MATMUL_INT8_INL_H

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "flashway/cpu/kv/tensor_reader.h"
#include "flashway/cpu/matmul/arithmetic-inl.h"
#include "flashway/cpu/matmul/concept.h"
#include "flashway/cpu/matmul/int8_centres-inl.h"
#include "flashway/cpu/matmul/panel_results-inl.h"
#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/schedule/task.h"
#include "flashway/cpu/simd/cell-inl.h"
#include "flashway/cpu/simd/gemm-inl.h"
#include "flashway/cpu/simd/hadamard-inl.h"
#include "flashway/cpu/simd/integers-inl.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/softmax-inl.h"
#include "flashway/cpu/simd/square_gemm-inl.h"
#include "flashway/cpu/simd/tensor_rows-inl.h"
#include "flashway/cpu/simd/tile_gemms-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/cpu/tile/key_walk.h"
#include "flashway/cpu/tile/rows.h"
#include "flashway/cpu/tile/visibility.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// Quantised rows, four numbers to a cell. A number is its int8 times its row's scale.
struct QuantisedRows {
  Matrix cells;
  float* scales;
  /// For keys: what the queries' zero point adds to each one's dot products.
  std::int32_t* zero_point_compensation = nullptr;
};

/// Four int8. A, the keys or the values, is signed. B is not: the weights, or the queries + 128.
struct Int8Cell : PlainCell {
  static constexpr Index size = 4;
  static constexpr bool has_own_epilogue = true;
  static constexpr int query_zero_point = 128;
#if HWY_ARCH_ARM_A64
  using Kernel = SquareKernel;
  static constexpr arm::Instruction square_product = arm::usmmla;
#endif

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    return add_int8_products(b, a, sum);
  }

  template <std::size_t RowCount, std::size_t VectorCount>
  static HWY_INLINE void finish(const Gemm& p, Index row, Index column,
                                const Vector (&sums)[RowCount][VectorCount]) {
    const Gemm own = p;  // A local copy, which the stores cannot alias.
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
          const Vector sum =
              hn::ConvertTo(df, hn::Sub(hn::BitCast(di, sums[r][v]),
                                        hn::Set(di, own.row_compensation[to_size(row) + r])));
          store(hn::Mul(hn::Mul(sum, splat(own.row_scales[to_size(row) + r])), scales), c);
        }
      }
    }
  }
};

/// A row's largest magnitude, or NaN or infinity if it has one.
HWY_INLINE Vector largest_size(const float* row, Index width) {
  return hn::BitCast(df, hn::MaxOfLanes(di, hn::BitCast(di, largest_sizes_of(row, width))));
}

/// Adding 1.5·2^23 rounds, and leaves the whole number in the lowest byte.
HWY_INLINE hn::Vec<decltype(du)> rounded_product(Vector a, Vector b, float zero = 0) {
  return hn::BitCast(du, hn::MulAdd(a, b, splat(0x1.8p23f + zero)));
}

/// Joins the lowest byte of each of these numbers into cells.
HWY_INLINE Vector join_bytes(const hn::Vec<decltype(du)> (&numbers)[4]) {
  const auto pair = [&](int first) HWY_ATTR {
    return hn::BitwiseIfThenElse(hn::Set(du, 0xff), numbers[first],
                                 hn::ShiftLeft<8>(numbers[first + 1]));
  };
  return hn::BitCast(
      df, hn::BitwiseIfThenElse(hn::Set(du, 0xffff), pair(0), hn::ShiftLeft<16>(pair(2))));
}

/// Transforms queries or keys in place, and quantises them into [row][cell]. Queries, which have no
/// compensation, become unsigned. A row that is not finite gets the scale NaN.
template <class Cell>
HWY_NOINLINE void quantise_queries_or_keys(Matrix rows, Index count, Index width,
                                           const QuantisedRows& to) {
  hadamard_transform(rows, count, width, false);
  for (Index row = 0; row < count; ++row) {
    const Vector largest = largest_size(rows.row(row), width);
    to.scales[row] = hn::GetLane(hn::MulAdd(largest, hn::Zero(df), scale_for(largest, 127)));
  }
  const float zero = to.zero_point_compensation != nullptr ? 0 : Cell::query_zero_point;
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
    if (to.zero_point_compensation != nullptr)
      to.zero_point_compensation[row] =
          static_cast<std::int32_t>(hn::ReduceSum(du, sum) * Cell::query_zero_point);
  }
}

/// Quantises values into [cell][channel], with 0 for what is not finite. Returns whether all were.
template <class Cell>
bool quantise_values(Matrix rows, Index count, Index width, const QuantisedRows& to) {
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
    // The last row repeats to fill a cell, with the scale 0.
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
void int8_dot(const Tile& tile, const QuantisedRows& keys, Index width, const QuantisedRows& panel,
              float* scores) {  // NOLINT(readability-non-const-parameter): it is the GEMM's C.
  run_gemm<Cell>({.rows = tile.keys,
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
                  .row_compensation = keys.zero_point_compensation});
}

/// Folds each value's scale into its weights, and quantises those with a scale for each lane. The
/// weights go on, as zeros, to a whole cell.
HWY_INLINE Vector quantise_weights_of_lanes(float* column, Index keys, const float* value_scales) {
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
  const Vector scale = WeightCodes::step_for(
      hn::Max(hn::Max(largest[0], largest[1]), hn::Max(largest[2], largest[3])));
  WeightCodes codes(scale);
  for (Index key = 0; key < keys; key += 4)
    store(codes.next_cell(column + key * panel_lanes, panel_lanes), column + key / 4 * panel_lanes);
  return scale;
}

template <class Cell>
void int8_sum(const Tile& tile, float* weights, const QuantisedRows& values, Index channels,
              const float* rescale,
              float* panel) {  // NOLINT(readability-non-const-parameter): it is the GEMM's C.
  alignas(64) PerLane<float> scales;
  for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
    store(quantise_weights_of_lanes(weights + lane, tile.keys, values.scales),
          scales.data() + lane);
  }
  run_gemm<Cell>({.rows = channels,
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

template <class Cell>
class Int8Forward final : public PanelOutputs {
 public:
  explicit Int8Forward(const MatmulContext& context)
      : PanelOutputs(context, 0),
        k_(context.k.of_tensor),
        v_(context.v.of_tensor),
        width_(round_up(call_.dim(), widest_vector)),
        v_width_(round_up(call_.v_dim(), widest_vector)),
        centres_(plan_, context.arena) {
    Arena& arena = context.arena;
    const Index rows = round_up(std::max(plan_.key_block, panel_lanes), cell_rows);
    queries_ = arena.panels(plan_.panels, width_ / 4);
    query_scales_ = arena.matrix(plan_.panels, panel_lanes);
    floats_ = arena.matrix(KeyCentres::most_groups(plan_) * centred_group_keys,
                           std::max(width_, v_width_));
    keys_ = {arena.matrix(rows, width_ / 4), arena.take<float>(rows),
             arena.take<std::int32_t>(rows)};
    values_ = {arena.matrix(rows / 4, v_width_), arena.take<float>(rows)};
  }

  void begin(const Task& task, Index number) override {
    const Panel panel = task.panel(number);
    float* const scales = query_scales_.row(number);
    widen_rows(call_.q.type, PanelRows(call_.q, task.sequence.batch, panel), floats_);
    centres_.keep_queries(number, floats_, panel.lanes());
    quantise_queries_or_keys<Cell>(floats_, panel.lanes(), width_, {keys_.cells, scales});
    transpose(keys_.cells, panel.lanes(), width_ / 4, queries_[number]);
    for (Index lane = 0; lane < panel_lanes; ++lane)
      scales[lane] = lane < panel.lanes() ? scales[lane] * plan_.scale : 0;
    begin_output(task, number);
  }

  const float* scores(const Task& task, const KeyBlock& block, const VisibleTile& at,
                      float* scores) override {
    if (is_new(task, block)) read(task, block);
    const QuantisedRows keys{keys_.cells.from(at.skip), keys_.scales + at.skip,
                             keys_.zero_point_compensation + at.skip};
    int8_dot<Cell>(at.tile, keys, width_,
                   {queries_[at.panel_number], query_scales_.row(at.panel_number)}, scores);
    centres_.add_to(at, scores);
    return nullptr;
  }

  void exp_and_sum(const Tile& tile, const float* keep, SoftmaxState& state,
                   float* logits) override {
    exp_and_sum_as<FloatCell>(tile, keep, state, logits);
  }

  void accumulate(const VisibleTile& at, float* weights, const float* rescale) override {
    const Matrix out = outputs_[at.panel_number].numbers;
    // No rescaling makes a NaN or an infinity finite, so those are added before quantising.
    for (Index key = 0; !values_are_finite_ && key < at.keys.count; ++key) {
      add_non_finite_values(
          at.tile.lanes_seeing(key), call_.v_dim(),
          [&](Index channel) { return floats_.row(at.skip + key)[channel]; },
          [&](Index lane) { return weights[key * panel_lanes + lane]; },
          [&](Index lane, Index channel) -> float& { return out.row(channel)[lane]; });
    }
    int8_sum<Cell>(at.tile, weights, {values_.cells.from(at.skip / 4), values_.scales + at.skip},
                   call_.v_dim(), rescale, out.data);
  }

 private:
  static void widen_rows(ElementType type, const Rows& rows, Matrix to) {
    if (rows.width % widest_vector != 0) zero(to, rows.count);
    read_rows_of(type, rows, to);
  }

  void read(const Task& task, const KeyBlock& block) {
    const Tokens groups = KeyCentres::groups_of(task.sequence, block.keys);
    for (Index key = 0; key < groups.count; key += plan_.key_block) {
      const Tokens some = groups.slice(key, std::min(plan_.key_block, groups.count - key));
      widen_rows(k_.row_type(), k_.rows(task, some), floats_.from(key));
    }
    centres_.take_off(groups, floats_);
    quantise_queries_or_keys<Cell>(floats_.from(block.keys.index - groups.index), block.keys.count,
                                   width_, keys_);
    if (plan_.reads_values) {
      widen_rows(v_.row_type(), v_.rows(task, block.keys), floats_);
      values_are_finite_ = quantise_values<Cell>(floats_, block.keys.count, v_width_, values_);
    }
  }

  const TensorReader& k_;
  const TensorReader& v_;
  Index width_, v_width_;
  KeyCentres centres_;
  Matrices queries_{};
  Matrix query_scales_{};
  Matrix floats_{};  ///< Rows before they are quantised. A block's values stay here.
  QuantisedRows keys_{}, values_{};
  bool values_are_finite_ = true;
};

struct Int8Matmul {
  using Forward = Int8Forward<Int8Cell>;
  static constexpr bool is_built = may_have_int8_dot;
  static constexpr Reach least_reach = Reach::all;
  static constexpr Arithmetic arithmetic = Arithmetic::all(Rounding::int8);

  static MatmulTraits traits(const Call& call) {
    const bool is_tiled_as_bf16 = arithmetic_of(call, Stage::pages).weights == Rounding::bf16;
    return {.arithmetic = arithmetic,
            .numbers_per_cell = is_tiled_as_bf16 ? 2 : 1,
            .most_keys_per_block = int8_longest_sum};
  }
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_INT8_INL_H
#include "flashway/cpu/matmul/int8-inl.h"
#endif
#endif
