// Runs one of ggml's graphs, and reads its tensors.
#pragma once

#include <ggml-cpu.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <cstring>
#include <vector>

inline void compute(ggml_context* context, ggml_tensor* result, int threads,
                    bool with_own_kernel = false) {
  ggml_cgraph* const graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, result);
  ggml_cplan plan = ggml_graph_plan(graph, threads, nullptr);
  std::vector<std::uint8_t> work(plan.work_size);
  plan.work_data = work.data();
  plan.use_ref = with_own_kernel;
  EXPECT_EQ(ggml_graph_compute(graph, &plan), GGML_STATUS_SUCCESS);
}

inline std::vector<float> row_of(const ggml_tensor* t, std::int64_t i1, std::int64_t i2,
                                 std::int64_t i3) {
  const auto step = [&](int axis) { return static_cast<std::int64_t>(t->nb[axis]); };
  const char* const row =
      static_cast<const char*>(t->data) + i1 * step(1) + i2 * step(2) + i3 * step(3);
  std::vector<float> numbers(static_cast<std::size_t>(t->ne[0]));
  if (t->type == GGML_TYPE_F32) {
    std::memcpy(numbers.data(), row, numbers.size() * sizeof(float));
  } else {
    ggml_get_type_traits(t->type)->to_float(row, numbers.data(), t->ne[0]);
  }
  return numbers;
}
