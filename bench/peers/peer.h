// What native.py calls. A library defines version() and prepare(); peer.cc exports them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace peer {

enum class Precision : std::int64_t { tensor, int16, bf16, int8 };

/// In the order of native.py's fields. Arrays that are not used are null.
struct Problem {
  std::int64_t batch, heads, kv_heads, queries, keys, dim, v_dim;
  std::int64_t bf16, causal, window, backward, threads;
  Precision precision;
  void *q, *k, *v, *out, *d_out, *d_q, *d_k, *d_v;
  const std::int32_t* segment_ids;
  void* additive_mask;
  const std::int32_t* lists;
  const float* table;
  float* weights;
  const char* pattern;
};

using Call = std::function<void()>;

std::string version();

/// Does all that need not be timed. Throws if the library cannot do the problem.
Call prepare(const Problem& problem);

}  // namespace peer
