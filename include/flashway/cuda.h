// Forward and backward on an NVIDIA GPU, through cuDNN. Link flashway::cuda. docs/cuda.md says what
// is supported, and what has been run.
#pragma once

#include "flashway/cuda/entry.h"
#include "flashway/cuda/layer.h"

namespace flashway::cuda {

/// flashway::forward() for tensors in the memory of the current device. It returns once the work is
/// in the stream. Throws Error, before anything is written, for what cuDNN cannot compute, and
/// std::runtime_error if CUDA fails or has no device.
template <class T>
void forward(const Inputs<T>& in, const Outputs<std::type_identity_t<T>>& result,
             const AnyMask& mask = {}, const Options& options = {}, Stream stream = nullptr,
             Values values = Values::any) {
  detail::cudnn::forward(detail::describe(in, result, mask, options, {}), mask, stream, values);
}

/// flashway::backward() likewise.
template <class T>
void backward(const Inputs<T>& in, const Outputs<const std::type_identity_t<T>>& result,
              const Gradients<std::type_identity_t<T>>& gradients, const AnyMask& mask,
              const Options& options = {}, Stream stream = nullptr, Values values = Values::any) {
  detail::cudnn::backward(detail::describe(in, result, mask, options, {}),
                          detail::describe(gradients), mask, stream, values);
}

}  // namespace flashway::cuda
