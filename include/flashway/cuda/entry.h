// What the library flashway::cuda defines. No header of CUDA's is needed to call it.
#pragma once

#include <memory>

#include "flashway/detail/call.h"
#include "flashway/layer/config.h"
#include "flashway/mask/any_mask.h"

struct CUstream_st;

namespace flashway::cuda {

/// The same type as cudaStream_t.
using Stream = CUstream_st*;

/// What Q, K, V and dO may hold.
enum class Values {
  /// Anything. cuDNN multiplies hidden values by 0, which does not hide a NaN. So a call that hides
  /// any pair gives it cleaned copies.
  any,
  /// No NaN and no infinity, and in padding or unused slots only numbers of the tokens' own size,
  /// such as zeros. cuDNN then reads the tensors where they lie.
  finite,
};

}  // namespace flashway::cuda

namespace flashway::detail::cudnn {

using cuda::Stream;
using cuda::Values;

void forward(const Call& call, const AnyMask& mask, Stream stream, Values values);
void backward(const Call& call, const GradientCall& d, const AnyMask& mask, Stream stream,
              Values values);

/// cuda::DotProductAttention with its type erased.
class Layer {
 public:
  Layer(const LayerConfig& config, ElementType type, Stream stream, Values values);
  Layer(Layer&& other) noexcept;
  Layer& operator=(Layer&& other) noexcept;
  ~Layer();

  Tensor forward(const Call& inputs, const LayerStep& step, bool is_training);
  GradientCall backward(const Tensor& d_out);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace flashway::detail::cudnn
