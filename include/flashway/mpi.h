// Ring attention: one long sequence, sharded over the ranks of an MPI communicator.
#pragma once

#include <memory>
#include <type_traits>

#include "flashway/attention.h"
#include "flashway/mpi/backward.h"

namespace flashway {
namespace detail {

template <Mask M>
auto mask_factory(const M& mask) {
  return [&mask](const MaskExtent& extent) -> std::unique_ptr<ErasedMask> {
    return std::make_unique<decltype(erase_mask(mask, extent))>(erase_mask(mask, extent));
  };
}

template <Mask M>
void call_ring(MPI_Comm communicator, const mpi::Sharding& sharding, const Call& call,
               const GradientCall* d, const M& mask) {
  const FloatMode mode;
  Ring ring(communicator, sharding, call);
  d == nullptr ? ring_forward(ring, call, mask_factory(mask))
               : RingBackward(ring, call, *d, mask_factory(mask)).run();
}

}  // namespace detail

namespace mpi {

/// flashway::forward() for self-attention over a sharded sequence. Every rank of `communicator`
/// calls it, with its own tokens in `in` and `result`, and with the same `mask` and `options`,
/// which describe the whole sequence. An error on any rank is thrown on all of them.
template <class T = float, Mask M = Full, BlockPolicy Blocks = AutoBlocks>
void forward(MPI_Comm communicator, const Sharding& sharding, const Inputs<T>& in,
             const Outputs<T>& result, const M& mask = {}, const Options& options = {},
             const Blocks& blocks = {}) {
  const detail::Call call = detail::describe(in, result, mask, options, blocks.block_sizes());
  detail::call_ring(communicator, sharding, call, nullptr, mask);
}

/// The same with a float output for 16-bit inputs.
template <detail::HalfElement T, Mask M = Full, BlockPolicy Blocks = AutoBlocks>
void forward(MPI_Comm communicator, const Sharding& sharding, const Inputs<T>& in,
             const Outputs<float>& result, const M& mask = {}, const Options& options = {},
             const Blocks& blocks = {}) {
  const detail::Call call = detail::describe(in, result, mask, options, blocks.block_sizes());
  detail::call_ring(communicator, sharding, call, nullptr, mask);
}

/// flashway::backward() likewise. Each rank gets the gradients of its own tokens, and the whole
/// gradient of the sinks.
template <class T = float, Mask M, BlockPolicy Blocks = AutoBlocks>
void backward(MPI_Comm communicator, const Sharding& sharding, const Inputs<T>& in,
              const Outputs<const std::type_identity_t<T>>& result, const Gradients<T>& gradients,
              const M& mask, const Options& options = {}, const Blocks& blocks = {}) {
  const detail::Call call = detail::describe(in, result, mask, options, blocks.block_sizes());
  const detail::GradientCall d = detail::describe(gradients);
  detail::call_ring(communicator, sharding, call, &d, mask);
}

/// The same from a float output.
template <detail::HalfElement T, Mask M, BlockPolicy Blocks = AutoBlocks>
void backward(MPI_Comm communicator, const Sharding& sharding, const Inputs<T>& in,
              const Outputs<const float>& result, const Gradients<T>& gradients, const M& mask,
              const Options& options = {}, const Blocks& blocks = {}) {
  const detail::Call call = detail::describe(in, result, mask, options, blocks.block_sizes());
  const detail::GradientCall d = detail::describe(gradients);
  detail::call_ring(communicator, sharding, call, &d, mask);
}

}  // namespace mpi
}  // namespace flashway
