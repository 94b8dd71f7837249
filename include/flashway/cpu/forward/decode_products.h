// Forward's two products for a few queries: on the cache in place, with channels along the lanes.
// A task is one panel that spans several KV heads, so it reads a token-major cache straight
// through.
#pragma once

#include <algorithm>
#include <cstring>

#include "flashway/cpu/tile/lookahead.h"
#include "flashway/cpu/tile/visibility.h"

namespace flashway::detail {

class DecodeProducts {
 public:
  DecodeProducts(const Plan& plan, Arena& arena, Lookahead& lookahead)
      : plan_(plan), call_(plan.call), lookahead_(lookahead) {
    if (plan.decode_heads == 0) return;
    queries_ = arena.matrix(panel_lanes, call_.dim());
    output_ = arena.matrix(panel_lanes, call_.v_dim());
    starts_ = arena.take<std::byte*>(plan.key_block);
    if (is_regular(call_.k) && is_regular(call_.v)) return;
    copy_ = arena.take<std::byte>(plan.key_block * plan.decode_heads,
                                  std::max(padded_bytes(call_.k), padded_bytes(call_.v)));
  }

  const Routines& routines() const { return *plan_.engine.floats; }

  void begin(const Task& task, Index number) {
    task_ = &task;
    const Panel panel = task.panel(number);
    if (!is_regular(call_.k)) zero(queries_, panel.lanes());  // To match the padded keys.
    routines().of(call_.q.type).read(PanelRows(call_.q, task.sequence.batch, panel), queries_);
    zero_output(number, panel.lanes());
    // For a cache that fits beside the core, prefetching only takes time.
    const Index row_bytes = call_.k.shape.heads * (padded_bytes(call_.k) + padded_bytes(call_.v));
    prefetches_ = task.sequence.keys.count > cache_bytes().level2 / row_bytes;
  }

  /// The tile's values arrive while its keys are read.
  void scores(const Task& /*task*/, const KeyBlock& /*block*/, const VisibleTile& at,
              float* scores) {
    expect(call_.v, at.keys);
    plan_.engine.decode.dot(at.tile, cache(call_.k, at.keys), queries_, plan_.scale, scores,
                            *lookahead_.queue());
  }

  /// The next keys arrive while the values are read.
  void accumulate(const VisibleTile& at, const float* weights, const float* rescale) {
    expect(call_.k, Lookahead::block_after(*task_, at.keys));
    plan_.engine.decode.sum(at.tile, weights, cache(call_.v, at.keys), rescale, output_,
                            *lookahead_.queue());
  }

  Matrix output(Index /*number*/, Index /*lanes*/) const { return output_; }
  void zero_output(Index /*number*/, Index lanes) { zero(output_, lanes); }

 private:
  void expect(const Tensor& tensor, const Tokens& keys) {
    if (!prefetches_) return;
    lookahead_.expect_keys(*task_, keys, {&tensor});
    lookahead_.queue()->touch_pages();
  }

  static bool is_regular(const Tensor& tensor) {
    return tensor.strides.dim == 1 && tensor.shape.dim % widest_vector == 0;
  }

  static Index padded_bytes(const Tensor& tensor) {
    return round_up(tensor.shape.dim, widest_vector) * size_of(tensor.type);
  }

  /// Rows that are not whole, adjacent vectors go through a padded copy.
  CacheRows cache(const Tensor& tensor, const Tokens& keys) const {
    const Index size = size_of(tensor.type);
    const Index heads = task_->heads.size() / call_.group();
    const Index width = tensor.shape.dim;
    key_rows(call_, tensor, task_->sequence, task_->heads.begin / call_.group(), keys, starts_);
    if (is_regular(tensor)) return {starts_, width, heads, tensor.strides.heads * size};

    const Index run = tensor.strides.dim == 1 ? width : 1;
    const Index head_bytes = padded_bytes(tensor);
    std::memset(copy_, 0, to_size(keys.count * heads * head_bytes));
    for (Index key = 0; key < keys.count; ++key) {
      std::byte* const row = copy_ + key * heads * head_bytes;
      for (Index head = 0; head < heads; ++head) {
        for (Index c = 0; c < width; c += run) {
          std::memcpy(row + head * head_bytes + c * size,
                      starts_[key] + (head * tensor.strides.heads + c * tensor.strides.dim) * size,
                      to_size(run * size));
        }
      }
      starts_[key] = row;
    }
    return {starts_, head_bytes / size, heads, head_bytes};
  }

  const Plan& plan_;
  const Call& call_;
  Lookahead& lookahead_;
  const Task* task_ = nullptr;
  bool prefetches_ = false;
  Matrix queries_{};
  Matrix output_{};
  std::byte** starts_ = nullptr;
  std::byte* copy_ = nullptr;
};

}  // namespace flashway::detail
