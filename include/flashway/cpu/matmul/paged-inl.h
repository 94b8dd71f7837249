// Forward's two matmuls on a PagedCache, for a few queries or a quantised format. A key block is a
// page, whose slabs are operands as they lie.
#ifndef FLASHWAY_MATMUL_PAGED_INL_H
#define FLASHWAY_MATMUL_PAGED_INL_H

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "flashway/cpu/kv/page_tokens-inl.h"
#include "flashway/cpu/matmul/arithmetic-inl.h"
#include "flashway/cpu/matmul/concept.h"
#include "flashway/cpu/matmul/selector-inl.h"
#include "flashway/cpu/matmul/slab_cells-inl.h"
#include "flashway/cpu/matmul/slab_gemms-inl.h"
#include "flashway/cpu/schedule/plan.h"
#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/schedule/task.h"
#include "flashway/cpu/simd/bf16_cell-inl.h"
#include "flashway/cpu/simd/cell-inl.h"
#include "flashway/cpu/simd/gemm-inl.h"
#include "flashway/cpu/simd/hadamard-inl.h"
#include "flashway/cpu/simd/integers-inl.h"
#include "flashway/cpu/simd/page_kernels.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/softmax-inl.h"
#include "flashway/cpu/simd/tile_gemms-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/cpu/tile/key_walk.h"
#include "flashway/cpu/tile/rows.h"
#include "flashway/cpu/tile/visibility.h"
#include "flashway/detail/page_layout.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// How one side of the cache is multiplied: its GEMMs, and the form of their other operand.
struct SlabSide {
  SlabGemms gemms;
  Index numbers_per_cell;
  Operand (*pack)(ElementType type, const Rows& from, const Operand& to);
  void (*exp_and_sum)(const Tile& tile, const float* keep, SoftmaxState& state, float* logits);
  float (*number_at)(const float* cells, Index step, Index index);
};

template <class SlabCell, class OtherCell = FloatCell>
SlabSide slab_side() {
  SlabGemms gemms{nullptr, nullptr, &slab_dot<SlabCell>, &slab_sum<SlabCell>};
  if constexpr (SlabCell::is_integer) {
    gemms.quantise_queries = &quantise_queries<SlabCell>;
    gemms.quantise_weights = &quantise_weights<SlabCell>;
  }
  return {gemms, OtherCell::size, &OtherCell::pack, &exp_and_sum_as<OtherCell>,
          &number_at<OtherCell>};
}

/// The cell for each format. It is a template so that only the branches of this target compile.
template <bool HasPairs = Bf16Cell::is_built, bool MayDot = may_have_int8_dot>
SlabSide slab_side_for(const Call& call, CacheType type) {
  if (type == CacheType::f32) return slab_side<PageCell<FloatCell>>();
  if (type == CacheType::f16) return slab_side<F16Words>();
  if (type == CacheType::bf16) {
    if constexpr (HasPairs) {
      if (arithmetic_of(call, Stage::pages) == Arithmetic::all(Rounding::bf16))
        return slab_side<PageCell<Bf16Cell>, Bf16Cell>();
    }
    return slab_side<WidenedBf16Words>();
  }
  const bool is_int4 = type == CacheType::int4;
  if constexpr (MayDot) {
    if (uses_int8_dot()) return is_int4 ? slab_side<Int4Words<true>>() : slab_side<Int8Words>();
  }
  return is_int4 ? slab_side<Int4Words<has_int8_dot>>()
                 : slab_side<std::conditional_t<has_int8_dot, Int8Words, WidenedInt8Words>>();
}

class PagedForward final : public ForwardMatmul {
 public:
  explicit PagedForward(const MatmulContext& context)
      : plan_(context.plan),
        call_(plan_.call),
        cache_(call_.cache),
        for_keys_(slab_side_for(call_, cache_->keys.type)),
        for_values_(slab_side_for(call_, cache_->values.type)) {
    Arena& arena = context.arena;
    queries_ = arena.matrices(plan_.panels, panel_lanes, cache_->keys.width());
    columns_ = arena.panels(1, cache_->keys.width())[0];
    if (cache_->keys.has_centres())
      float_queries_ = arena.matrices(plan_.panels, panel_lanes, cache_->keys.width());
    query_scales_ = arena.take<LaneScales>(plan_.panels);
    outputs_ = arena.matrices(plan_.panels, panel_lanes, call_.v_dim());
    staging_ = arena.matrix(panel_lanes, call_.v_dim());
    by_lane_ = arena.tile(page_tokens);
    spare_ = arena.take<float>(page_tokens * cache_->values.width());
    if (!cache_->values.is_quantised()) return;
    transformed_ones_ = arena.take_filled(cache_->values.width(), 0.0f);
    std::fill_n(transformed_ones_, call_.v_dim(), 1.0f);
    hadamard_transform({transformed_ones_, 0}, 1, cache_->values.width(), false);
  }

  /// Reads a panel's queries, transformed and quantised as the keys are.
  void begin(const Task& task, Index number) override {
    // The splits of some queries follow one another, and rounding them costs as much as a page.
    const bool has_queries = task_ != nullptr && task_ != &task && task.splits.size() > 1 &&
                             task_->splits.begin == task.splits.begin && task.panels() == 1;
    task_ = &task;
    const Panel panel = task.panel(number);
    zero_output(number, panel.lanes());
    if (has_queries) return;
    const Matrix rows = cache_->keys.is_quantised() ? float_queries_[number] : queries_[number];
    zero(rows, panel.lanes());
    for_keys_.pack(call_.q.type, PanelRows(call_.q, task.sequence.batch, panel),
                   {.by_channels = rows});
    const Index width = cache_->keys.width();
    if (cache_->keys.format().is_transformed) hadamard_transform(rows, panel.lanes(), width, false);
    if (cache_->keys.is_quantised()) {
      transpose(rows, panel.lanes(), width, columns_);
      for_keys_.gemms.quantise_queries(columns_.data, width, panel.lanes(), query_scales_[number]);
      transpose(columns_, width, panel.lanes(), queries_[number]);
    }
  }

  const float* scores(const Task& /*task*/, const KeyBlock& block, const VisibleTile& at,
                      float* scores) override {
    next_keys_ = block.next;
    for_each_slab(cache_->keys, at, [&](const SlabTile& slab) {
      prefetch_value_scales(slab);
      for_keys_.gemms.dot(slab, queries_[at.panel_number], query_scales_[at.panel_number],
                          plan_.scale, by_lane_);
      if (slab.layout.has_centres()) add_centres(slab, float_queries_[at.panel_number]);
    });
    const Index early = at.keys.index % widest_vector;
    transpose({by_lane_ + at.keys.index % page_tokens - early, page_tokens}, at.tile.lanes,
              early + at.keys.count, {scores, panel_lanes});
    if (early > 0)
      std::memmove(scores, scores + early * panel_lanes,
                   to_size(at.keys.count * panel_lanes) * sizeof(float));
    return nullptr;
  }

  void exp_and_sum(const Tile& tile, const float* keep, SoftmaxState& state,
                   float* logits) override {
    for_values_.exp_and_sum(tile, keep, state, logits);
  }

  void accumulate(const VisibleTile& at, float* weights, const float* rescale) override {
    if (cache_->values.is_quantised()) quantise_weights(at, weights);
    for_each_slab(cache_->values, at, [&](const SlabTile& slab) {
      for_values_.gemms.sum(slab, weights, rescale, outputs_[at.panel_number],
                            {quantised_, staging_, spare_, transformed_ones_});
      if (cache_->values.not_finite(slab.slab) != 0) add_non_finite_tokens(at, slab, weights);
    });
  }

  Matrix output(Index number, Index lanes) override {
    if (cache_->values.format().is_transformed)
      hadamard_transform(outputs_[number], lanes, cache_->values.width(), true);
    return outputs_[number];
  }

  void zero_output(Index number, Index lanes) override { zero(outputs_[number], lanes); }

 private:
  /// Calls visit(SlabTile) for each KV head of the panel.
  template <class Visit>
  void for_each_slab(const SlabLayout& layout, const VisibleTile& at, const Visit& visit) const {
    const PageList& pages = cache_->sequences[task_->sequence.number];
    std::byte* const page = pages.of_token(at.keys.index);
    const Index group = call_.group();
    const Range heads{at.panel.heads.begin / group, ceil_div(at.panel.heads.end, group)};
    const Index lanes = at.tile.lanes / heads.size();
    const Index first = at.keys.index % page_tokens;
    // After the keys come the page's values, and after those the next page's keys.
    std::byte* const next_page = next_keys_.count > 0 ? pages.of_token(next_keys_.index) : page;
    const std::byte* const after = layout.of_keys && plan_.reads_values
                                       ? cache_->values.slab(page, heads.begin)
                                       : cache_->keys.slab(next_page, heads.begin);
    for (Index head = heads.begin, lane = 0; head < heads.end; ++head, lane += lanes) {
      visit(SlabTile{layout,
                     page,
                     head,
                     layout.slab(page, head),
                     {first, first + at.keys.count},
                     {lane, lane + lanes},
                     head + 1 < heads.end ? layout.slab(page, head + 1) : after});
    }
  }

  /// Adds scale · query · centre to the scores of the keys that are centred.
  void add_centres(const SlabTile& at, Matrix queries) const {
    for (Index number = 0; number < slab_centres; ++number) {
      const std::uint64_t keys =
          at.layout.members(at.slab, number) & low_bits(at.tokens.end) & ~low_bits(at.tokens.begin);
      if (keys == 0) continue;
      const Range tokens{std::countr_zero(keys) / vector_lanes * vector_lanes,
                         64 - std::countl_zero(keys)};
      for (Index first = at.lanes.begin; first < at.lanes.end; first += 4) {
        const Index count = std::min<Index>(4, at.lanes.end - first);
        const std::array products = four_dot_products(
            queries.from(first), count, at.layout.centre(at.slab, number), at.layout.width());
        for (Index lane = 0; lane < count; ++lane) {
          const Vector product = splat(plan_.scale * products[to_size(lane)]);
          for (Index token = tokens.begin; token < tokens.end; token += vector_lanes) {
            float* const scores = by_lane_ + (first + lane) * page_tokens + token;
            store(hn::Add(load(scores), hn::IfThenElseZero(lanes_of(keys, token), product)),
                  scores);
          }
        }
      }
    }
  }

  /// Past `count` rows, the last one repeats.
  static HWY_INLINE std::array<float, 4> four_dot_products(Matrix rows, Index count,
                                                           const bf16* with, Index width) {
    Vector sums[4] = {hn::Zero(df), hn::Zero(df), hn::Zero(df), hn::Zero(df)};
    for (Index i = 0; i < width; i += vector_lanes) {
      HWY_UNROLL(4)
      for (int row = 0; row < 4; ++row) {
        sums[row] = hn::MulAdd(load(rows.row(std::min<Index>(row, count - 1)) + i), widen(with + i),
                               sums[row]);
      }
    }
    std::array<float, 4> products;
    store_four_sums(sums, products.data());
    return products;
  }

  /// The weights of all heads are rounded before the first slab of values is read.
  void prefetch_value_scales(const SlabTile& keys) const {
    const SlabLayout& values = cache_->values;
    if (!values.is_quantised() || !plan_.reads_values) return;
    const auto* const scales =
        reinterpret_cast<const std::byte*>(&values.scales(values.slab(keys.page, keys.head)));
    for (std::size_t byte = 0; byte < sizeof(TokenScales); byte += cache_line) {
      prefetch_line(reinterpret_cast<std::uintptr_t>(scales + byte));
    }
  }

  void quantise_weights(const VisibleTile& at, const float* weights) {
    PerLane<const TokenScales*> scales;
    for_each_slab(cache_->values, at, [&](const SlabTile& slab) {
      std::fill(scales.begin() + slab.lanes.begin, scales.begin() + slab.lanes.end,
                &slab.layout.scales(slab.slab));
    });
    const Index first = at.keys.index % page_tokens;
    quantised_.cells = by_lane_;
    for_values_.gemms.quantise_weights(scales, at.tile.lanes, {first, first + at.keys.count},
                                       weights, quantised_);
  }

  /// The matmul left these tokens out, since a hidden pair's weight of 0 would not hide them.
  void add_non_finite_tokens(const VisibleTile& at, const SlabTile& slab,
                             const float* weights) const {
    for (Index key = 0; key < at.keys.count; ++key) {
      if ((slab.layout.not_finite(slab.slab) >> (slab.tokens.begin + key) & 1) == 0) continue;
      load_token({slab.layout, slab.slab, slab.tokens.begin + key}, spare_);
      add_non_finite_values(
          at.tile.lanes_seeing(key) & low_bits(slab.lanes.end) & ~low_bits(slab.lanes.begin),
          slab.layout.width(), [&](Index channel) { return spare_[channel]; },
          [&](Index lane) { return for_values_.number_at(weights + lane, panel_lanes, key); },
          [&](Index lane, Index channel) -> float& {
            return outputs_[at.panel_number].row(lane)[channel];
          });
    }
  }

  const Plan& plan_;
  const Call& call_;
  const CachedKeys* cache_;
  SlabSide for_keys_, for_values_;
  const Task* task_ = nullptr;
  Tokens next_keys_{};
  Matrices queries_{};
  Matrices float_queries_{};  ///< For quantised keys: transformed, and not yet quantised.
  Matrix columns_{};
  LaneScales* query_scales_ = nullptr;
  Matrices outputs_{};
  Matrix staging_{};
  /// The scores before they are transposed, and then the quantised weights.
  float* by_lane_ = nullptr;
  float* spare_ = nullptr;
  float* transformed_ones_ = nullptr;
  QuantisedWeights quantised_;
};

/// A prompt takes the panel matmuls where the slabs' words are their cells, or widen to them. That
/// spares it the transposing of each tile.
inline ForwardChoice choose_on_cache(Target target, const Call& call, bool decodes) {
  ForwardChoice choice = choose_forward<Reach::bf16>(target, call, Stage::pages);
  const auto fits_panels = [&](const SlabLayout& slabs) {
    return !slabs.is_quantised() && slabs.per_word() == choice.traits.numbers_per_cell;
  };
  if (decodes || !fits_panels(call.cache->keys) || !fits_panels(call.cache->values))
    choice.make = &make_matmul<ForwardMatmul, PagedForward>;
  return choice;
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_PAGED_INL_H
#include "flashway/cpu/matmul/paged-inl.h"
#endif
#endif
