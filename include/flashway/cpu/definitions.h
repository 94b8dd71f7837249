// Defines what detail/entry.h declares: for each header-only user, or once in flashway::compiled.
#pragma once

#include "flashway/cpu/backward.h"
#include "flashway/cpu/copy.h"
#include "flashway/cpu/forward.h"
#include "flashway/cpu/matmul/int16_tokens-inl.h"
#include "flashway/cpu/matmul/selector-inl.h"
#include "flashway/cpu/merge.h"
#include "flashway/cpu/simd/blocks-inl.h"
#include "flashway/cpu/simd/centres-inl.h"
#include "flashway/cpu/simd/dispatch.h"
#include "flashway/cpu/simd/kernels-inl.h"
#include "flashway/cpu/weights.h"
#include "flashway/detail/validate.h"

namespace flashway::detail {

FLASHWAY_ENTRY const Kernels& select_kernels() {
  return *on_best_target([](auto target) { return &kernels_of(target); });
}

FLASHWAY_ENTRY const PairKernels& select_pair_kernels() {
  return *on_best_target([](auto target) { return &pair_kernels_of(target); });
}

FLASHWAY_ENTRY const char* name_of_target() {
  return on_best_target([](auto target) { return name_of(target); });
}

/// Rounding keys to integers pays only if many panels share them, so gathered keys stay floats.
inline bool has_integer_keys(const MatmulTraits& kind) {
  return kind.arithmetic.keys == Rounding::int8 || kind.arithmetic.keys == Rounding::int16;
}

template <class KV, Reach Reaches>
ForwardChoices forward_matmuls(const Call& call) {
  return on_best_target([&](auto target) {
    const ForwardChoice panels = choose_forward<Reaches>(target, call);
    ForwardChoices choices{
        panels, choose_decoding<KV>(target, call),
        has_integer_keys(panels.traits) ? choose_forward<Reach::floats>(target, call) : panels};
    if constexpr (std::is_void_v<KV>) {
      choices.widen_keys.blocks = block_widener<KV>(target, call.k.type);
      choices.widen_values.blocks = block_widener<KV>(target, call.v.type);
    }
    return choices;
  });
}

template <class KV, Reach Reaches>
void run_forward(const Call& call, const ErasedMask& mask) {
  forward_pass(call, mask, forward_matmuls<KV, Reaches>(call));
}

template <class KV, Reach Reaches>
void run_weights(const Call& call, const PairTensor& result, const ErasedMask& mask) {
  weights_pass(call, result, mask, forward_matmuls<KV, Reaches>(call));
}

template <Reach Reaches>
void run_backward(const Call& call, const GradientCall& d, const ErasedMask& mask) {
  backward_pass(call, d, mask, on_best_target([&](auto target) {
                  const BackwardChoice panels = choose_backward<Reaches>(target, call);
                  return BackwardChoices{panels, has_integer_keys(panels.traits)
                                                     ? choose_backward<Reach::floats>(target, call)
                                                     : panels};
                }));
}

FLASHWAY_ENTRY Arithmetic arithmetic_on_this_cpu(const Call& call, Stage stage) {
  return on_best_target([&](auto target) { return arithmetic_on(target, call, stage); });
}

FLASHWAY_ENTRY Arithmetic forward_arithmetic(const Call& call, const Sequence& sequence) {
  const Arithmetic on_panels = arithmetic_on_this_cpu(call, Stage::forward);
  return forward_decodes(call, sequence, on_panels) ? arithmetic_on_this_cpu(call, Stage::decoding)
                                                    : on_panels;
}

FLASHWAY_ENTRY float int16_step(Span<const float> token) {
  const FloatMode mode;
  alignas(64) float padded[max_head_dim];
  std::fill(std::copy(token.begin(), token.end(), padded),
            padded + round_up(token.size(), widest_vector), 0.0f);
  return on_best_target([&](auto target) { return int16_step_on(target, padded, token.size()); });
}

FLASHWAY_ENTRY void int8_centres(Span<float> keys, Index dim) {
  const FloatMode mode;
  Arena arena(nullptr);
  const Index count = keys.size() / dim;
  const Index width = round_up(dim, widest_vector);
  const Matrix rows{arena.take_filled(count * width, 0.0f), width};
  for (Index key = 0; key < count; ++key) std::copy_n(&keys[key * dim], dim, rows.row(key));
  const Matrix centres = arena.matrix(2, width);
  const auto members = on_best_target(
      [&](auto target) { return centre_group_on(target, rows, count, width, centres); });
  std::fill(keys.begin(), keys.end(), 0.0f);
  for (Index key = 0; key < count; ++key) {
    for (const Index number : {0, 1}) {
      if ((members[to_size(number)] >> key & 1) != 0)
        std::copy_n(centres.row(number), dim, &keys[key * dim]);
    }
  }
}

}  // namespace flashway::detail
