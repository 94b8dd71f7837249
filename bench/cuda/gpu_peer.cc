// flashway::cuda for beside_torch.py, which calls it through ctypes.
#include <flashway/cuda.h>

#include <exception>
#include <string>

namespace fw = flashway;

namespace {

/// The tensors are [batch, tokens, heads, dim], on the GPU.
struct GpuCall {
  fw::Index batch, heads, kv_heads, queries, keys, dim, v_dim, causal, backward, finite;
  fw::bf16 *q, *k, *v, *out, *d_out, *d_q, *d_k, *d_v;
  float* lse;
};

}  // namespace

/// Returns null, or why it failed.
extern "C" const char* attend(const GpuCall& c) try {
  const auto queries = [&](fw::bf16* data, fw::Index dim) {
    return fw::bshd(data, c.batch, c.queries, c.heads, dim);
  };
  const auto keys = [&](fw::bf16* data, fw::Index dim) {
    return fw::bshd(data, c.batch, c.keys, c.kv_heads, dim);
  };
  const fw::Inputs<fw::bf16> in{queries(c.q, c.dim), keys(c.k, c.dim), keys(c.v, c.v_dim)};
  const fw::Outputs<fw::bf16> result{queries(c.out, c.v_dim),
                                     {c.lse, c.lse != nullptr ? c.batch * c.heads * c.queries : 0}};
  const fw::AnyMask mask = c.causal != 0 ? fw::AnyMask(fw::Causal{}) : fw::AnyMask();
  const auto values = c.finite != 0 ? fw::cuda::Values::finite : fw::cuda::Values::any;
  if (c.backward == 0) {
    fw::cuda::forward(in, result, mask, {}, nullptr, values);
    return nullptr;
  }
  const fw::Gradients<fw::bf16> d{.out = queries(c.d_out, c.v_dim),
                                  .q = queries(c.d_q, c.dim),
                                  .k = keys(c.d_k, c.dim),
                                  .v = keys(c.d_v, c.v_dim)};
  fw::cuda::backward(in, result, d, mask, {}, nullptr, values);
  return nullptr;
} catch (const std::exception& error) {
  static std::string message;
  message = error.what();
  return message.c_str();
}
