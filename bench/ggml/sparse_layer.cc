// The operations of a layer of top-k sparse attention as llama.cpp builds them, and flash attention
// on any share of its keys. beside_stock.py runs it with FLASHWAY_GGML on and off.
#include <benchmark/benchmark.h>
#include <ggml-cpp.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <string>

#include "time_graph.h"

namespace {

enum class Work { latent, grouped, indexer, top_k };

struct Layer {
  Work work;
  ggml_type type;
  std::int64_t queries, keys, chosen;
};

/// Each query sees `visible` keys of its own, at random.
void fill_mask(ggml_tensor* mask, std::int64_t visible) {
  std::mt19937 random(1);
  auto* row = static_cast<ggml_fp16_t*>(mask->data);
  for (std::int64_t query = 0; query < mask->ne[1]; ++query, row += mask->ne[0]) {
    std::fill(std::fill_n(row, visible, ggml_fp32_to_fp16(0)), row + mask->ne[0],
              ggml_fp32_to_fp16(-INFINITY));
    std::shuffle(row, row + mask->ne[0], random);
  }
}

ggml_tensor* operations(ggml_context* context, const Layer& layer, ggml_tensor* mask) {
  const auto tokens = [&](ggml_type type, std::int64_t dim, std::int64_t heads,
                          std::int64_t count) {
    return ggml_new_tensor_3d(context, type, dim, heads, count);
  };
  const auto attend = [&](ggml_tensor* q, ggml_tensor* k, ggml_tensor* v) {
    const auto by_head = [&](ggml_tensor* t) { return ggml_permute(context, t, 0, 2, 1, 3); };
    return ggml_flash_attn_ext(context, by_head(q), by_head(k), by_head(v), mask, 0.05f, 0, 0);
  };
  const auto choose = [&](ggml_tensor* scores) {
    return ggml_top_k(context, scores, static_cast<int>(layer.chosen));
  };
  if (layer.work == Work::latent) {
    ggml_tensor* const k = tokens(layer.type, 576, 1, layer.keys);
    return attend(tokens(GGML_TYPE_F32, 576, 64, layer.queries), k,
                  ggml_view_3d(context, k, 512, 1, layer.keys, k->nb[1], k->nb[2], 0));
  }
  if (layer.work == Work::grouped) {
    return attend(tokens(GGML_TYPE_F32, 128, 32, layer.queries),
                  tokens(layer.type, 128, 8, layer.keys), tokens(layer.type, 128, 8, layer.keys));
  }
  if (layer.work == Work::top_k) return choose(tokens(GGML_TYPE_F32, layer.keys, layer.queries, 1));
  return choose(ggml_lightning_indexer(context, tokens(GGML_TYPE_F32, 128, 64, layer.queries),
                                       tokens(layer.type, 128, 1, layer.keys),
                                       tokens(GGML_TYPE_F32, 64, layer.queries, 1), mask));
}

void time_layer(benchmark::State& state, const Layer& layer) {
  // Decoding goes through 8 layers' caches, so that none stays beside a core.
  const int layers = layer.queries <= 4 ? 8 : 1;
  const ggml_context_ptr context(ggml_init({1 << 20, nullptr, /*no_alloc=*/true}));
  ggml_tensor* const mask =
      ggml_new_tensor_2d(context.get(), GGML_TYPE_F16, layer.keys, layer.queries);
  ggml_cgraph* const graph = ggml_new_graph(context.get());
  for (int i = 0; i < layers; ++i)
    ggml_build_forward_expand(graph, operations(context.get(), layer, mask));
  const std::int64_t visible = layer.work == Work::indexer ? layer.keys : layer.chosen;
  const auto fill = [&](ggml_tensor* t) { t == mask ? fill_mask(t, visible) : fill_at_random(t); };
  // One run of the long prompt takes ggml's own kernel many seconds.
  time_graph(state, context.get(), graph, layers, fill, /*warms_up=*/layer.queries < 512);
}

void add(const std::string& title, const Layer& layer) {
  const std::string name = title + "/" + ggml_type_name(layer.type) + "/" +
                           std::to_string(layer.queries) + "@" + std::to_string(layer.chosen) +
                           "of" + std::to_string(layer.keys);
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
  for (const std::int64_t queries : {1, 4, 512}) {
    for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0}) {
      add("chosen/latent", {Work::latent, type, queries, 32768, 2048});
      add("chosen/indexer", {Work::indexer, type, queries, 32768, 2048});
    }
    add("chosen/top_k", {Work::top_k, GGML_TYPE_F32, queries, 32768, 2048});
  }
  for (const std::int64_t queries : {1, 64}) {
    for (const std::int64_t one_in : {1, 2, 4, 16, 100, 1000}) {
      add("share/latent", {Work::latent, GGML_TYPE_F16, queries, 8192, 8192 / one_in});
      add("share/grouped", {Work::grouped, GGML_TYPE_F16, queries, 8192, 8192 / one_in});
    }
  }
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}
