// The calls: forward, backward and merge.
#pragma once

#include <type_traits>

#include "flashway/arguments.h"
#include "flashway/blocks.h"
#include "flashway/kernel/entry.h"
#include "flashway/mask/full.h"

#ifndef FLASHWAY_COMPILED
#include "flashway/kernel/definitions.h"
#endif

namespace flashway {

/// Computes `result.out` = softmax(scale · Q Kᵀ) V, and `result.lse` if it is given.
/// Throws Error for a bad argument, before anything is written.
template <class T = float, class KV = T, Mask M = Full, BlockPolicy Blocks = AutoBlocks>
void forward(const Inputs<T, KV>& in, const Outputs<T>& result, const M& mask = {},
             const Options& options = {}, const Blocks& blocks = {}) {
  const detail::Call call = detail::describe(in, result, mask, options, blocks.block_sizes());
  const MaskExtent extent = detail::validate_forward(call);
  detail::run_forward(call, detail::make_oracle(mask, extent), detail::select_engine<KV>());
}

/// Overwrites each gradient that `gradients` asks for. `in`, `mask` and `options` must be those
/// that forward was given, and `result` what it wrote, `lse` included. The block sizes may differ.
template <class T = float, Mask M, BlockPolicy Blocks = AutoBlocks>
void backward(const Inputs<T>& in, const Outputs<const std::type_identity_t<T>>& result,
              const Gradients<T>& gradients, const M& mask, const Options& options = {},
              const Blocks& blocks = {}) {
  const detail::Call call = detail::describe(in, result, mask, options, blocks.block_sizes());
  const detail::GradientCall d = detail::describe(gradients);
  const MaskExtent extent = detail::validate_backward(call, d);
  detail::run_backward(call, d, detail::make_oracle(mask, extent), detail::select_engine<T>());
}

/// Makes `total` the attention over its own keys and those of `part`, for the same queries. Both
/// need their `lse`, which is taken as given. Sinks belong in only one of the two.
template <class T = float>
void merge(const Outputs<T>& total, const Outputs<const std::type_identity_t<T>>& part) {
  detail::run_merge(
      {detail::erase(total.out), total.lse},
      {detail::erase(part.out), {const_cast<float*>(part.lse.data()), part.lse.size()}},
      detail::select_engine<T>());
}

/// The name of the instruction set that calls run on, such as "AVX2".
inline const char* active_target() { return detail::select_engine<float>().target; }

}  // namespace flashway
