// Runs one small flash attention twice on ggml's CPU back end, however that was built or is loaded.
// With an argument, it starts the back end and makes no call.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml.h>

#include <algorithm>
#include <cmath>

int main(int argc, char** /*argv*/) {
  ggml_backend_load_all();
  ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr);
  if (argc > 1) return 0;

  constexpr int dim = 64, keys = 100;
  ggml_context* const context = ggml_init({1 << 20, nullptr, /*no_alloc=*/true});
  ggml_tensor* const q = ggml_new_tensor_3d(context, GGML_TYPE_F32, dim, 1, 4);
  ggml_tensor* const kv = ggml_new_tensor_2d(context, GGML_TYPE_F32, dim, keys);
  ggml_tensor* const out = ggml_flash_attn_ext(context, q, kv, kv, nullptr, 1.0f / dim, 0, 0);
  ggml_cgraph* const graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, out);
  ggml_backend_alloc_ctx_tensors(context, cpu);

  // With a query of ones, a token's logit is the number that fills its key and its value.
  std::fill_n(ggml_get_data_f32(q), ggml_nelements(q), 1.0f);
  float* token = ggml_get_data_f32(kv);
  double weights = 0, values = 0;
  for (int key = 0; key < keys; ++key) {
    const double number = key / 32.0;
    token = std::fill_n(token, dim, static_cast<float>(number));
    weights += std::exp(number);
    values += std::exp(number) * number;
  }
  for (int turn = 0; turn < 2; ++turn) {
    if (ggml_backend_graph_compute(cpu, graph) != GGML_STATUS_SUCCESS) return 1;
  }
  const auto is_right = [&](float number) { return std::abs(number - values / weights) < 1e-4; };
  const float* const result = ggml_get_data_f32(out);
  return std::all_of(result, result + ggml_nelements(out), is_right) ? 0 : 1;
}
