// One call's arguments with their element types erased, so that the loops are compiled once.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <functional>
#include <optional>
#include <type_traits>

#include "flashway/arguments.h"
#include "flashway/blocks.h"
#include "flashway/detail/erased_mask.h"
#include "flashway/detail/layout_checks.h"

namespace flashway::detail {

/// `Shape` is Axes or PairAxes. Inputs are never written, although `data` is not const.
template <class Shape>
struct Erased {
  std::byte* data = nullptr;
  ElementType type = ElementType::f32;
  Shape shape{};
  Shape strides{};  ///< 0 along an axis of size 1, which makes it broadcast.

  bool given() const { return data != nullptr || shape != Shape{}; }

  /// The indices are in the order of Shape's fields, and the last one counts blocks.
  std::byte* address(Index first, Index second, Index third, Index fourth = 0) const {
    const auto step = as_array(strides);
    return data + (first * step[0] + second * step[1] + third * step[2] + fourth * step[3]) *
                      size_of(type);
  }

  /// One number, in any format.
  float load(Index first, Index second, Index third, Index fourth) const {
    const Index numbers = format_of(type).block_numbers;
    return load_float(address(first, second, third, fourth / numbers), type, fourth % numbers);
  }
};

using Tensor = Erased<Axes>;
using PairTensor = Erased<PairAxes>;

template <class Shape>
Erased<Shape> erase(const void* data, ElementType type, const Shape& shape, const Shape& strides) {
  const auto sizes = as_array(shape);
  auto step = as_array(strides);
  for (std::size_t axis = 0; axis < step.size(); ++axis) step[axis] *= Index{sizes[axis] > 1};
  return {static_cast<std::byte*>(const_cast<void*>(data)), type, shape,
          Shape{step[0], step[1], step[2], step[3]}};
}

/// For a View or a PairView.
template <template <class> class AnyView, class T>
auto erase(const AnyView<T>& view) {
  static_assert(Element<std::remove_const_t<T>>,
                "flashway: this tensor must be float, bf16 or f16");
  return erase(view.data(), element_type<std::remove_const_t<T>>, view.shape(), view.strides());
}

/// For K and V, which may also have a block format.
template <class T>
Tensor erase_stored(const View<T>& view) {
  return erase(view.data(), element_type<std::remove_const_t<T>>, view.shape(), view.strides());
}

struct CachedKeys;

/// What ring attention adds to a call on one shard of the keys. Backward cannot recompute lse from
/// such a shard, so forward avoids the decode matmuls, whose logits round differently.
struct KeyShard {
  /// Called now and then by each working thread.
  std::function<void()> heartbeat;
  /// Shaped like lse: what each value lost by its rounding to float. Forward writes them, and
  /// backward reads them if they are given.
  Span<float> lse_remainders{};
};

/// How a pass reads a bias into the bits of a mask.
struct AdditiveMaskRule {
  Span<const float> head_factors{};
  /// Whether the values that hiding_bias() names also hide in a row of those and 0, where adding
  /// them gives the same weights.
  bool lowest_hides_beside_zero = false;
  /// Whether to stop reading where each head has values of its own that are not 0. The pass has to
  /// read those anyway, and finds what they hide then.
  bool leaves_true_biases = false;
};

/// What forward and backward have in common.
struct Call {
  Tensor q, k, v;
  PairTensor bias;
  SinksState sinks;
  LengthsState lengths;
  Ints page_table;
  std::optional<Index> pages_per_row{};
  Tensor out;
  Span<float> lse;
  Options options;
  BlockSizes blocks;
  MaskTraits mask_traits;
  /// Set if the keys are only some of those that the queries attend to.
  const KeyShard* key_shard = nullptr;
  /// For a shard of a larger call: the numbers that its sequences and heads have there, so that
  /// dropout draws the same. Each list is empty or whole.
  Ints sequence_numbers{};
  Ints head_numbers{};
  /// If set, forward reads its keys and values there.
  const CachedKeys* cache = nullptr;
  /// If set, the bias is a table by distance, and this entry is for a distance of 0.
  std::optional<Index> bias_before{};
  /// If not, only -inf hides a pair, and any other bias is added, as the Python frameworks add it.
  bool finite_bias_hides = true;
  std::optional<AdditiveMaskRule> additive_mask{};

  Index heads() const { return q.shape.heads; }
  Index group() const { return q.shape.heads / k.shape.heads; }
  Index dim() const { return q.shape.dim; }
  Index v_dim() const { return v.shape.dim; }
  Index sequences() const { return lengths.packed ? lengths.q.begins.size() - 1 : q.shape.batch; }

  /// How many heads in a row get the same answers from the mask.
  Index heads_alike() const {
    const Index runs = mask_traits.reads_head ? mask_traits.distinct_heads : 1;
    return runs > 0 && heads() > 0 && heads() % runs == 0 ? heads() / runs : 1;
  }

  /// A bias at or below this value hides its pair.
  float hiding_bias() const {
    // Files with -ffast-math include this too, and clang warns where those name an infinity.
    constexpr auto minus_infinity = std::bit_cast<float>(0xff800000u);
    return finite_bias_hides ? detail::hiding_bias(bias.type) : minus_infinity;
  }

  void take_bias_as_additive_mask(Span<const float> head_factors) {
    finite_bias_hides = false;
    additive_mask = AdditiveMaskRule{.head_factors = head_factors};
  }

  Span<const float> bias_factors() const {
    return additive_mask ? additive_mask->head_factors : Span<const float>();
  }

  /// A relative bias's entry for key position - query position.
  Index bias_entry(Index distance) const {
    return std::clamp<Index>(distance + bias_before.value_or(0), 0, bias.shape.keys - 1);
  }

  /// A table without entries is still a table: its sequences have no keys.
  bool paged() const { return pages_per_row || Access::state(page_table).element_bytes > 0; }

  /// Where a row is in `lse`, and in anything else of that shape.
  Index row_index(Index batch, Index head, Index token) const {
    return (batch * heads() + head) * q.shape.seq + token;
  }

  float alibi_slope(Index sequence, Index head) const {
    const Span<const float>& slopes = options.alibi_slopes;
    if (slopes.empty()) return 0;
    return slopes[slopes.size() == heads() ? head : sequence * heads() + head];
  }

  std::uint64_t dropout_tag(Index sequence, Index head, Index position) const {
    return query_tag(options.dropout.seed.value_or(0),
                     sequence_numbers.empty() ? sequence : sequence_numbers[sequence],
                     head_numbers.empty() ? head : head_numbers[head], position);
  }

  Span<const float> sinks_of(Index head) const {
    if (!sinks.per_head) return sinks.logits;
    const Index count = sinks.logits.size() / heads();
    return {sinks.logits.data() + head * count, count};
  }
};

/// What backward adds to a Call.
struct GradientCall {
  Tensor out{};
  Span<const float> lse{};
  Tensor q{}, k{}, v{};
  PairTensor bias{};
  Span<float> sinks{};

  /// For one of several calls that each have some of the keys, and the results over all of them.
  /// No such call can check those results, so it leaves the correction of dQ to its caller: sum
  /// both of these over the parts, take d_lse off the first, and their product off dQ.
  struct Part {
    Span<float> delta_errors{};  ///< Shaped like lse. Both are optional.
    Tensor weighted_keys{};      ///< Shaped like dQ.
  };
  std::optional<Part> part{};
};

/// `Out` is `T` or float, and const in backward.
template <class T, class K, class V, class Out, Mask M>
Call describe(const Inputs<T, K, V>& in, const Outputs<Out>& result, const M& mask,
              const Options& options, BlockSizes blocks) {
  static_assert(Element<T> && Storable<K> && Storable<V>,
                "flashway: tensors must be float, bf16 or f16, or for K and V a block format");
  static_assert((std::same_as<T, K> && std::same_as<T, V>) || std::same_as<T, float>,
                "flashway: K and V must have Q's type, unless Q is float");
  const BiasState& bias = Access::state(in.bias);
  Call call{.q = erase(in.q),
            .k = erase_stored(in.k),
            .v = erase_stored(in.v),
            .bias = erase(bias.data, bias.type, bias.shape, bias.strides),
            .sinks = Access::state(in.sinks),
            .lengths = Access::state(in.lengths),
            .page_table = in.pages.table,
            .pages_per_row = in.pages.per_row,
            .out = erase(result.out),
            .lse = {const_cast<float*>(result.lse.data()), result.lse.size()},
            .options = options,
            .blocks = blocks,
            .mask_traits = traits_of(mask),
            .bias_before = bias.before};
  if (bias.is_additive_mask) call.take_bias_as_additive_mask(bias.head_factors);
  return call;
}

/// For the weights, which do not depend on V.
template <class T, class K, class V, Mask M>
Call describe_logits(const Inputs<T, K, V>& in, Span<const float> lse, const M& mask,
                     const Options& options, BlockSizes blocks) {
  Call call = describe(in, Outputs<const T>{.lse = lse}, mask, options, blocks);
  if (!call.v.given()) call.v = call.k;
  return call;
}

template <class T>
GradientCall describe(const Gradients<T>& d) {
  return {erase(d.out), d.lse, erase(d.q), erase(d.k), erase(d.v), erase(d.bias), d.sinks};
}

}  // namespace flashway::detail
