// An attention layer on a GPU.
#pragma once

#include "flashway/cuda/entry.h"

namespace flashway::cuda {

/// flashway::DotProductAttention for views of device memory, of bf16 or f16. It owns its results,
/// and in training a copy of all that backward needs.
template <detail::HalfElement T>
class DotProductAttention {
 public:
  /// The gradients of the last step's inputs. One that does not exist is empty.
  struct InputGradients {
    View<const T> q, k, v;
    PairView<const float> bias;
    Span<const float> sinks;
  };

  /// All its work goes into `stream`, which has to outlive it.
  explicit DotProductAttention(const LayerConfig& config, Stream stream = nullptr,
                               Values values = Values::any)
      : layer_(config, detail::element_type<T>, stream, values) {}

  /// Training, the initial mode, keeps the inputs for backward.
  void train() { training_ = true; }
  void eval() { training_ = false; }
  bool training() const { return training_; }

  /// Returns a contiguous [batch, queries, heads, V dim], which lasts until the next forward.
  View<const T> forward(const View<const T>& q, const View<const T>& k, const View<const T>& v,
                        const LayerStep& step = {}) {
    const Inputs<T> in{q, k, v, step.bias, step.sinks, step.lengths};
    return typed<View<const T>, T>(
        layer_.forward(detail::describe(in, Outputs<T>{}, step.mask, {}, {}), step, training_));
  }

  /// Takes the gradient of the last forward's output. The results last until the next backward.
  InputGradients backward(const View<const T>& d_out) {
    const detail::GradientCall d = layer_.backward(detail::erase(d_out));
    return {typed<View<const T>, T>(d.q), typed<View<const T>, T>(d.k),
            typed<View<const T>, T>(d.v), typed<PairView<const float>, float>(d.bias), d.sinks};
  }

 private:
  template <class AnyView, class Number, class Shape>
  static AnyView typed(const detail::Erased<Shape>& tensor) {
    return {reinterpret_cast<const Number*>(tensor.data), tensor.shape, tensor.strides};
  }

  detail::cudnn::Layer layer_;
  bool training_ = true;
};

}  // namespace flashway::cuda
