// Applies a call's mask and options to one tile. Forward, decode and backward all go through here,
// which is why every option works with every other.
#pragma once

#include <algorithm>

#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/tile/key_walk.h"
#include "flashway/cpu/tile/lookahead.h"
#include "flashway/cpu/tile/rows.h"

namespace flashway::detail {

/// A panel against the part of a key block that it sees.
struct VisibleTile {
  Index panel_number;
  Panel panel;
  Tokens keys;
  Index skip;  ///< The block's keys before these. Even, so that no bf16 pair is cut.
  Tile tile;
};

class TileRules {
 public:
  TileRules(const Plan& plan, Arena& arena, Lookahead& lookahead, bool backward)
      : plan_(plan),
        call_(plan.call),
        lookahead_(lookahead),
        bits_(arena.take<std::uint64_t>(plan.key_block)),
        lanes_(arena.take<LaneOptions>(has_alibi() || has_dropout() ? plan.panels : 0)),
        bias_rows_(arena.matrix(call_.bias.given() ? panel_lanes : 0, plan.key_block)),
        bias_(arena.tile(call_.bias.given() ? plan.key_block : 0)),
        keep_(has_dropout() ? arena.tile(plan.key_block) : nullptr),
        cap_slope_(backward && has_cap() ? arena.tile(plan.key_block) : nullptr) {}

  void begin(const Task& task) {
    task_ = &task;
    if (!has_alibi() && !has_dropout()) return;
    for (Index number = 0; number < task.panels(); ++number)
      describe(task.panel(number), lanes_[number]);
  }

  /// Calls visit(VisibleTile) for each panel that sees something of the block.
  template <class Visit>
  void for_each_tile(const KeyBlock& block, const Visit& visit) {
    const Index panels = task_->panels();
    for (Index number = 0; number < panels; ++number) {
      const Panel panel = task_->panel(number);
      VisibleTile at{number,
                     panel,
                     block.keys,
                     0,
                     {block.keys.count, panel.lanes(), nullptr, lookahead_.queue()}};
      if ((block.all_visible || apply_mask(at)) && (!call_.bias.given() || load_bias(at)))
        visit(at);
    }
  }

  /// Turns scaled products into logits: bias, soft cap and ALiBi.
  void to_logits(const VisibleTile& at, float* scores) const {
    if (!call_.bias.given() && !has_cap() && !has_alibi()) return;
    LogitOptions options{.bias = call_.bias.given() ? bias_ : nullptr,
                         .bias_factor = bias_factor(),
                         .bias_before_cap = bias_before_cap(),
                         .soft_cap = call_.options.soft_cap,
                         .cap_slope = cap_slope_};
    if (has_alibi()) {
      options.alibi_slopes = lanes_[at.panel_number].slopes.data();
      options.query_steps = lanes_[at.panel_number].steps.data();
      options.first_distance = at.panel.queries.position - at.keys.position;
    }
    plan_.simd.apply_options(at.tile, options, scores);
  }

  /// Dropout's factor for each pair, or null without dropout.
  const float* keep(const VisibleTile& at) const {
    if (keep_ == nullptr) return nullptr;
    plan_.simd.draw_dropout(at.tile, lanes_[at.panel_number].tags, at.keys.position,
                            call_.options.dropout.rate, keep_);
    return keep_;
  }

  /// The soft cap's derivative on the last tile, or null.
  const float* cap_slope() const { return cap_slope_; }

  bool bias_before_cap() const { return call_.options.bias_order != BiasOrder::after_cap; }
  float bias_factor() const {
    return call_.options.bias_order == BiasOrder::before_scale ? plan_.scale : 1.0f;
  }

 private:
  struct LaneOptions {
    DropoutTags tags;
    PerLane<float> slopes;
    PerLane<float> steps;
  };

  bool has_cap() const { return call_.options.soft_cap > 0; }
  bool has_alibi() const { return !call_.options.alibi_slopes.empty(); }
  bool has_dropout() const { return call_.options.dropout.rate > 0; }

  void describe(const Panel& panel, LaneOptions& lanes) const {
    lanes = {};
    panel.for_each_lane([&](Index lane, Index head, Index query) {
      const std::uint64_t tag = query_tag(call_.options.dropout.seed, task_->sequence.number, head,
                                          panel.queries.position + query);
      lanes.tags.low[to_size(lane)] = static_cast<std::uint32_t>(tag);
      lanes.tags.high[to_size(lane)] = static_cast<std::uint32_t>(tag >> 32);
      lanes.slopes[to_size(lane)] = has_alibi() ? call_.options.alibi_slopes[head] : 0.0f;
      lanes.steps[to_size(lane)] = static_cast<float>(query);
    });
  }

  /// Narrows the tile to the keys that some lane sees. Returns false if there are none.
  bool apply_mask(VisibleTile& at) {
    const Visibility visibility =
        classify(plan_, *task_, at.panel.heads, at.panel.queries, at.keys);
    if (visibility != Visibility::partial) return visibility == Visibility::full;
    read_bits(at.panel, at.keys);

    Index begin = 0;
    Index end = at.keys.count;
    while (begin < end && bits_[begin] == 0) ++begin;
    if (begin == end) return false;
    while (bits_[end - 1] == 0) --end;
    at.skip = begin / 2 * 2;
    at.keys = at.keys.slice(at.skip, std::min(round_up(end, 2), at.keys.count) - at.skip);
    at.tile.keys = at.keys.count;

    const std::uint64_t* const bits = bits_ + at.skip;
    const auto seen_by_all = [&](std::uint64_t word) { return word == low_bits(at.tile.lanes); };
    at.tile.visible = std::all_of(bits, bits + at.keys.count, seen_by_all) ? nullptr : bits;
    return true;
  }

  /// Asks the mask 64 keys at a time, and lays its answers for the panel's heads side by side.
  void read_bits(const Panel& panel, const Tokens& keys) {
    const Index heads_asked = call_.mask_traits.reads_head ? panel.heads.size() : 1;
    const std::uint64_t queries = low_bits(panel.queries.count);
    // Multiplying by this copies a word to each head that shares the answer.
    const std::uint64_t copies = heads_asked > 1 ? 1 : low_bits(panel.lanes()) / queries;
    std::fill_n(bits_, keys.count, 0);
    std::uint64_t answer[word_bits];
    for (Index head = 0; head < heads_asked; ++head) {
      for (Index skip = 0; skip < keys.count; skip += word_bits) {
        const Tokens some = keys.slice(skip, std::min(word_bits, keys.count - skip));
        plan_.mask.fill(mask_tile(*task_, panel.heads.begin + head, panel.queries, some),
                        KeyBits(answer, to_size(some.count)));
        for (Index key = 0; key < some.count; ++key) {
          bits_[skip + key] |= (answer[key] & queries) * copies << (head * panel.queries.count);
        }
      }
    }
  }

  /// Loads the tile's bias, and hides what that hides. Returns false if nothing is left.
  bool load_bias(VisibleTile& at) {
    const Routines& simd = plan_.simd;
    simd.of(call_.bias.type)
        .read(PanelRows(call_.bias, task_->sequence.batch, at.panel, at.keys), bias_rows_);
    simd.transpose(bias_rows_, at.tile.lanes, at.keys.count, {bias_, panel_lanes});
    std::uint64_t* const bits = bits_ + at.skip;
    if (!simd.hide_by_bias(at.tile, bias_, hiding_bias(call_.bias.type), bits)) return true;
    at.tile.visible = bits;
    return std::any_of(bits, bits + at.keys.count, [](std::uint64_t word) { return word != 0; });
  }

  const Plan& plan_;
  const Call& call_;
  Lookahead& lookahead_;
  const Task* task_ = nullptr;
  std::uint64_t* bits_;
  LaneOptions* lanes_;
  Matrix bias_rows_;
  float* bias_;
  float* keep_;
  float* cap_slope_;
};

}  // namespace flashway::detail
