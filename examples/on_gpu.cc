// Causal attention on a GPU, forward and backward.
#include <cuda_runtime_api.h>
#include <flashway/cuda.h>

#include <iostream>
#include <vector>

namespace fw = flashway;

int main() try {
  const fw::Index tokens = 300, heads = 8, dim = 64;
  fw::cuda::DotProductAttention<fw::bf16> attention({.heads = heads, .dim = dim});

  const std::vector<fw::bf16> ones(tokens * heads * dim, hwy::BF16FromF32(1));
  void* memory = nullptr;
  cudaMalloc(&memory, ones.size() * sizeof(fw::bf16));
  cudaMemcpy(memory, ones.data(), ones.size() * sizeof(fw::bf16), cudaMemcpyHostToDevice);
  const auto x = fw::bshd(static_cast<const fw::bf16*>(memory), 1, tokens, heads, dim);

  attention.forward(x, x, x, {.mask = fw::Causal{}});
  const auto gradients = attention.backward(x);

  // Query i gives the first value a weight of 1 / (i + 1), so this is 1 + 1/2 + … + 1/300.
  fw::bf16 first{};
  cudaMemcpy(&first, gradients.v.data(), sizeof first, cudaMemcpyDeviceToHost);
  std::cout << "dV = " << hwy::F32FromBF16(first) << '\n';
  cudaFree(memory);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
