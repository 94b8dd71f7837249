// Reads a tile's bias, from a tensor of pairs or from a table by distance.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <span>

#include "flashway/cpu/schedule/plan.h"
#include "flashway/cpu/tile/rows.h"

namespace flashway::detail {

/// A head's pairs in a tile lie on this many diagonals, each of which has one distance. They count
/// from the first query with the last key, where the distance is largest.
struct Diagonals {
  Index count;
  Index largest_distance;

  Diagonals(const Tokens& queries, const Tokens& keys)
      : count(queries.count + keys.count - 1),
        largest_distance(keys.last_position() - queries.position) {}

  /// A row for each head of a panel, with room for any tile's diagonals.
  static Matrix strips(const Plan& plan, Arena& arena) {
    return arena.matrix(panel_lanes, plan.key_block + panel_lanes + widest_vector);
  }
};

struct BiasTile {
  const float* values = nullptr;  ///< Null if it hides every pair.
  bool may_hide = false;
};

class BiasReader {
 public:
  BiasReader(const Plan& plan, Arena& arena) : call_(plan.call), simd_(plan.simd) {
    if (!call_.bias.given()) return;
    rows_ = call_.bias_before ? Diagonals::strips(plan, arena)
                              : arena.matrix(panel_lanes, plan.key_block);
    // Short sequences that share a bias, as an image's windows do, need the same tiles in turn.
    const bool repeats = call_.bias.shape.batch == 1 && plan.panels == 1;
    slots_ = {arena.take<Slot>(repeats ? plan.tasks_per_sequence : 1),
              to_size(repeats ? plan.tasks_per_sequence : 1)};
    for (Slot& slot : slots_) std::construct_at(&slot, Slot{arena.tile(plan.key_block)});
  }

  /// Valid until the next call.
  BiasTile read(Index batch, const Panel& panel, const Tokens& keys) const {
    const bool relative = call_.bias_before.has_value();
    const Place place{call_.bias.shape.batch == 1 ? 0 : batch,
                      panel.heads.begin,
                      panel.heads.end,
                      relative ? distinct_distance(panel, keys) : panel.queries.index,
                      relative ? 0 : keys.index,
                      panel.queries.count,
                      keys.count};
    Slot& slot = slots_[slots_.size() == 1 ? 0 : to_size(panel.heads.begin / call_.group())];
    if (slot.place == place) return slot.tile;
    slot.place = place;
    if (relative) return slot.tile = {slot.room, read_table(batch, panel, keys, slot.room)};
    if (hides_all(batch, panel, keys)) return slot.tile = {};
    simd_.of(call_.bias.type).read(PanelRows(call_.bias, batch, panel, keys), rows_);
    scale_by_head(panel, keys);
    simd_.transpose(rows_, panel.lanes(), keys.count, {slot.room, panel_lanes});
    const Tile all{keys.count, panel.lanes(), nullptr};
    return slot.tile = {slot.room, simd_.any_at_most(all, slot.room, call_.hiding_bias())};
  }

  /// The same for some of the keys of a task that gathers.
  BiasTile gather(const Task& task, const Tokens& numbers) const {
    const PairTensor& bias = call_.bias;
    const Span<const float> factors = call_.bias_factors();
    Slot& slot = slots_[0];
    slot.place = {};
    zero({slot.room, panel_lanes}, numbers.count);
    bool may_hide = false;
    task.panel(0).for_each_lane([&](Index lane, Index head, Index number) {
      const Tokens query = task.queries.slice(number, 1);
      for (Index i = 0; i < numbers.count; ++i) {
        const Tokens key = task.gathered->tokens(numbers.index + i);
        const Index entry =
            call_.bias_before ? call_.bias_entry(key.position - query.position) : key.index;
        const float value =
            load_float(bias.address(task.sequence.batch, head, query.index, entry), bias.type) *
            (factors.empty() ? 1 : factors[head]);
        slot.room[i * panel_lanes + lane] = value;
        may_hide |= value <= call_.hiding_bias();
      }
    });
    return {slot.room, may_hide};
  }

 private:
  /// All that a tile's bias depends on.
  using Place = std::array<Index, 7>;

  struct Slot {
    float* room;
    Place place{};
    BiasTile tile{};
  };

  void scale_by_head(const Panel& panel, const Tokens& keys) const {
    const Span<const float> factors = call_.bias_factors();
    for (Index head = panel.heads.begin; !factors.empty() && head < panel.heads.end; ++head) {
      simd_.scale_rows(rows_.from((head - panel.heads.begin) * panel.queries.count),
                       panel.queries.count, keys.count, factors[head]);
    }
  }

  /// A tile's largest distance, which stops counting where the tile lies beyond an end of the
  /// table.
  Index distinct_distance(const Panel& panel, const Tokens& keys) const {
    const Diagonals diagonals(panel.queries, keys);
    return std::clamp<Index>(diagonals.largest_distance + call_.bias_before.value_or(0), 0,
                             call_.bias.shape.keys + diagonals.count);
  }

  /// Whether a tensor of pairs hides all of these, which is far quicker to see than to read them.
  bool hides_all(Index batch, Panel panel, const Tokens& keys) const {
    if (call_.bias.shape.heads == 1) panel.heads.end = panel.heads.begin + 1;
    if (call_.bias.shape.queries == 1) panel.queries.count = 1;
    const auto hides = [&](const Panel& rows) {
      return simd_.of(call_.bias.type)
          .all_at_most(PanelRows(call_.bias, batch, rows, keys), call_.hiding_bias());
    };
    // The first row already shows that most biases hide nothing.
    return hides({{panel.heads.begin, panel.heads.begin + 1}, panel.queries.slice(0, 1)}) &&
           hides(panel);
  }

  /// Returns whether the tile may hide a pair.
  bool read_table(Index batch, const Panel& panel, const Tokens& keys, float* tile) const {
    const Diagonals diagonals(panel.queries, keys);
    bool may_hide = false;
    for (Index head = panel.heads.begin; head < panel.heads.end; ++head) {
      may_hide |= read_strip(call_.bias.address(batch, head, 0), diagonals,
                             rows_.row(head - panel.heads.begin));
    }
    simd_.spread_diagonals({keys.count, panel.lanes(), nullptr}, panel.queries.count, rows_, tile);
    return may_hide;
  }

  bool read_strip(const std::byte* table, const Diagonals& diagonals, float* strip) const {
    const ElementType type = call_.bias.type;
    const Index step = call_.bias.strides.keys * size_of(type);
    const auto entry = [&](Index i) { return call_.bias_entry(diagonals.largest_distance - i); };
    // Most tiles of a long sequence lie beyond one end of the table.
    const Index distinct = entry(0) == entry(diagonals.count - 1) ? 1 : diagonals.count;
    bool may_hide = false;
    for (Index i = 0; i < distinct; ++i) {
      strip[i] = load_float(table + entry(i) * step, type);
      may_hide |= strip[i] <= call_.hiding_bias();
    }
    std::fill(strip + distinct, strip + diagonals.count + widest_vector, strip[0]);
    return may_hide;
  }

  const Call& call_;
  const Kernels& simd_;
  Matrix rows_{};
  std::span<Slot> slots_{};
};

}  // namespace flashway::detail
