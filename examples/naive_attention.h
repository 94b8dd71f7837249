// The baseline for speed: attention in plain float Eigen, with the scores of whole rows in memory.
// It is a shared library built for this machine's CPU. Its interface has no Eigen in it and its
// other symbols are hidden, so the linker cannot mix its Eigen with one built with other flags.
#pragma once

#include <cstddef>

namespace naive {

/// The tensors are dense, [batch, seq, heads, dim]. The causal mask is aligned bottom right.
struct Problem {
  const float *q, *k, *v;
  float* out;
  std::ptrdiff_t batch, queries, keys, heads, kv_heads, dim, v_dim;
  bool causal;

  int jobs() const { return static_cast<int>(batch * heads); }
};

/// Computes one head of one sequence. The jobs, from 0 up to `jobs()`, may run at once.
[[gnu::visibility("default")]] void attend(const Problem& problem, int job);

}  // namespace naive
