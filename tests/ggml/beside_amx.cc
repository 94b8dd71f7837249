// On a CPU with AMX: runs flash attention between two of ggml's own products on AMX, whose
// configuration ggml loads only once.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <string_view>
#include <vector>

namespace {

constexpr int dim = 64, tokens = 32;

ggml_backend_buffer_type_t amx_buffer_type(ggml_backend_t cpu) {
  ggml_backend_dev_t device = ggml_backend_get_device(cpu);
  const auto extra_types =
      reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(ggml_backend_reg_get_proc_address(
          ggml_backend_dev_backend_reg(device), "ggml_backend_dev_get_extra_bufts"));
  ggml_backend_buffer_type_t* type = extra_types(device);
  while (*type != nullptr && ggml_backend_buft_name(*type) != std::string_view("AMX")) ++type;
  return *type;
}

void set(ggml_tensor* tensor, const std::vector<float>& numbers) {
  std::vector<char> bytes(ggml_nbytes(tensor));
  ggml_quantize_chunk(tensor->type, numbers.data(), bytes.data(), 0, ggml_nrows(tensor),
                      tensor->ne[0], nullptr);
  ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
}

bool is_all_near(const ggml_tensor* tensor, float want) {
  const float* const numbers = ggml_get_data_f32(tensor);
  const bool is_near = std::all_of(numbers, numbers + ggml_nelements(tensor),
                                   [&](float x) { return std::abs(x / want - 1) < 0.01f; });
  if (!is_near)
    std::cout << ggml_op_desc(tensor) << " gave " << *numbers << " for " << want << '\n';
  return is_near;
}

}  // namespace

int main() {
  ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr);
  ggml_backend_buffer_type_t on_amx = amx_buffer_type(cpu);
  if (on_amx == nullptr) return std::cout << "ggml has no AMX here\n", 1;
  ggml_context* const model = ggml_init({1 << 20, nullptr, /*no_alloc=*/true});
  ggml_tensor* const weights = ggml_new_tensor_2d(model, GGML_TYPE_Q8_0, dim, dim);
  ggml_backend_alloc_ctx_tensors_from_buft(model, on_amx);

  ggml_context* const context = ggml_init({1 << 20, nullptr, /*no_alloc=*/true});
  ggml_tensor* const x = ggml_new_tensor_2d(context, GGML_TYPE_F32, dim, tokens);
  ggml_tensor* const q = ggml_new_tensor_2d(context, GGML_TYPE_F32, dim, tokens);
  ggml_tensor* const k = ggml_new_tensor_2d(context, GGML_TYPE_BF16, dim, 2);
  ggml_tensor* const v = ggml_new_tensor_2d(context, GGML_TYPE_BF16, dim, 2);
  ggml_tensor* const before = ggml_mul_mat(context, weights, x);
  ggml_tensor* const attended = ggml_flash_attn_ext(context, q, k, v, nullptr, 1, 0, 0);
  ggml_tensor* const after = ggml_mul_mat(context, weights, x);
  ggml_cgraph* const graph = ggml_new_graph(context);
  for (ggml_tensor* result : {before, attended, after}) ggml_build_forward_expand(graph, result);
  ggml_backend_alloc_ctx_tensors(context, cpu);

  // The first key's logit is 2²⁶ + 1 - 2²⁶. Only AMX keeps the 1, as it sums the odd channels
  // apart.
  std::vector<float> keys(std::size_t{2} * dim), values(dim, 1.0f);
  keys[0] = 0x1p26f, keys[1] = 1, keys[2] = -0x1p26f;
  values.resize(keys.size());
  set(k, keys);
  set(v, values);
  for (ggml_tensor* ones : {weights, x, q})
    set(ones, std::vector<float>(static_cast<std::size_t>(ggml_nelements(ones)), 1.0f));
  if (ggml_backend_graph_compute(cpu, graph) != GGML_STATUS_SUCCESS) return 1;
  const float first_weight = 1 / (1 + std::exp(-1.0f));
  return is_all_near(before, dim) && is_all_near(attended, first_weight) && is_all_near(after, dim)
             ? 0
             : 1;
}
