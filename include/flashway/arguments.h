// The arguments of forward() and backward(). All of them borrow their memory.
#pragma once

#include <optional>
#include <type_traits>

#include "flashway/dropout.h"
#include "flashway/lengths.h"
#include "flashway/score_function.h"
#include "flashway/span.h"
#include "flashway/view.h"

namespace flashway {

class Executor;
class Workspace;

namespace detail {

struct BiasState {
  const void* data = nullptr;
  ElementType type = ElementType::f32;
  PairAxes shape{};
  PairAxes strides{};
  std::optional<Index> before{};  ///< For a table by distance.
  bool is_additive_mask = false;
  Span<const float> head_factors{};
};

struct SinksState {
  Span<const float> logits{};
  bool per_head = false;
};

}  // namespace detail

/// A term added to the logits: a PairView of float, bf16 or f16, whatever the type of Q.
/// A value at or below -1e30, or its type's lowest finite value, hides the pair.
class Bias {
 public:
  /// No bias.
  Bias() = default;

  /// `view` is [batch, heads, queries, keys], and its axes of size 1 broadcast.
  template <class T>
    requires Element<std::remove_const_t<T>>
  Bias(const PairView<T>& view)
      : state_{view.data(), detail::element_type<std::remove_const_t<T>>, view.shape(),
               view.strides()} {}

  /// A table by distance, [batch or 1, heads or 1, 1, n]. A pair gets the entry
  /// clamp(key position − query position + before, 0, n − 1). The gradient has the table's shape.
  template <class T>
  static Bias relative(const PairView<T>& table, Index before) {
    Bias bias(table);
    bias.state_.before = before;
    return bias;
  }

  /// A mask as engines and frameworks keep it, [batch, heads, queries, keys]: -∞ hides its pair,
  /// and any other value is added. The call skips what is hidden, and adds nothing if the rest is
  /// all 0. `head_factors` is empty, or has a positive number for each query head, which multiplies
  /// that head's values. It has no gradient.
  template <class T>
  static Bias additive_mask(const PairView<T>& values, Span<const float> head_factors = {}) {
    Bias bias(values);
    bias.state_.is_additive_mask = true;
    bias.state_.head_factors = head_factors;
    return bias;
  }

 private:
  friend detail::Access;
  detail::BiasState state_;
};

/// Extra logits in the softmax's denominator, with no value vector. Not scaled, not capped.
class Sinks {
 public:
  /// No sinks.
  Sinks() = default;

  /// `logits` is [heads, n].
  static Sinks per_head(Span<const float> logits) { return Sinks({logits, true}); }

  /// `logits` is [n], the same for every head.
  static Sinks shared(Span<const float> logits) { return Sinks({logits, false}); }

 private:
  friend detail::Access;
  explicit Sinks(const detail::SinksState& state) : state_(state) {}
  detail::SinksState state_;
};

/// What attention reads. In forward with float Q, K and V may each have another type: 16 bits, or a
/// block format.
template <class T = float, class K = T, class V = K>
struct Inputs {
  View<const T> q{};  ///< [batch, queries, heads, dim]
  View<const K> k{};  ///< [batch, keys, KV heads, dim]
  View<const V> v{};  ///< [batch, keys, KV heads, V dim]
  Bias bias{};        ///< [batch, heads, queries, keys]
  Sinks sinks{};
  Lengths lengths{};
  Pages pages{};
};

/// What forward writes. Backward reads it as `Outputs<const T>`, to which it converts.
template <class T = float>
struct Outputs {
  View<T> out{};  ///< [batch, queries, heads, V dim]
  /// [batch, heads, queries]: the natural log of the softmax's denominator. Optional in forward.
  Span<std::conditional_t<std::is_const_v<T>, const float, float>> lse{};

  template <std::same_as<const T> ReadOnly>
  operator Outputs<ReadOnly>() const {
    return {out, lse};
  }
};

/// Gradients of the loss. `out` and `lse` come in; each of the others that is given is overwritten.
template <class T = float>
struct Gradients {
  View<const T> out{};
  Span<const float> lse{};  ///< Optional.
  View<T> q{};
  View<T> k{};
  View<T> v{};
  PairView<float> bias{};  ///< Shaped like the bias, and summed over its axes of size 1.
  Span<float> sinks{};
};

/// Where the bias b enters, for a product x, a scale s and a soft cap.
enum class BiasOrder {
  after_cap,     ///< cap(s·x) + b
  before_cap,    ///< cap(s·x + b)
  before_scale,  ///< cap(s·(x + b))
};

/// Settings of one call. Backward must get the same ones as forward.
struct Options {
  std::optional<float> scale{};  ///< Any finite value; 1 / sqrt(dim) if left out.
  float soft_cap = 0.0f;         ///< c in c·tanh(logit / c); 0 turns it off.
  BiasOrder bias_order = BiasOrder::after_cap;
  /// [heads] or [sequences, heads]: subtracts slope·|query position − key position|.
  Span<const float> alibi_slopes{};
  Dropout dropout{};
  Positions positions{};
  Precision precision = Precision::tensor;
  Executor* executor = nullptr;    ///< The threads to use; default_executor() if null.
  Workspace* workspace = nullptr;  ///< Memory to reuse; the call allocates its own if null.
  const ScoreFunction* score = nullptr;
};

}  // namespace flashway
