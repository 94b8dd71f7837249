// Forward's two products for a few queries: on the cache in place, with channels along the lanes.
// A task is one panel that spans several KV heads, so it reads a token-major cache straight
// through.
#pragma once

#include "flashway/cpu/tile/visibility.h"

namespace flashway::detail {

class DecodeProducts {
 public:
  DecodeProducts(const Plan& plan, Arena& arena, const KeyReader& k, const KeyReader& v,
                 Lookahead& lookahead)
      : plan_(plan), call_(plan.call), k_(k), v_(v), lookahead_(lookahead) {
    if (plan.decode_heads == 0) return;
    queries_ = arena.matrix(panel_lanes, call_.dim());
    output_ = arena.matrix(panel_lanes, call_.v_dim());
  }

  const Routines& routines() const { return *plan_.engine.floats; }

  void begin(const Task& task, Index number) {
    task_ = &task;
    const Panel panel = task.panel(number);
    if (k_.is_padded()) zero(queries_, panel.lanes());
    (in_pairs() ? plan_.simd : routines())
        .of(call_.q.type)
        .pack(PanelRows(call_.q, task.sequence.batch, panel), {.by_channels = queries_});
    zero_output(number, panel.lanes());
    // For a cache that fits beside the core, prefetching only takes time.
    const Index key_bytes = call_.k.shape.heads * (k_.row_bytes() + v_.row_bytes());
    prefetches_ = task.sequence.keys.count > tuning::cache_bytes().level2 / key_bytes;
  }

  /// The tile's values arrive while its keys are read.
  const float* scores(const Task& task, const KeyBlock& block, const VisibleTile& at,
                      float* scores) {
    next_keys_ = block.next;
    plan_.reads_values ? expect(v_, at.keys) : expect(k_, next_keys_);
    const auto dot = in_pairs() ? plan_.simd.decode_dot_bf16 : k_.decode_routines(plan_.engine).dot;
    dot(at.tile, k_.cache_rows(task, at.keys), queries_, plan_.scale, scores, *lookahead_.queue());
    return nullptr;
  }

  /// The next keys arrive while the values are read.
  void accumulate(const VisibleTile& at, const float* weights, const float* rescale) {
    expect(k_, next_keys_);
    v_.decode_routines(plan_.engine)
        .sum(at.tile, weights, v_.cache_rows(*task_, at.keys), rescale, output_,
             *lookahead_.queue());
  }

  Matrix output(Index /*number*/, Index /*lanes*/) const { return output_; }
  void zero_output(Index /*number*/, Index lanes) { zero(output_, lanes); }

  /// Whether the first product is the bf16 one. The second's pairs would be those of two keys,
  /// which lie apart, and joining them costs what widening does.
  static bool in_pairs(const Call& call, const Routines& simd) {
    return simd.rounds_operands() && call.k.type == ElementType::bf16 &&
           call.dim() % (2 * widest_vector) == 0;
  }

 private:
  bool in_pairs() const { return in_pairs(call_, plan_.simd); }

  void expect(const KeyReader& reader, const Tokens& keys) {
    if (!prefetches_) return;
    lookahead_.expect_keys(*task_, keys, {&reader});
    lookahead_.queue()->touch_pages();
  }

  const Plan& plan_;
  const Call& call_;
  const KeyReader& k_;
  const KeyReader& v_;
  Lookahead& lookahead_;
  const Task* task_ = nullptr;
  Tokens next_keys_{};
  bool prefetches_ = false;
  Matrix queries_{};
  Matrix output_{};
};

}  // namespace flashway::detail
