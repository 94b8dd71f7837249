// One layer's attention as llama.cpp builds it, with flash attention and without, for several
// heads, and its gated delta rule. beside_stock.py runs it with FLASHWAY_GGML on and off.
#include <benchmark/benchmark.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <cmath>
#include <string>

#include "attention_layer.h"
#include "time_graph.h"

namespace {

void time_layer(benchmark::State& state, const Layer& layer) {
  // Decoding goes through 8 layers' caches, so that none stays beside a core.
  const int layers = layer.queries <= 4 ? 8 : 1;
  const ggml_context_ptr context(ggml_init({1 << 20, nullptr, /*no_alloc=*/true}));
  ggml_tensor* const mask = new_mask(context.get(), layer);
  ggml_cgraph* const graph = ggml_new_graph(context.get());
  for (int i = 0; i < layers; ++i) {
    ggml_build_forward_expand(graph, attention(context.get(), layer, mask));
  }
  time_graph(state, context.get(), graph, layers,
             [&](ggml_tensor* t) { t == mask ? fill_causal(t, layer) : fill_at_random(t); });
}

/// The heads of Qwen3.5-0.8B. Decoding goes through the states of its 18 such layers.
void time_delta_rule(benchmark::State& state) {
  constexpr std::int64_t heads = 16, dim = 128;
  const std::int64_t gates = state.range(0), tokens = state.range(1);
  const int layers = tokens <= 4 ? 18 : 1;
  const ggml_context_ptr context(ggml_init({1 << 20, nullptr, /*no_alloc=*/true}));
  const auto rows = [&](std::int64_t size) {
    return ggml_new_tensor_3d(context.get(), GGML_TYPE_F32, size, heads, tokens);
  };
  ggml_tensor *const q = rows(dim), *const k = rows(dim), *const v = rows(dim);
  ggml_tensor *const g = rows(gates), *const beta = rows(1);
  ggml_cgraph* const graph = ggml_new_graph(context.get());
  for (int i = 0; i < layers; ++i) {
    ggml_tensor* const first = ggml_new_tensor_3d(context.get(), GGML_TYPE_F32, dim, dim, heads);
    ggml_build_forward_expand(graph,
                              ggml_gated_delta_net(context.get(), q, k, v, g, beta, first, 1));
  }
  time_graph(state, context.get(), graph, layers, [&](ggml_tensor* t) {
    if (t == g || t == beta) return void(ggml_set_f32(t, t == g ? -0.05f : 0.5f));
    fill_at_random(t);
    // Keys have a norm near 1, as the model's do.
    float* const numbers = ggml_get_data_f32(t);
    for (std::int64_t i = 0; i < ggml_nelements(t) && t == k; ++i) numbers[i] /= 11.3f;
  });
}

void add(const Layer& layer) {
  const Heads& h = layer.heads;
  const std::string name = std::string(layer.is_flash ? "flash/" : "plain/") +
                           ggml_type_name(layer.type) + "/" + std::to_string(h.q) + ":" +
                           std::to_string(h.kv) + "x" + std::to_string(h.dim) + "/" +
                           std::to_string(layer.queries) + "@" + std::to_string(layer.depth);
  // NOLINTNEXTLINE(readability-redundant-string-cstr): Google Benchmark 1.7 takes no string.
  benchmark::RegisterBenchmark(name.c_str(), time_layer, layer)
      ->UseRealTime()
      ->MinTime(0.03)
      ->Unit(benchmark::kMicrosecond);
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  // Those of SmolLM2, GPT-2, Phi-2, Phi-3, Llama 2, Llama 3, Qwen2.5, Gemma 3 and DeepSeek-V2-Lite.
  for (const Heads& heads : {Heads{9, 3, 64}, Heads{12, 12, 64}, Heads{32, 32, 80},
                             Heads{32, 32, 96}, Heads{32, 32, 128}, Heads{32, 8, 128},
                             Heads{28, 4, 128}, Heads{8, 4, 256}, Heads{16, 1, 576, 512}}) {
    for (const std::int64_t queries : {1, 4, 128}) {
      for (const std::int64_t depth : {0, 255, 4096}) {
        if (depth == 255 && queries > 1) continue;
        for (const bool is_flash : {true, false})
          add({heads, queries, depth, GGML_TYPE_F16, is_flash});
        if (queries > 1 || depth < 4096 || heads.dim % 32 != 0) continue;
        for (const ggml_type type : {GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
          add({heads, queries, depth, type, /*is_flash=*/true});
        }
      }
    }
  }
  benchmark::RegisterBenchmark("delta_rule", time_delta_rule)
      ->ArgsProduct({{1, 128}, {1, 4, 512, 2048}})
      ->UseRealTime()
      ->MinTime(0.2)
      ->Unit(benchmark::kMicrosecond);
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}
