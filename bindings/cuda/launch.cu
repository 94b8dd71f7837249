// The only file that nvcc compiles.
#include "launch.h"

namespace flashway::detail::cudnn {
namespace {

constexpr Index threads_per_block = 256, most_blocks = 1 << 20;

template <class Body>
__global__ void for_each_number(const Body body) {
  const Index threads = gridDim.x * threads_per_block;
  for (Index number = blockIdx.x * threads_per_block + threadIdx.x; number < body.count();
       number += threads)
    body(number);
}

template <class Body>
cudaError_t launch_body(Body body, cudaStream_t stream) {
  const auto blocks =
      static_cast<unsigned>(std::min(ceil_div(body.count(), threads_per_block), most_blocks));
  void* arguments[] = {&body};
  return blocks == 0 ? cudaSuccess
                     : cudaLaunchKernel(&for_each_number<Body>, blocks, threads_per_block,
                                        arguments, 0, stream);
}

}  // namespace

cudaError_t launch(const Helper& helper, cudaStream_t stream) {
  return std::visit([&](const auto& body) { return launch_body(body, stream); }, helper);
}

}  // namespace flashway::detail::cudnn
