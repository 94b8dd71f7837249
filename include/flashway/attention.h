// The calls: forward, backward, weights and merge.
#pragma once

#include <type_traits>

#include "flashway/arguments.h"
#include "flashway/blocks.h"
#include "flashway/detail/entry.h"
#include "flashway/mask/full.h"

#ifndef FLASHWAY_COMPILED
#include "flashway/cpu/definitions.h"
#endif

namespace flashway {
namespace detail {

// A header-only file compiles the kernels of the other precisions only where it may reach them: not
// if a call has no options, nor if the compiler can see theirs once the call is inlined.

template <Reach Reaches, class T, class K, class V, class Out, Mask M>
void call_forward(const Inputs<T, K, V>& in, const Outputs<Out>& result, const M& mask,
                  const Options& options, BlockSizes blocks) {
  const Call call = describe(in, result, mask, options, blocks);
  run_forward<KnownElement<K, V>, Reaches>(call, erase_mask(mask, validate_forward(call)));
}

template <Reach Reaches, class T, class Out, Mask M>
void call_backward(const Inputs<T>& in, const Outputs<Out>& result, const Gradients<T>& gradients,
                   const M& mask, const Options& options, BlockSizes blocks) {
  const Call call = describe(in, result, mask, options, blocks);
  const GradientCall d = describe(gradients);
  run_backward<Reaches>(call, d, erase_mask(mask, validate_backward(call, d)));
}

template <class Total, class Part>
void call_merge(const Outputs<Total>& total, const Outputs<const Part>& part) {
  run_merge({erase(total.out), total.lse},
            {erase(part.out), {const_cast<float*>(part.lse.data()), part.lse.size()}});
}

}  // namespace detail

/// Computes `result.out` = softmax(scale · Q Kᵀ) V, and `result.lse` if it is given.
/// Throws Error for a bad argument, before anything is written.
template <class T = float, class K = T, Mask M = Full, BlockPolicy Blocks = AutoBlocks, class V = K>
[[gnu::always_inline]] inline void forward(const Inputs<T, K, V>& in, const Outputs<T>& result,
                                           const M& mask, const Options& options,
                                           const Blocks& blocks = {}) {
  options.precision == Precision::tensor
      ? detail::call_forward<detail::default_reach<T>>(in, result, mask, options,
                                                       blocks.block_sizes())
      : detail::call_forward<detail::Reach::all>(in, result, mask, options, blocks.block_sizes());
}

/// The same with the default options.
template <class T = float, class K = T, Mask M = Full, BlockPolicy Blocks = AutoBlocks, class V = K>
void forward(const Inputs<T, K, V>& in, const Outputs<T>& result, const M& mask = {}) {
  detail::call_forward<detail::default_reach<T>>(in, result, mask, {}, Blocks().block_sizes());
}

/// The same with a float output for 16-bit inputs, which is then not rounded.
template <detail::HalfElement T, class K = T, Mask M = Full, BlockPolicy Blocks = AutoBlocks,
          class V = K>
[[gnu::always_inline]] inline void forward(const Inputs<T, K, V>& in, const Outputs<float>& result,
                                           const M& mask = {}, const Options& options = {},
                                           const Blocks& blocks = {}) {
  options.precision == Precision::tensor
      ? detail::call_forward<detail::default_reach<T>>(in, result, mask, options,
                                                       blocks.block_sizes())
      : detail::call_forward<detail::Reach::all>(in, result, mask, options, blocks.block_sizes());
}

/// Overwrites each gradient that `gradients` asks for. `in`, `mask` and `options` must be those
/// that forward was given, and `result` what it wrote, `lse` included. The block sizes may differ.
template <class T = float, Mask M, BlockPolicy Blocks = AutoBlocks>
[[gnu::always_inline]] inline void backward(const Inputs<T>& in,
                                            const Outputs<const std::type_identity_t<T>>& result,
                                            const Gradients<T>& gradients, const M& mask,
                                            const Options& options, const Blocks& blocks = {}) {
  options.precision == Precision::tensor
      ? detail::call_backward<detail::default_reach<T>>(in, result, gradients, mask, options,
                                                        blocks.block_sizes())
      : detail::call_backward<detail::Reach::all>(in, result, gradients, mask, options,
                                                  blocks.block_sizes());
}

/// The same with the default options.
template <class T = float, Mask M, BlockPolicy Blocks = AutoBlocks>
void backward(const Inputs<T>& in, const Outputs<const std::type_identity_t<T>>& result,
              const Gradients<T>& gradients, const M& mask) {
  detail::call_backward<detail::default_reach<T>>(in, result, gradients, mask, {},
                                                  Blocks().block_sizes());
}

/// The same from a float output, which keeps its rounding out of the gradients.
template <detail::HalfElement T, Mask M, BlockPolicy Blocks = AutoBlocks>
[[gnu::always_inline]] inline void backward(const Inputs<T>& in, const Outputs<const float>& result,
                                            const Gradients<T>& gradients, const M& mask,
                                            const Options& options = {},
                                            const Blocks& blocks = {}) {
  options.precision == Precision::tensor
      ? detail::call_backward<detail::default_reach<T>>(in, result, gradients, mask, options,
                                                        blocks.block_sizes())
      : detail::call_backward<detail::Reach::all>(in, result, gradients, mask, options,
                                                  blocks.block_sizes());
}

/// Overwrites `result`, [batch, heads, queries, keys], with the attention weights before dropout,
/// summed over each of its axes that has size 1. `in`, `mask` and `options` must be those that
/// forward was given, and `lse` what it wrote. V may be left out.
template <class T = float, class K = T, Mask M = Full, BlockPolicy Blocks = AutoBlocks, class V = K>
[[gnu::always_inline]] inline void weights(const Inputs<T, K, V>& in, Span<const float> lse,
                                           const PairView<float>& result, const M& mask = {},
                                           const Options& options = {}, const Blocks& blocks = {}) {
  using KV = detail::KnownElement<K, V>;
  const auto pass = options.precision == Precision::tensor
                        ? &detail::run_weights<KV, detail::default_reach<T>>
                        : &detail::run_weights<KV>;
  const detail::Call call = detail::describe_logits(in, lse, mask, options, blocks.block_sizes());
  const detail::PairTensor pairs = detail::erase(result);
  pass(call, pairs, detail::erase_mask(mask, detail::validate_weights(call, pairs)));
}

/// Makes `total` the attention over its own keys and those of `part`, for the same queries. Both
/// need their `lse`, which is taken as given. Sinks belong in only one of the two.
template <class T = float>
void merge(const Outputs<T>& total, const Outputs<const std::type_identity_t<T>>& part) {
  detail::call_merge(total, part);
}

/// The same for a 16-bit part and a float total, which many merges do not wear down.
inline void merge(const Outputs<float>& total, const Outputs<const bf16>& part) {
  detail::call_merge(total, part);
}
inline void merge(const Outputs<float>& total, const Outputs<const f16>& part) {
  detail::call_merge(total, part);
}

/// The name of the instruction set that calls run on, such as "AVX2".
inline const char* active_target() { return detail::name_of_target(); }

}  // namespace flashway
