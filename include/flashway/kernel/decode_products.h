// Forward's two products for a few queries: on the cache in place, with channels along the lanes.
// A task is one panel, which spans several KV heads, so it reads a token-major cache straight
// through.
#pragma once

#include <algorithm>

#include "flashway/kernel/tile_rules.h"

namespace flashway::detail {

class DecodeProducts {
 public:
  DecodeProducts(const Plan& plan, Arena& arena) : plan_(plan), call_(plan.call) {
    if (!plan.any_decode) return;
    queries_ = arena.matrix(panel_lanes, call_.dim());
    output_ = arena.matrix(panel_lanes, call_.v_dim());
    keys_ = arena.take<std::byte*>(plan.key_block);
    values_ = arena.take<std::byte*>(plan.key_block);
  }

  const Routines& routines() const { return *plan_.engine.floats; }

  void begin(const Task& task, Index number) {
    task_ = &task;
    const Panel panel = task.panel(number);
    routines().of(call_.q.type).read(PanelRows(call_.q, task.sequence.batch, panel), queries_);
    zero(output_, panel.lanes());
  }

  /// Prefetches the tile's values while it reads the keys.
  void scores(const Task& /*task*/, const KeyBlock& /*block*/, const VisibleTile& at,
              float* scores) {
    // The softmax works on whole vectors, so the unused lanes must hold harmless numbers.
    if (at.tile.lanes % widest_vector != 0) zero({scores, panel_lanes}, at.tile.keys);
    value_rows_ = rows(call_.v, at.keys, values_);
    plan_.engine.decode.dot(at.tile, cache(call_.k, rows(call_.k, at.keys, keys_), values_),
                            queries_, plan_.scale, scores);
  }

  /// Prefetches the next keys while it reads the values.
  void accumulate(const VisibleTile& at, const float* weights, const float* rescale) {
    const Index left = task_->keys.index + task_->keys.count - (at.keys.index + at.keys.count);
    rows(call_.k, at.keys.slice(at.keys.count, std::min(at.keys.count, left)), keys_);
    plan_.engine.decode.sum(at.tile, weights, cache(call_.v, value_rows_, keys_), rescale, output_);
  }

  Matrix output(Index /*number*/, Index /*lanes*/) const { return output_; }

 private:
  Rows rows(const Tensor& tensor, const Tokens& keys, std::byte** starts) const {
    return key_rows(call_, tensor, task_->sequence, task_->heads.begin / call_.group(), keys,
                    starts);
  }

  CacheRows cache(const Tensor& tensor, const Rows& first_head, std::byte* const* ahead) const {
    return {first_head, ahead, task_->heads.size() / call_.group(),
            tensor.strides.heads * size_of(tensor.type)};
  }

  const Plan& plan_;
  const Call& call_;
  const Task* task_ = nullptr;
  Matrix queries_{};
  Matrix output_{};
  Rows value_rows_{};
  std::byte** keys_ = nullptr;
  std::byte** values_ = nullptr;
};

}  // namespace flashway::detail
