// The arguments of the gated delta rule. docs/delta-rule.md says what it computes.
#pragma once

#include <optional>

#include "flashway/executor.h"
#include "flashway/lengths.h"
#include "flashway/view.h"
#include "flashway/workspace.h"

namespace flashway {
namespace detail {

struct DeltaLengths {
  TokenBounds bounds{};
  bool packed = false;  ///< Then `begins` has one more entry than there are sequences.
};

}  // namespace detail

namespace delta_rule {

/// Which tokens are used. By default each batch row is one sequence that fills it. The others are
/// never read, and their rows of every result are 0.
class Lengths {
 public:
  Lengths() = default;

  /// Row b uses its first `lengths[b]` tokens.
  static Lengths padded(Ints lengths) { return Lengths(detail::DeltaLengths{{.ends = lengths}}); }

  /// Row b uses the tokens from `begins[b]` up to `ends[b]`. An empty list means 0, or the end.
  static Lengths ranges(Ints begins, Ints ends) {
    return Lengths(detail::DeltaLengths{{begins, ends}});
  }

  /// Sequence s is the tokens from `starts[s]` up to `starts[s + 1]` in a batch of 1.
  static Lengths packed(Ints starts) {
    return Lengths(detail::DeltaLengths{{.begins = starts}, true});
  }

 private:
  friend detail::Access;
  explicit Lengths(const detail::DeltaLengths& state) : state_(state) {}
  detail::DeltaLengths state_;
};

/// A *state* is a view whose seq axis counts the channels of k, such as
/// `bhsd(data, sequences, heads, dim, v_dim)`.
template <class T = float>
struct Inputs {
  View<const T> q{}, k{};  ///< [batch, tokens, key heads, dim]
  View<const T> v{};       ///< [batch, tokens, heads, V dim]. A run of heads shares a key head.
  /// The logarithm of the decay: [batch, tokens, heads, 1 or dim]. Without it, nothing decays.
  View<const float> g{};
  View<const float> beta{};         ///< [batch, tokens, heads, 1]. Without it, β is 1.
  View<const float> first_state{};  ///< Without it, each sequence starts from 0.
  Lengths lengths{};
};

template <class T = float>
struct Outputs {
  View<T> out{};             ///< Shaped like v.
  View<float> last_state{};  ///< Optional. It may be the very view that `first_state` is.
};

/// `out` and `last_state` are the loss's gradients by those results. The others are overwritten.
/// All but `out` are optional.
template <class T = float>
struct Gradients {
  View<const T> out{};
  View<const float> last_state{};
  View<T> q{}, k{}, v{};
  View<float> g{}, beta{}, first_state{};
};

struct Options {
  std::optional<float> scale{};  ///< The default is 1 / √dim.
  /// Whether each token of q and k is divided by √(its squared norm + 1e-6) first.
  bool normalise = false;
  Executor* executor = nullptr;    ///< Null means default_executor().
  Workspace* workspace = nullptr;  ///< Keeps scratch memory between calls.
};

}  // namespace delta_rule
}  // namespace flashway
