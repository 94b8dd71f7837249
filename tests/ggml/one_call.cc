// Runs one small flash attention twice on ggml's CPU back end, however that was built or is loaded.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml.h>

int main() {
  ggml_backend_load_all();
  ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr);
  ggml_context* const context = ggml_init({1 << 20, nullptr, /*no_alloc=*/true});
  ggml_tensor* const q = ggml_new_tensor_3d(context, GGML_TYPE_F32, 64, 1, 4);
  ggml_tensor* const kv = ggml_new_tensor_3d(context, GGML_TYPE_F16, 64, 100, 2);
  ggml_cgraph* const graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, ggml_flash_attn_ext(context, q, kv, kv, nullptr, 1, 0, 0));
  ggml_backend_buffer_clear(ggml_backend_alloc_ctx_tensors(context, cpu), 0);
  for (int turn = 0; turn < 2; ++turn) {
    if (ggml_backend_graph_compute(cpu, graph) != GGML_STATUS_SUCCESS) return 1;
  }
  return 0;
}
