// A call of the delta rule with its element types erased, and the functions behind it.
#pragma once

#include <cmath>

#include "flashway/delta_rule/arguments.h"
#include "flashway/detail/entry.h"

namespace flashway::detail {

inline constexpr float normalising_epsilon = 1e-6f;

struct DeltaSequence {
  Index number = 0;
  Index batch = 0;
  Range tokens{};
};

struct DeltaCall {
  Tensor q, k, v, g, beta, first_state;
  DeltaLengths lengths;
  delta_rule::Options options;
  /// Whether head h has the key head h mod their number, as in ggml. Forward only.
  bool key_heads_take_turns = false;

  Index heads() const { return v.shape.heads; }
  Index group() const { return heads() / k.shape.heads; }
  Index dim() const { return k.shape.dim; }
  Index v_dim() const { return v.shape.dim; }
  Index key_head_of(Index head) const {
    return key_heads_take_turns ? head % k.shape.heads : head / group();
  }
  Index sequences() const {
    return lengths.packed ? lengths.bounds.begins.size() - 1 : v.shape.batch;
  }
  Axes state_shape() const { return {sequences(), dim(), heads(), v_dim()}; }

  DeltaSequence sequence(Index number) const {
    return {number, lengths.packed ? 0 : number,
            token_range(lengths.bounds, lengths.packed, number, v.shape.seq)};
  }
};

struct DeltaResults {
  Tensor out, last_state;
};

struct DeltaGradients {
  Tensor out, last_state, q, k, v, g, beta, first_state;
};

template <class T>
DeltaCall describe(const delta_rule::Inputs<T>& in, const delta_rule::Options& options) {
  return {erase(in.q),
          erase(in.k),
          erase(in.v),
          erase(in.g),
          erase(in.beta),
          erase(in.first_state),
          Access::state(in.lengths),
          options};
}

template <class T>
DeltaResults describe(const delta_rule::Outputs<T>& result) {
  return {erase(result.out), erase(result.last_state)};
}

template <class T>
DeltaGradients describe(const delta_rule::Gradients<T>& d) {
  return {erase(d.out), erase(d.last_state), erase(d.q),    erase(d.k),
          erase(d.v),   erase(d.g),          erase(d.beta), erase(d.first_state)};
}

/// These throw Error for a bad call.
FLASHWAY_ENTRY void validate(const DeltaCall& call, const DeltaResults& results);
FLASHWAY_ENTRY void validate(const DeltaCall& call, const DeltaGradients& d);

/// These validate their call first.
FLASHWAY_ENTRY void run_delta_forward(const DeltaCall& call, const DeltaResults& results);
FLASHWAY_ENTRY void run_delta_backward(const DeltaCall& call, const DeltaGradients& d);

}  // namespace flashway::detail
