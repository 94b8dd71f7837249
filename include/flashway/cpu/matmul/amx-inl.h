// The bf16 matmuls on Intel's AMX. They take the bf16 kind's operands, but for a sum over the keys,
// which needs K or V transposed. Most wait in a queue, and run during the next tile's softmax.
#ifndef FLASHWAY_MATMUL_AMX_INL_H
#define FLASHWAY_MATMUL_AMX_INL_H

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>

#include "flashway/cpu/matmul/concept.h"
#include "flashway/cpu/matmul/panel_backward-inl.h"
#include "flashway/cpu/matmul/panel_forward-inl.h"
#include "flashway/cpu/matmul/panel_results-inl.h"
#include "flashway/cpu/simd/amx_gemm-inl.h"
#include "flashway/cpu/simd/bf16_cell-inl.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/softmax-inl.h"
#include "flashway/cpu/simd/softmax_gradient-inl.h"
#include "flashway/cpu/simd/tile_gemms-inl.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

class AmxForward;
class AmxBackward;

struct AmxMatmul {
  using Forward = AmxForward;
  using Backward = AmxBackward;
  static constexpr bool is_built = may_have_amx;
  static constexpr Reach least_reach = Reach::bf16;
  static constexpr Arithmetic arithmetic = Arithmetic::of_amx();

  static MatmulTraits traits(const Call& /*call*/) {
    // AMX adds up 32 keys at a time. A row's bits would follow its panel's other rows if those
    // could move where the 32 start.
    return {.arithmetic = arithmetic, .numbers_per_cell = 2, .keys_kept_together = 2 * amx::side};
  }
};

#if FLASHWAY_MAY_HAVE_AMX && HWY_TARGET <= HWY_AVX3

/// How often the softmax pauses in a tile.
inline Index key_groups_in(const Tile& tile) {
  return ceil_div(tile.lanes, vector_lanes) * ceil_div(tile.keys, key_group);
}

/// Fills up the rows of an operand that has this many numbers in pairs, for AmxGemm.
inline void zero_further_pairs(Matrix pairs, Index numbers) {
  const Index used = pairs_in(numbers);
  zero(pairs.from(used), round_up(used, amx::side) - used);
}

/// products[key][lane] = Σ keys[key][channel] · panel[channel][lane]
// NOLINTNEXTLINE(readability-non-const-parameter): the GEMM writes them.
inline AmxGemm amx_dot(const Tile& tile, Matrix keys, Index dim, const float* panel,
                       float* products) {
  return {.rows = tile.keys,
          .columns = tile.lanes,
          .depth = pairs_in(dim),
          .a = keys.data,
          .a_pitch = keys.pitch,
          .b = panel,
          .b_pitch = panel_lanes,
          .c = {products, panel_lanes},
          .prefetch = tile.prefetch,
          .accumulate = false};
}

/// scores = scale · products, which may be the same tile. It also gives each lane's largest score.
inline HWY_NOINLINE void scale_products(const Tile& whole_tile, const float* products, float scale,
                                        float* scores, float* row_maxima) {
  const Tile tile = whole_tile;
  for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
    // Four maxima, since each has a latency of four cycles.
    Vector maxima[4];
    for (Vector& max : maxima) max = splat(std::numeric_limits<float>::lowest());
    const auto take = [&](Index key, Vector& max) HWY_ATTR {
      const Vector score = hn::Mul(load(products + key * panel_lanes + lane), splat(scale));
      store(score, scores + key * panel_lanes + lane);
      max = hn::Max(max, score);
    };
    Index key = 0;
    for (; key + 4 <= tile.keys; key += 4) {
      HWY_UNROLL(4)
      for (int i = 0; i < 4; ++i) take(key + i, maxima[i]);
    }
    for (; key < tile.keys; ++key) take(key, maxima[0]);
    store(hn::Max(hn::Max(maxima[0], maxima[1]), hn::Max(maxima[2], maxima[3])), row_maxima + lane);
  }
}

/// A block of K or V as [channel][pair of keys].
class TransposedBlock {
 public:
  TransposedBlock(const MatmulContext& context, Index dim)
      : dim_(dim),
        room_(context.arena.matrices(2, round_up(dim, amx::side),
                                     pairs_in(context.plan.key_block))) {}

  void pack(Matrix by_rows, Index keys) { transpose(by_rows, pairs_in(keys), dim_, room_[0]); }

  /// As sum_over_keys, but it may leave the GEMM in the queue.
  void sum_over_keys(const VisibleTile& at, const float* weights, const float* rescale,
                     const PanelSums& sums, AmxQueue& queue) const {
    const Tile& tile = at.tile;
    const Matrix terms{room_[0].data + at.skip / 2, room_.pitch};
    const bool isolate = tile.visible != nullptr &&
                         copy_if_not_finite<Bf16Cell>(terms, dim_, pairs_in(tile.keys), room_[1]);
    queue.push({.rows = dim_,
                .columns = tile.lanes,
                .depth = pairs_in(tile.keys),
                .a = isolate ? room_[1].data : terms.data,
                .a_pitch = room_.pitch,
                .b = weights,
                .b_pitch = panel_lanes,
                .c = sums.numbers,
                .prefetch = tile.prefetch,
                .rescale = rescale});
    if (!isolate) return;
    queue.finish();
    add_non_finite_keys<Bf16Cell>(tile, weights, dim_, sums, [&](Index key, Index channel) {
      return number_at<Bf16Cell>(terms.row(channel), 1, key);
    });
  }

 private:
  Index dim_;
  Matrices room_;  ///< The block, and a tile's copy without what is not finite.
};

/// While the vector units exponentiate a tile, AMX multiplies the last tile's weights by V, and K
/// by the next panel's queries.
class AmxForward final : public PanelOutputs {
 public:
  explicit AmxForward(const MatmulContext& context)
      : PanelOutputs(context, pairs_in(context.plan.call.dim())),
        keys_(context, context.k, {.over_channels = true}),
        values_(context, context.v, {.over_keys = plan_.reads_values}),
        value_columns_(context, call_.v_dim()),
        queries_(packed_panels<Bf16Cell>(context, call_.dim())),
        products_ahead_(context.arena.tile(plan_.key_block)),
        weights_(context.arena.tile(pairs_in(plan_.key_block))),
        last_weights_(context.arena.tile(pairs_in(plan_.key_block))) {}

  void begin(const Task& task, Index number) override {
    task_ = &task;
    pack_queries<Bf16Cell>(call_, task, number, staging_, queries_[number]);
    begin_output(task, number);
  }

  const float* scores(const Task& task, const KeyBlock& block, const VisibleTile& at,
                      float* scores) override {
    if (is_new(task, block)) {
      keys_.read(task, block.keys);
      unread_values_ = block.keys;
      panel_ahead_ = -1;
    }
    const auto dot = [&](const Tile& tile, Index panel, float* products) {
      return amx_dot(tile, keys_.by_channels(at), call_.dim(), queries_[panel].data, products);
    };
    const bool is_ready = at.panel_number == panel_ahead_;
    if (!is_ready) AmxQueue::run(dot(at.tile, at.panel_number, scores));
    scale_products(at.tile, is_ready ? products_ahead_ + at.skip * panel_lanes : scores,
                   plan_.scale, scores, row_maxima_.data());

    // If this panel sees the whole block, the next one is likely to.
    const Index next = at.panel_number + 1;
    if (plan_.reads_values && at.keys.count == block.keys.count && next < task.panels()) {
      const Tile tile{at.tile.keys, task.panel(next).lanes(), nullptr, at.tile.prefetch};
      queue_.push(dot(tile, next, products_ahead_));
      panel_ahead_ = next;
    }
    return row_maxima_.data();
  }

  void exp_and_sum(const Tile& tile, const float* keep, SoftmaxState& state,
                   float* logits) override {
    std::swap(weights_, last_weights_);
    queue_.spread_over(key_groups_in(tile));
    exp_and_sum_into<Bf16Cell>(tile, keep, state, logits, weights_, queue_);
    queue_.finish();
    zero_further_pairs({weights_, panel_lanes}, tile.keys);
  }

  /// V is read only now, when the last block's last GEMM has run.
  void accumulate(const VisibleTile& at, float* /*logits*/, const float* rescale) override {
    if (const Tokens keys = std::exchange(unread_values_, {}); keys.count > 0) {
      values_.read(*task_, keys);
      value_columns_.pack(values_.all_by_rows(), keys.count);
    }
    std::copy_n(rescale, panel_lanes, rescale_.begin());
    value_columns_.sum_over_keys(at, weights_, rescale_.data(), outputs_[at.panel_number], queue_);
  }

  Matrix output(Index number, Index lanes) override {
    queue_.finish();
    return PanelOutputs::output(number, lanes);
  }

 private:
  PackedBlock<Bf16Cell> keys_, values_;
  TransposedBlock value_columns_;
  Matrices queries_;
  const Task* task_ = nullptr;
  Tokens unread_values_{};
  float* products_ahead_;
  Index panel_ahead_ = -1;  ///< Whose products with the whole block those are.
  float* weights_;
  float* last_weights_;
  alignas(64) PerLane<float> row_maxima_{}, rescale_{};
  AmxQueue queue_;
};

/// While the vector units differentiate a tile's softmax, AMX adds the last tile to dV, dK and dQ.
class AmxBackward final : public PackedGradients<Bf16Cell> {
 public:
  AmxBackward(const MatmulContext& context, const GradientCall& d)
      : PackedGradients(context, d),
        key_columns_(context, d.q.given() ? call_.dim() : 0),
        cells_(room_for_cells(context)),
        last_cells_(room_for_cells(context)) {}

  void begin(const Task& task, Index number, PerLane<float>& d_out_dot_out) override {
    read_panel(task, number, d_out_dot_out, /*by_rows=*/false);
    for (const auto* panels : {&queries_, &d_outs_})
      zero_further_pairs(panels->by_rows(number), task.panel(number).lanes());
  }

  void scores(const VisibleTile& at, float* tile) override {
    AmxQueue::run(amx_dot(at.tile, keys_.by_channels(at), call_.dim(),
                          queries_.transposed(at.panel_number), tile));
    alignas(64) PerLane<float> unused_maxima;
    scale_products(at.tile, tile, plan_.scale, tile, unused_maxima.data());
  }

  void d_weights(const VisibleTile& at, float* tile) override {
    AmxQueue::run(amx_dot(at.tile, values_.by_channels(at), call_.v_dim(),
                          d_outs_.transposed(at.panel_number), tile));
  }

  GradientCells softmax_gradient(const Tile& tile, const GradientState& state,
                                 const GradientTiles& tiles, RowSums* sums) override {
    std::swap(cells_, last_cells_);
    queue_.spread_over(key_groups_in(tile));
    softmax_gradient_into<Bf16Cell>(tile, state, tiles, sums, cells_, queue_);
    queue_.finish();
    zero_further_lanes(tile, cells_.weights);
    zero_further_lanes(tile, cells_.d_scores);
    zero_further_pairs({cells_.d_scores_by_keys, panel_lanes}, tile.keys);
    if (tiles.shares != nullptr) zero_further_pairs({tiles.shares, panel_lanes}, tile.keys);
    return cells_;
  }

  void add_d_values(const VisibleTile& at, const float* weights, Matrix sums) override {
    sum_over_lanes(at, weights, d_outs_.by_rows(at.panel_number), call_.v_dim(), sums);
  }

  void add_d_keys(const VisibleTile& at, const float* d_scores, Matrix sums) override {
    sum_over_lanes(at, d_scores, queries_.by_rows(at.panel_number), call_.dim(), sums);
  }

  void end_block() override { queue_.finish(); }

 private:
  /// Pairs of lanes fill half of a tile's row, so the weights and dS share one tile.
  static GradientCells room_for_cells(const MatmulContext& context) {
    float* const both = context.arena.tile(context.plan.key_block);
    return {both, both != nullptr ? both + panel_lanes / 2 : nullptr,
            context.arena.tile(pairs_in(context.plan.key_block))};
  }

  /// Fills up each row of a tile that is paired along the lanes.
  static void zero_further_lanes(const Tile& tile, float* pairs) {
    const hn::Repartition<std::uint16_t, Floats> halves;
    const Index whole = tile.lanes / (2 * amx::side), rest = tile.lanes % (2 * amx::side);
    for (Index key = 0; rest > 0 && key < tile.keys; ++key) {
      float* const last = pairs + key * panel_lanes + whole * amx::side;
      const auto kept =
          hn::IfThenElseZero(hn::FirstN(halves, to_size(rest)), hn::BitCast(halves, load(last)));
      store(hn::BitCast(df, kept), last);
    }
  }

  void sum_over_lanes(const VisibleTile& at, const float* factors, Matrix terms, Index dim,
                      Matrix sums) {
    const Tile& tile = at.tile;
    const Index depth = round_up(pairs_in(tile.lanes), amx::side);
    const bool isolate =
        tile.visible != nullptr && copy_if_not_finite<Bf16Cell>(terms, depth, dim, staging_);
    const Matrix finite = isolate ? staging_ : terms;
    queue_.push({.rows = tile.keys,
                 .columns = dim,
                 .depth = depth,
                 .a = factors,
                 .a_pitch = panel_lanes,
                 .b = finite.data,
                 .b_pitch = finite.pitch,
                 .c = sums.from(at.skip),
                 .prefetch = tile.prefetch});
    if (!isolate) return;
    queue_.finish();
    add_non_finite_lanes<Bf16Cell>(tile, factors, terms, dim, sums.from(at.skip));
  }

  void read_block(const Tokens& keys) override {
    pack_block(keys);
    if (d_.q.given()) key_columns_.pack(keys_.all_by_rows(), keys.count);
  }

  void add_keys(const VisibleTile& at, const float* factors, const PanelSums& sums) override {
    if (factors == cells_.d_scores_by_keys)
      return key_columns_.sum_over_keys(at, factors, nullptr, sums, queue_);
    AmxQueue at_once;  // The next softmax overwrites the loop's own tiles.
    key_columns_.sum_over_keys(at, factors, nullptr, sums, at_once);
    at_once.finish();
  }

  TransposedBlock key_columns_;
  GradientCells cells_, last_cells_;
  AmxQueue queue_;
};

#endif

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_AMX_INL_H
#include "flashway/cpu/matmul/amx-inl.h"
#endif
#endif
