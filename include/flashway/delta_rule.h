// The gated delta rule, the linear attention of Qwen3.5 and Kimi Linear. For each head, with a
// state S of [dim, V dim], each token does
//
//   S ← exp(g) · S      S ← S + β · k ⊗ (v − Sᵀk)      o = scale · Sᵀq
#pragma once

#include "flashway/delta_rule/call.h"

#ifndef FLASHWAY_COMPILED
#include "flashway/delta_rule/definitions.h"
#endif

namespace flashway::delta_rule {

/// For prompts and for decoding alike. Throws Error for a bad argument, before anything is written.
template <class T = float>
void forward(const Inputs<T>& in, const Outputs<T>& result, const Options& options = {}) {
  detail::run_delta_forward(detail::describe(in, options), detail::describe(result));
}

/// Overwrites each gradient that `gradients` asks for. It needs nothing from forward but the same
/// `in` and `options`, so the first state must not have been updated in place.
template <class T = float>
void backward(const Inputs<T>& in, const Gradients<T>& gradients, const Options& options = {}) {
  detail::run_delta_backward(detail::describe(in, options), detail::describe(gradients));
}

}  // namespace flashway::delta_rule
