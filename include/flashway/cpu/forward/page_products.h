// Forward's two products on a PagedCache, for a few queries or integers. A key block is a page,
// whose slabs are operands as they lie.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include "flashway/cpu/simd/page_routines.h"
#include "flashway/cpu/tile/visibility.h"

namespace flashway::detail {

class PageProducts {
 public:
  PageProducts(const Plan& plan, Arena& arena)
      : plan_(plan), call_(plan.call), cache_(call_.cache) {
    if (cache_ == nullptr) return;
    for_keys_ = side(cache_->keys);
    for_values_ = side(cache_->values);
    queries_ = arena.matrices(plan.panels, panel_lanes, cache_->keys.width());
    columns_ = arena.panels(1, cache_->keys.width())[0];
    query_scales_ = arena.take<LaneScales>(plan.panels);
    outputs_ = arena.matrices(plan.panels, panel_lanes, call_.v_dim());
    staging_ = arena.matrix(panel_lanes, call_.v_dim());
    by_lane_ = arena.tile(page_tokens);
    spare_ = arena.take<float>(page_tokens * cache_->values.width());
    if (!cache_->values.is_integer()) return;
    rotated_ones_ = arena.take_filled(cache_->values.width(), 0.0f);
    std::fill_n(rotated_ones_, call_.v_dim(), 1.0f);
    cache_->engine->rotate({rotated_ones_, 0}, 1, cache_->values.width(), false);
  }

  /// They leave the weights as the values' product takes them.
  const Routines& routines() const { return *for_values_.simd; }

  /// Reads a panel's queries, rotated and rounded as the keys are.
  void begin(const Task& task, Index number) {
    task_ = &task;
    const Panel panel = task.panel(number);
    const Matrix rows = queries_[number];
    zero(rows, panel.lanes());
    for_keys_.simd->of(call_.q.type)
        .pack(PanelRows(call_.q, task.sequence.batch, panel), {.by_channels = rows});
    if (cache_->keys.is_integer()) {
      const Index width = cache_->keys.width();
      cache_->engine->rotate(rows, panel.lanes(), width, false);
      plan_.simd.transpose(rows, panel.lanes(), width, columns_);
      for_keys_.products->round_queries(columns_.data, width, panel.lanes(), query_scales_[number]);
      plan_.simd.transpose(columns_, width, panel.lanes(), rows);
    }
    zero_output(number, panel.lanes());
  }

  const float* scores(const Task& /*task*/, const KeyBlock& block, const VisibleTile& at,
                      float* scores) {
    next_keys_ = block.next;
    for_each_slab(cache_->keys, at, [&](const SlabTile& slab) {
      for_keys_.products->dot(slab, queries_[at.panel_number], query_scales_[at.panel_number],
                              plan_.scale, by_lane_);
    });
    const Index early = at.keys.index % widest_vector;
    plan_.simd.transpose({by_lane_ + at.keys.index % page_tokens - early, page_tokens},
                         at.tile.lanes, early + at.keys.count, {scores, panel_lanes});
    if (early > 0)
      std::memmove(scores, scores + early * panel_lanes,
                   to_size(at.keys.count * panel_lanes) * sizeof(float));
    return nullptr;
  }

  void accumulate(const VisibleTile& at, const float* weights, const float* rescale) {
    if (cache_->values.is_integer()) round_weights(at, weights);
    for_each_slab(cache_->values, at, [&](const SlabTile& slab) {
      for_values_.products->sum(slab, weights, rescale, outputs_[at.panel_number],
                                {rounded_, staging_, spare_, rotated_ones_});
      if (cache_->values.not_finite(slab.slab) != 0) add_what_is_not_finite(at, slab, weights);
    });
  }

  /// A panel's output so far. It takes the place of the sums, so `zero_output` or nothing follows.
  Matrix output(Index number, Index lanes) {
    if (cache_->values.is_integer())
      cache_->engine->rotate(outputs_[number], lanes, cache_->values.width(), true);
    return outputs_[number];
  }

  void zero_output(Index number, Index lanes) { zero(outputs_[number], lanes); }

 private:
  struct Side {
    const PageRoutines* products = nullptr;
    const Routines* simd = nullptr;  ///< Which packs the other operand.
  };

  Side side(const SlabLayout& layout) const {
    if (layout.type == CacheType::bf16 && plan_.simd.rounds_operands())
      return {&cache_->engine->bf16_pairs, &plan_.simd};
    return {&cache_->engine->types[static_cast<std::size_t>(layout.type)], plan_.engine.floats};
  }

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
                     layout.slab(page, head),
                     {first, first + at.keys.count},
                     {lane, lane + lanes},
                     head + 1 < heads.end ? layout.slab(page, head + 1) : after});
    }
  }

  void round_weights(const VisibleTile& at, const float* weights) {
    PerLane<const TokenScales*> scales;
    for_each_slab(cache_->values, at, [&](const SlabTile& slab) {
      std::fill(scales.begin() + slab.lanes.begin, scales.begin() + slab.lanes.end,
                &slab.layout.scales(slab.slab));
    });
    const Index first = at.keys.index % page_tokens;
    rounded_.cells = by_lane_;
    for_values_.products->round_weights(scales, at.tile.lanes, {first, first + at.keys.count},
                                        weights, rounded_);
  }

  /// The product left these out, since a hidden pair's weight of 0 would not hide them.
  void add_what_is_not_finite(const VisibleTile& at, const SlabTile& slab,
                              const float* weights) const {
    for (Index key = 0; key < at.keys.count; ++key) {
      if ((slab.layout.not_finite(slab.slab) >> (slab.tokens.begin + key) & 1) == 0) continue;
      cache_->engine->load(slab.layout, slab.slab, slab.tokens.begin + key, spare_);
      for (Index lane = slab.lanes.begin; lane < slab.lanes.end; ++lane) {
        if (at.tile.visible != nullptr && (at.tile.visible[key] >> lane & 1) == 0) continue;
        const float* const cell = weights + key / routines().per_cell * panel_lanes + lane;
        const float weight = routines().rounds_operands()
                                 ? load_float(reinterpret_cast<const bf16*>(cell) + key % 2)
                                 : *cell;
        for (Index c = 0; c < slab.layout.width(); ++c) {
          if (!hwy::ScalarIsFinite(spare_[c]))
            outputs_[at.panel_number].row(lane)[c] += weight * spare_[c];
        }
      }
    }
  }

  const Plan& plan_;
  const Call& call_;
  const CachedKeys* cache_;
  const Task* task_ = nullptr;
  Tokens next_keys_{};
  Side for_keys_, for_values_;
  Matrices queries_{};
  Matrix columns_{};
  LaneScales* query_scales_ = nullptr;
  Matrices outputs_{};
  Matrix staging_{};
  float* by_lane_ =
      nullptr;  ///< The scores before they are transposed, and then the rounded weights.
  float* spare_ = nullptr;
  float* rotated_ones_ = nullptr;
  RoundedWeights rounded_;
};

}  // namespace flashway::detail
