// Ring attention: one long sequence, sharded over the ranks of an MPI communicator.
#pragma once

#include <memory>
#include <type_traits>

#include "flashway/attention.h"
#include "flashway/mpi/passes.h"

namespace flashway {
namespace detail {

template <Mask M>
auto oracle_factory(const M& mask) {
  return [&mask](const MaskExtent& extent) -> std::unique_ptr<TileOracle> {
    return std::make_unique<decltype(make_oracle(mask, extent))>(make_oracle(mask, extent));
  };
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
  const detail::Engine engine = detail::select_engine<T>();
  detail::Ring ring(communicator, sharding, call, engine);
  detail::ring_forward(ring, call, detail::oracle_factory(mask), engine);
}

/// flashway::backward() likewise. Each rank gets the gradients of its own tokens, and the whole
/// gradient of the sinks. `result.lse` is taken as given, so it is less exact beyond ±256.
template <class T = float, Mask M, BlockPolicy Blocks = AutoBlocks>
void backward(MPI_Comm communicator, const Sharding& sharding, const Inputs<T>& in,
              const Outputs<const std::type_identity_t<T>>& result, const Gradients<T>& gradients,
              const M& mask, const Options& options = {}, const Blocks& blocks = {}) {
  const detail::Call call = detail::describe(in, result, mask, options, blocks.block_sizes());
  const detail::Engine engine = detail::select_engine<T>();
  detail::Ring ring(communicator, sharding, call, engine);
  detail::ring_backward(ring, call, detail::describe(gradients), detail::oracle_factory(mask),
                        engine);
}

}  // namespace mpi
}  // namespace flashway
