// dBias, which is summed over the axes that the bias broadcasts along, in task order.
#pragma once

#include <numeric>

#include "flashway/cpu/schedule/turnstile.h"
#include "flashway/cpu/tile/visibility.h"

namespace flashway::detail {

/// One thread's way to add to it.
class BiasSums {
 public:
  BiasSums(const Plan& plan, Arena& arena, const PairTensor& d_bias, Turnstile& turnstile)
      : plan_(plan),
        d_bias_(d_bias),
        turnstile_(turnstile),
        tile_(arena.tile(d_bias.given() ? plan.key_block : 0)),
        rows_(arena.matrix(d_bias.given() ? panel_lanes : 0, plan.key_block)) {}

  static void zero_all(const PairTensor& d_bias) {
    for (Index batch = 0; !is_empty(d_bias.shape) && batch < d_bias.shape.batch; ++batch) {
      zero(d_bias, batch, {0, d_bias.shape.heads});
    }
  }

  /// Where a tile's gradient is to be put; null if dBias is not asked for.
  float* tile() const { return tile_; }

  /// Waits for the earlier tasks that add to the same elements.
  void begin_block(Index number, const Tokens& keys) const {
    if (tile_ == nullptr) return;
    const Index end = d_bias_.shape.keys == 1 ? Turnstile::past_all_keys : keys.index + keys.count;
    turnstile_.wait(number, end,
                    [&](Index other) { return overlap(plan_.task(number), plan_.task(other)); });
  }

  /// Lane by lane, since they may have the same row.
  void add_tile(const Task& task, const VisibleTile& at, float factor) const {
    plan_.simd.transpose({tile_, panel_lanes}, at.tile.keys, at.tile.lanes, rows_);
    const Index step = d_bias_.strides.keys;
    const Index keys = at.keys.count;
    at.panel.for_each_lane([&](Index lane, Index head, Index query) {
      auto* const target = reinterpret_cast<float*>(d_bias_.address(
          task.sequence.batch, head, at.panel.queries.index + query, at.keys.index));
      const float* const row = rows_.row(lane);
      if (d_bias_.shape.keys == 1) {  // Rounded once a row, since its terms mostly cancel.
        *target += factor * static_cast<float>(std::accumulate(row, row + keys, 0.0));
      } else {
        for (Index key = 0; key < keys; ++key) target[key * step] += factor * row[key];
      }
    });
  }

 private:
  bool overlap(const Task& a, const Task& b) const {
    const auto indices = [](const Tokens& tokens) {
      return Range{tokens.index, tokens.index + tokens.count};
    };
    const PairAxes& shape = d_bias_.shape;
    return (shape.batch == 1 || a.sequence.batch == b.sequence.batch) &&
           (shape.heads == 1 || a.heads.overlaps(b.heads)) &&
           (shape.queries == 1 || indices(a.queries).overlaps(indices(b.queries))) &&
           (shape.keys == 1 || indices(a.keys).overlaps(indices(b.keys)));
  }

  const Plan& plan_;
  const PairTensor& d_bias_;
  Turnstile& turnstile_;
  float* tile_;
  Matrix rows_;
};

}  // namespace flashway::detail
