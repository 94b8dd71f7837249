// Times one of ggml's graphs on all threads.
#pragma once

#include <benchmark/benchmark.h>
#include <ggml-alloc.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <thread>

#include "random_tensor.h"

/// Calls fill(tensor) for each input, and times the graph for each of its layers.
template <class Fill>
void time_graph(benchmark::State& state, ggml_context* context, ggml_cgraph* graph, int layers,
                const Fill& fill, bool warms_up = true) {
  const ggml_backend_ptr cpu(ggml_backend_cpu_init());
  ggml_backend_cpu_set_n_threads(cpu.get(), static_cast<int>(std::thread::hardware_concurrency()));
  const ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors(context, cpu.get()));
  fill_inputs(context, fill);
  if (warms_up) ggml_backend_graph_compute(cpu.get(), graph);
  while (state.KeepRunningBatch(layers)) ggml_backend_graph_compute(cpu.get(), graph);
}
