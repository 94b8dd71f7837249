// Forward's two matmuls for decoding. A few queries cannot fill the lanes, so here the channels run
// along them, and K and V are read where they lie, once for all the heads of a group.
#ifndef FLASHWAY_MATMUL_DECODE_INL_H
#define FLASHWAY_MATMUL_DECODE_INL_H

#include <concepts>
#include <type_traits>

#include "flashway/cpu/kv/reader.h"
#include "flashway/cpu/kv/whole_vector_reader.h"
#include "flashway/cpu/matmul/arithmetic-inl.h"
#include "flashway/cpu/matmul/concept.h"
#include "flashway/cpu/matmul/decode_cells-inl.h"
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
        cells_(queries_),
        output_(context.arena.matrix(panel_lanes, call_.v_dim())),
        sum_(visit_stored<KV>(call_.v.type, []<class T>(T) { return sum_for<T>(); })) {
    const Arithmetic arithmetic = arithmetic_of(call_, Stage::decoding);
    visit_stored<KV>(call_.k.type,
                     [&]<class T>(T) { choose_dot<DecodedAs<T>>(arithmetic.queries); });
    has_value_pairs_ = arithmetic.weights == Rounding::bf16;
    if (round_queries_ != nullptr) cells_ = context.arena.matrix(panel_lanes, call_.dim());
  }

  void begin(const Task& task, Index number) override {
    task_ = &task;
    const Panel panel = task.panel(number);
    if (keys_.is_padded()) zero(queries_, panel.lanes());
    pack_queries_(call_.q.type, PanelRows(call_.q, task.sequence.batch, panel),
                  {.by_channels = queries_});
    if (round_queries_ != nullptr)
      round_queries_(queries_, panel.lanes(), round_up(call_.dim(), widest_vector), cells_,
                     query_factors_.data());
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
    dot_(at.tile, keys_.read(task, at.keys), cells_, plan_.scale, scores, *lookahead_.queue());
    if (round_queries_ != nullptr) multiply_by_query_factors(at.tile, scores);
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
  static constexpr bool may_take_pairs =
      Bf16Cell::is_built && (std::same_as<KV, bf16> || std::is_void_v<KV>);

  template <class T>
  void choose_dot([[maybe_unused]] Rounding queries) {
    dot_ = &decode_dot<FloatCell, T>;
    if (queries == Rounding::none) return;
    if constexpr (std::same_as<T, bf16> && may_take_pairs) {
      pack_queries_ = &Bf16Cell::pack;
      dot_ = &decode_dot<Bf16Cell, T>;
    } else if constexpr (BlockFormat<T> && may_multiply_codes) {
      round_queries_ = &CodeCell<T>::round_queries;
      dot_ = &decode_dot<CodeCell<T>, T>;
#if HWY_ARCH_ARM_A64
    } else if constexpr (std::same_as<T, f16>) {
      round_queries_ = &F16Cell::round_queries;
      dot_ = &decode_dot<F16Cell, T>;
#endif
    }
  }

  template <class T>
  static auto sum_for() {
    return &decode_sum<FloatCell, DecodedAs<T>>;
  }

  void multiply_by_query_factors(const Tile& tile, float* scores) const {
    for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
      const Vector factors = load(query_factors_.data() + lane);
      float* at = scores + lane;
      for (Index key = tile.keys; key > 0; --key, at += panel_lanes)
        store(hn::Mul(load(at), factors), at);
    }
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
  Matrix queries_, cells_, output_;
  decltype(&FloatCell::pack) pack_queries_ = &FloatCell::pack;
  void (*dot_)(const Tile&, const CacheRows&, Matrix, float, float*, PrefetchQueue&) = nullptr;
  void (*sum_)(const Tile&, const float*, const CacheRows&, const float*, Matrix, PrefetchQueue&);
  void (*round_queries_)(Matrix rows, Index count, Index width, Matrix& cells,
                         float* factors) = nullptr;
  alignas(64) PerLane<float> query_factors_{};
  bool has_value_pairs_ = false;
  bool prefetches_ = false;
  const Task* task_ = nullptr;
  Tokens next_keys_{};
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_DECODE_INL_H
#include "flashway/cpu/matmul/decode-inl.h"
#endif
#endif
