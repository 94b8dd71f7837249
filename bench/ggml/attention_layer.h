// One layer's attention as llama.cpp builds it, with flash attention or without.
#pragma once

#include <ggml-cpu.h>
#include <ggml.h>

#include <cmath>
#include <cstdint>

struct Heads {
  std::int64_t q, kv, dim, v_dim = dim;
};

struct Layer {
  Heads heads;
  std::int64_t queries, depth;
  ggml_type type;
  bool is_flash;

  /// llama.cpp rounds the keys up, and hides the rest.
  std::int64_t keys() const { return GGML_PAD(depth + queries, 256); }
};

inline ggml_tensor* new_mask(ggml_context* context, const Layer& layer) {
  return ggml_new_tensor_2d(context, layer.is_flash ? GGML_TYPE_F16 : GGML_TYPE_F32, layer.keys(),
                            layer.queries);
}

inline void fill_causal(ggml_tensor* mask, const Layer& layer) {
  for (int query = 0; query < layer.queries; ++query) {
    for (int key = 0; key < layer.keys(); ++key) {
      ggml_set_f32_nd(mask, key, query, 0, 0, key <= layer.depth + query ? 0 : -INFINITY);
    }
  }
}

inline ggml_tensor* attention(ggml_context* context, const Layer& layer, ggml_tensor* mask) {
  const Heads& h = layer.heads;
  const auto tokens = [&](ggml_type type, std::int64_t dim, std::int64_t heads,
                          std::int64_t count) {
    return ggml_permute(context, ggml_new_tensor_3d(context, type, dim, heads, count), 0, 2, 1, 3);
  };
  ggml_tensor* const q = tokens(GGML_TYPE_F32, h.dim, h.q, layer.queries);
  ggml_tensor* const k = tokens(layer.type, h.dim, h.kv, layer.keys());
  const float scale = 1 / std::sqrt(static_cast<float>(h.dim));
  if (layer.is_flash) {
    ggml_tensor* const v = tokens(layer.type, h.v_dim, h.kv, layer.keys());
    return ggml_flash_attn_ext(context, q, k, v, mask, scale, 0, 0);
  }
  // Without flash attention, llama.cpp keeps V transposed.
  ggml_tensor* const v = ggml_new_tensor_3d(context, layer.type, layer.keys(), h.v_dim, h.kv);
  ggml_tensor* const weights =
      ggml_soft_max_ext(context, ggml_mul_mat(context, k, q), mask, scale, 0);
  return ggml_cont(context, ggml_permute(context, ggml_mul_mat(context, v, weights), 0, 2, 1, 3));
}
