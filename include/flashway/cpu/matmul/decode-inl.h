// Forward's two matmuls for decoding. A few queries cannot fill the lanes, so here the channels run
// along them, and K and V are read where they lie, once for all the heads of a group.
#ifndef FLASHWAY_MATMUL_DECODE_INL_H
#define FLASHWAY_MATMUL_DECODE_INL_H

#include <concepts>
#include <type_traits>

#include "flashway/cpu/kv/reader.h"
#include "flashway/cpu/kv/whole_vector_reader.h"
#include "flashway/cpu/matmul/concept.h"
#include "flashway/cpu/matmul/decode_gemms-inl.h"
#include "flashway/cpu/schedule/plan.h"
#include "flashway/cpu/schedule/task.h"
#include "flashway/cpu/simd/bf16_cell-inl.h"
#include "flashway/cpu/simd/cell-inl.h"
#include "flashway/cpu/simd/prefetch_queue.h"
#include "flashway/cpu/simd/softmax-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/cpu/tile/key_walk.h"
#include "flashway/cpu/tile/lookahead.h"
#include "flashway/cpu/tile/rows.h"
#include "flashway/cpu/tile/visibility.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// Whether the matmul with K or V takes bf16 pairs.
inline bool decodes_in_pairs(const Call& call, const Tensor& side) {
  return side.type == ElementType::bf16 && side.shape.dim % (2 * widest_vector) == 0 &&
         Bf16Cell::serves(call);
}

template <class KV>
inline constexpr bool may_be_bf16 = std::same_as<KV, bf16> || std::is_void_v<KV>;

/// A task is one panel that spans several KV heads, so it reads a token-major cache straight
/// through.
template <class KV>
class DecodeForward final : public ForwardMatmul {
 public:
  explicit DecodeForward(const MatmulContext& context)
      : plan_(context.plan),
        call_(plan_.call),
        k_(context.k),
        v_(context.v),
        lookahead_(context.lookahead),
        keys_(plan_, context.arena, k_.of_tensor),
        values_(plan_, context.arena, v_.of_tensor),
        queries_(context.arena.matrix(panel_lanes, call_.dim())),
        output_(context.arena.matrix(panel_lanes, call_.v_dim())),
        sum_(visit_stored<KV>(call_.v.type, []<class T>(T) { return sum_for<T>(); })) {
    dot_ = visit_stored<KV>(call_.k.type, []<class T>(T) { return dot_for<T>(); });
    if constexpr (may_take_pairs) {
      has_value_pairs_ = decodes_in_pairs(call_, call_.v);
      if (!decodes_in_pairs(call_, call_.k)) return;
      pack_queries_ = &Bf16Cell::pack;
      dot_ = &decode_dot<Bf16Cell, bf16>;
    }
  }

  void begin(const Task& task, Index number) override {
    task_ = &task;
    const Panel panel = task.panel(number);
    if (keys_.is_padded()) zero(queries_, panel.lanes());
    pack_queries_(call_.q.type, PanelRows(call_.q, task.sequence.batch, panel),
                  {.by_channels = queries_});
    zero_output(number, panel.lanes());
    // For a cache that fits beside the core, prefetching only takes time.
    const Index key_bytes = call_.k.shape.heads * (keys_.row_bytes() + values_.row_bytes());
    prefetches_ = task.sequence.keys.count > tuning::cache_bytes().level2 / key_bytes;
  }

  /// The tile's values arrive while its keys are read.
  const float* scores(const Task& task, const KeyBlock& block, const VisibleTile& at,
                      float* scores) override {
    next_keys_ = block.next;
    plan_.reads_values ? expect(v_, at.keys) : expect(k_, next_keys_);
    dot_(at.tile, keys_.read(task, at.keys), queries_, plan_.scale, scores, *lookahead_.queue());
    return nullptr;
  }

  void exp_and_sum(const Tile& tile, const float* keep, SoftmaxState& state,
                   float* logits) override {
    if constexpr (may_take_pairs) {
      if (sums_pairs(tile)) return exp_and_sum_as<Bf16Cell>(tile, keep, state, logits);
    }
    exp_and_sum_as<FloatCell>(tile, keep, state, logits);
  }

  /// The next keys arrive while the values are read.
  void accumulate(const VisibleTile& at, float* weights, const float* rescale) override {
    expect(k_, next_keys_);
    auto sum = sum_;
    if constexpr (may_take_pairs) {
      if (sums_pairs(at.tile)) sum = &decode_sum<Bf16Cell, bf16>;
    }
    sum(at.tile, weights, values_.read(*task_, at.keys), rescale, output_, *lookahead_.queue());
  }

  Matrix output(Index /*number*/, Index /*lanes*/) override { return output_; }
  void zero_output(Index /*number*/, Index lanes) override { zero(output_, lanes); }

 private:
  static constexpr bool may_take_pairs = Bf16Cell::is_built && may_be_bf16<KV>;

  template <class T>
  static auto dot_for() {
    return &decode_dot<FloatCell, DecodedAs<T>>;
  }

  template <class T>
  static auto sum_for() {
    return &decode_sum<FloatCell, DecodedAs<T>>;
  }

  /// A pair must not hold a hidden value, which may be NaN.
  bool sums_pairs(const Tile& tile) const {
    return has_value_pairs_ && tile.visible == nullptr && tile.keys % 2 == 0;
  }

  void expect(const KvReader& reader, const Tokens& keys) {
    if (!prefetches_) return;
    lookahead_.expect_keys(*task_, keys, {&reader});
    lookahead_.queue()->touch_pages();
  }

  const Plan& plan_;
  const Call& call_;
  const KvReader& k_;
  const KvReader& v_;
  Lookahead& lookahead_;
  WholeVectorReader keys_, values_;
  Matrix queries_, output_;
  decltype(&FloatCell::pack) pack_queries_ = &FloatCell::pack;
  void (*dot_)(const Tile&, const CacheRows&, Matrix, float, float*, PrefetchQueue&) = nullptr;
  void (*sum_)(const Tile&, const float*, const CacheRows&, const float*, Matrix, PrefetchQueue&);
  bool has_value_pairs_ = false;
  bool prefetches_ = false;
  const Task* task_ = nullptr;
  Tokens next_keys_{};
};

template <class KV>
struct DecodeMatmul {
  using Forward = DecodeForward<KV>;
  static constexpr bool is_built = !std::same_as<KV, CachedKeys>;
  static constexpr Reach least_reach = Reach::floats;

  static bool serves(const Call& /*call*/, bool decodes) { return decodes; }

  static MatmulTraits traits(const Call& call) {
    const auto rounding = [&](const Tensor& side) {
      return decodes_in_pairs(call, side) ? Rounding::bf16 : Rounding::none;
    };
    return {.arithmetic = {.queries = rounding(call.k), .weights = rounding(call.v)}};
  }
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_DECODE_INL_H
#include "flashway/cpu/matmul/decode-inl.h"
#endif
#endif
