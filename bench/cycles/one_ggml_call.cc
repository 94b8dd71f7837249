// one_ggml_call WORK QUERIES KEYS HEADS KV_HEADS DIM RUNS: one layer's attention as llama.cpp
// builds it, on one thread. WORK is the cache's type, with "-plain" for the way without flash
// attention.
#include <ggml-alloc.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <string>

#include "../ggml/attention_layer.h"
#include "../ggml/random_tensor.h"
#include "markers.h"

int main(int argc, char** argv) {
  if (argc != 8) return 2;
  const auto number = [&](int place) { return std::stoi(argv[place]); };
  const std::string work = argv[1];
  const ggml_type type = work.starts_with("q8_0")   ? GGML_TYPE_Q8_0
                         : work.starts_with("bf16") ? GGML_TYPE_BF16
                                                    : GGML_TYPE_F16;
  const Layer layer{{number(4), number(5), number(6)},
                    number(2),
                    number(3) - number(2),
                    type,
                    !work.ends_with("-plain")};

  const ggml_context_ptr context(ggml_init({1 << 20, nullptr, /*no_alloc=*/true}));
  ggml_tensor* const mask = new_mask(context.get(), layer);
  ggml_cgraph* const graph = ggml_new_graph(context.get());
  ggml_build_forward_expand(graph, attention(context.get(), layer, mask));
  const ggml_backend_ptr cpu(ggml_backend_cpu_init());
  ggml_backend_cpu_set_n_threads(cpu.get(), 1);
  const ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors(context.get(), cpu.get()));
  fill_inputs(context.get(),
              [&](ggml_tensor* t) { t == mask ? fill_causal(t, layer) : fill_at_random(t); });
  trace(number(7), [&] { ggml_backend_graph_compute(cpu.get(), graph); });
  return 0;
}
