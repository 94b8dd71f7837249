// Naive attention in double precision, to test against. It needs memory for a whole score matrix.
// As for the calls, each function also takes a float output beside 16-bit inputs.
#pragma once

#include <type_traits>

#include "flashway/attention.h"
#include "flashway/indexer/reference.h"
#include "flashway/reference/eigen_core.h"
#include "flashway/reference/entry.h"

#ifndef FLASHWAY_COMPILED_REFERENCE
#include "flashway/reference/definitions.h"
#endif

namespace flashway::detail {

/// Validates a call, and hands it to run_reference() or check_results().
template <class Run, Mask M>
auto as_forward(Run run, const Call& call, const M& mask) {
  return run(call, {}, erase_mask(mask, validate_forward(call)));
}

template <class Run, Mask M>
auto as_backward(Run run, const Call& call, const GradientCall& d, const M& mask) {
  return run(call, {.d = &d}, erase_mask(mask, validate_backward(call, d)));
}

template <class Run, Mask M>
auto as_weights(Run run, const Call& call, const PairTensor& weights, const M& mask) {
  return run(call, {.weights = &weights}, erase_mask(mask, validate_weights(call, weights)));
}

}  // namespace flashway::detail

namespace flashway::reference {

/// flashway::forward(), computed in double and rounded at the end. It has no blocks and no threads.
template <class T = float, class K = T, Mask M = Full, class V = K>
void forward(const Inputs<T, K, V>& in, const Outputs<T>& result, const M& mask = {},
             const Options& options = {}) {
  detail::as_forward(detail::run_reference, detail::describe(in, result, mask, options, {}), mask);
}

template <detail::HalfElement T, class K = T, Mask M = Full, class V = K>
void forward(const Inputs<T, K, V>& in, const Outputs<float>& result, const M& mask = {},
             const Options& options = {}) {
  detail::as_forward(detail::run_reference, detail::describe(in, result, mask, options, {}), mask);
}

/// flashway::backward(), computed in double from the inputs alone: `result` is only checked.
template <class T = float, Mask M>
void backward(const Inputs<T>& in, const Outputs<const std::type_identity_t<T>>& result,
              const Gradients<T>& gradients, const M& mask, const Options& options = {}) {
  detail::as_backward(detail::run_reference, detail::describe(in, result, mask, options, {}),
                      detail::describe(gradients), mask);
}

template <detail::HalfElement T, Mask M>
void backward(const Inputs<T>& in, const Outputs<const float>& result,
              const Gradients<T>& gradients, const M& mask, const Options& options = {}) {
  detail::as_backward(detail::run_reference, detail::describe(in, result, mask, options, {}),
                      detail::describe(gradients), mask);
}

/// flashway::weights(), computed in double from the inputs alone: `lse` is only checked.
template <class T = float, class K = T, Mask M = Full, class V = K>
void weights(const Inputs<T, K, V>& in, Span<const float> lse, const PairView<float>& result,
             const M& mask = {}, const Options& options = {}) {
  detail::as_weights(detail::run_reference, detail::describe_logits(in, lse, mask, options, {}),
                     detail::erase(result), mask);
}

/// The largest difference between two tensors of one shape, and where it is.
template <class Got, class Want>
Difference compare(const View<Got>& got, const View<Want>& want) {
  return detail::compare_tensors(detail::erase(got), detail::erase(want));
}

/// Checks what some forward wrote to `result`. Each element has a tolerance of its own: what the
/// roundings of flashway's forward on this CPU can do to it on this data.
template <class T = float, class K = T, Mask M = Full, class V = K>
Report check_forward(const Inputs<T, K, V>& in,
                     const Outputs<const std::type_identity_t<T>>& result, const M& mask = {},
                     const Options& options = {}) {
  return detail::as_forward(detail::check_results, detail::describe(in, result, mask, options, {}),
                            mask);
}

template <detail::HalfElement T, class K = T, Mask M = Full, class V = K>
Report check_forward(const Inputs<T, K, V>& in, const Outputs<const float>& result,
                     const M& mask = {}, const Options& options = {}) {
  return detail::as_forward(detail::check_results, detail::describe(in, result, mask, options, {}),
                            mask);
}

/// Checks likewise what some backward wrote to `gradients`. `result` is what that one was given.
template <class T = float, Mask M>
Report check_backward(const Inputs<T>& in, const Outputs<const std::type_identity_t<T>>& result,
                      const Gradients<T>& gradients, const M& mask, const Options& options = {}) {
  return detail::as_backward(detail::check_results, detail::describe(in, result, mask, options, {}),
                             detail::describe(gradients), mask);
}

template <detail::HalfElement T, Mask M>
Report check_backward(const Inputs<T>& in, const Outputs<const float>& result,
                      const Gradients<T>& gradients, const M& mask, const Options& options = {}) {
  return detail::as_backward(detail::check_results, detail::describe(in, result, mask, options, {}),
                             detail::describe(gradients), mask);
}

/// Checks likewise what some call for the weights wrote to `result`.
template <class T = float, class K = T, Mask M = Full, class V = K>
Report check_weights(const Inputs<T, K, V>& in, Span<const float> lse,
                     const PairView<const float>& result, const M& mask = {},
                     const Options& options = {}) {
  return detail::as_weights(detail::check_results,
                            detail::describe_logits(in, lse, mask, options, {}),
                            detail::erase(result), mask);
}

}  // namespace flashway::reference
