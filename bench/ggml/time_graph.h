// Fills the inputs of one of ggml's graphs, and times it on all threads.
#pragma once

#include <benchmark/benchmark.h>
#include <ggml-alloc.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

/// A run of random blocks repeats, which is far quicker than quantising them all.
inline void fill_at_random(ggml_tensor* tensor) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<float> numbers(std::size_t{32} * 509);
  std::ranges::generate(numbers, [&] { return normal(random); });
  std::vector<char> run(numbers.size() * sizeof(float));
  run.resize(ggml_quantize_chunk(tensor->type, numbers.data(), run.data(), 0, 509, 32, nullptr));
  for (std::size_t at = 0; at < ggml_nbytes(tensor); at += run.size()) {
    std::memcpy(static_cast<char*>(tensor->data) + at, run.data(),
                std::min(run.size(), ggml_nbytes(tensor) - at));
  }
}

/// Calls fill(tensor) for each input, and times the graph for each of its layers.
template <class Fill>
void time_graph(benchmark::State& state, ggml_context* context, ggml_cgraph* graph, int layers,
                const Fill& fill, bool warms_up = true) {
  const ggml_backend_ptr cpu(ggml_backend_cpu_init());
  ggml_backend_cpu_set_n_threads(cpu.get(), static_cast<int>(std::thread::hardware_concurrency()));
  const ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors(context, cpu.get()));
  for (ggml_tensor* t = ggml_get_first_tensor(context); t != nullptr;
       t = ggml_get_next_tensor(context, t)) {
    if (t->op == GGML_OP_NONE) fill(t);
  }
  if (warms_up) ggml_backend_graph_compute(cpu.get(), graph);
  while (state.KeepRunningBatch(layers)) ggml_backend_graph_compute(cpu.get(), graph);
}
