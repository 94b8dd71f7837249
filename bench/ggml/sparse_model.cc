// Three layers in DeepSeek V3.2's attention shapes, with random q8_0 weights and next to no
// feed-forward part, in llama.cpp at a depth of 32,768.
//
//   sparse_model_bench fill FILE    saves a cache of that depth
//   sparse_model_bench time FILE    times a token of a prompt and of generation on that cache
//
// Filling it with these layers would take many minutes, so a narrow model with the same cache does.
#include <benchmark/benchmark.h>
#include <ggml-cpp.h>
#include <llama-cpp.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace {

constexpr int depth = 32768, layers = 3, prompt = 64, vocabulary = 4096, largest_batch = 512;

struct Widths {
  std::uint32_t model, heads, q_rank, indexer_heads, chosen;
};
constexpr Widths deepseek{7168, 128, 1536, 64, 2048}, narrow{64, 1, 64, 1, 1};

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("llama.cpp could not ") + what);
}

gguf_context_ptr describe(const Widths& widths) {
  gguf_context_ptr file(gguf_init_empty());
  gguf_set_val_str(file.get(), "general.architecture", "deepseek32");
  gguf_set_val_str(file.get(), "tokenizer.ggml.model", "none");
  gguf_set_val_f32(file.get(), "deepseek32.attention.layer_norm_rms_epsilon", 1e-6f);
  const std::vector<std::pair<std::string, std::uint32_t>> sizes{
      {"vocab_size", vocabulary},
      {"context_length", 2 * depth},
      {"embedding_length", widths.model},
      {"block_count", layers},
      {"leading_dense_block_count", layers},
      {"feed_forward_length", 32},
      {"expert_feed_forward_length", 32},
      {"expert_count", 2},
      {"expert_used_count", 1},
      {"expert_shared_count", 1},
      {"expert_gating_func", 2},
      {"rope.dimension_count", 64},
      {"attention.head_count", widths.heads},
      {"attention.head_count_kv", 1},
      {"attention.key_length", 576},
      {"attention.value_length", 512},
      {"attention.key_length_mla", 192},
      {"attention.value_length_mla", 128},
      {"attention.q_lora_rank", widths.q_rank},
      {"attention.kv_lora_rank", 512},
      {"attention.indexer.head_count", widths.indexer_heads},
      {"attention.indexer.key_length", 128},
      {"attention.indexer.top_k", widths.chosen}};
  for (const auto& [name, size] : sizes)
    gguf_set_val_u32(file.get(), ("deepseek32." + name).c_str(), size);

  // llama.cpp takes only the type of a tensor that is listed here, and makes the others f32.
  const ggml_context_ptr context(ggml_init({1 << 20, nullptr, /*no_alloc=*/true}));
  for (int layer = 0; layer < layers; ++layer) {
    for (const char* name : {"attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_k_b", "attn_v_b",
                             "attn_output", "indexer.attn_q_b"}) {
      ggml_tensor* const weights = ggml_new_tensor_1d(context.get(), GGML_TYPE_Q8_0, 32);
      gguf_add_tensor(file.get(), ggml_format_name(weights, "blk.%d.%s.weight", layer, name));
    }
  }
  return file;
}

/// Norms and scales are 1. A matrix keeps the size of its input, and its rows repeat after a while.
void fill_weights(ggml_tensor* tensor, void* generator) {
  const std::int64_t width = tensor->ne[0],
                     rows = std::min<std::int64_t>(ggml_nrows(tensor), vocabulary);
  std::vector<float> numbers(static_cast<std::size_t>(width * rows), 1.0f);
  if (std::string_view(tensor->name).ends_with("bias")) std::ranges::fill(numbers, 0.0f);
  if (rows > 1) {
    const float most = std::sqrt(3 / static_cast<float>(width));
    std::uniform_real_distribution uniform(-most, most);
    std::ranges::generate(numbers,
                          [&] { return uniform(*static_cast<std::minstd_rand*>(generator)); });
  }
  std::vector<char> bytes(ggml_nbytes(tensor));
  const std::size_t run =
      ggml_quantize_chunk(tensor->type, numbers.data(), bytes.data(), 0, rows, width, nullptr);
  for (std::size_t at = run; at < bytes.size(); at += run)
    std::copy_n(bytes.data(), std::min(run, bytes.size() - at), &bytes[at]);
  ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
}

class Model {
 public:
  explicit Model(const Widths& widths) : file_(describe(widths)) {
    model_.reset(llama_model_init_from_user(file_.get(), fill_weights, &random_,
                                            llama_model_default_params()));
    require(model_ != nullptr, "make the model");
    llama_context_params options = llama_context_default_params();
    options.n_ctx = depth + largest_batch;
    options.n_batch = options.n_ubatch = largest_batch;
    options.n_threads = options.n_threads_batch =
        static_cast<int>(std::thread::hardware_concurrency());
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    context_.reset(llama_init_from_model(model_.get(), options));
    require(context_ != nullptr, "make a context");
  }

  llama_context* context() const { return context_.get(); }

  void decode(llama_pos first, int count) {
    const llama_batch_ext_ptr batch(llama_batch_ext_init(context()));
    for (llama_pos position = first; position < first + count; ++position) {
      const auto token = static_cast<llama_token>(random_() % vocabulary);
      llama_batch_ext_set_pos(batch.get(), llama_batch_ext_add_token(batch.get(), 0, token),
                              &position);
    }
    llama_batch_ext_set_output_logits(batch.get(), count - 1, true);
    require(llama_process(context(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0 &&
                std::isfinite(*llama_get_logits_ith(context(), -1)),
            "compute finite logits");
  }

 private:
  std::minstd_rand random_{1};
  gguf_context_ptr file_;
  llama_model_ptr model_;
  llama_context_ptr context_;
};

void fill(const char* path) {
  Model model(narrow);
  for (int first = 0; first < depth; first += largest_batch) model.decode(first, largest_batch);
  const llama_token none = 0;
  require(llama_state_seq_save_file(model.context(), path, 0, &none, 1) > 0, "save the cache");
}

void time_tokens(const char* path) {
  Model model(deepseek);
  llama_token none = 0;
  std::size_t count = 0;
  require(llama_state_seq_load_file(model.context(), path, 0, &none, 1, &count) > 0,
          "load the cache");
  const auto step = [&](int tokens) {
    model.decode(depth, tokens);
    require(llama_memory_seq_rm(llama_get_memory(model.context()), 0, depth, -1), "drop tokens");
  };
  step(1);
  for (const int tokens : {prompt, 1}) {
    benchmark::RegisterBenchmark(tokens > 1 ? "prompt" : "generation",
                                 [&, tokens](benchmark::State& state) {
                                   while (state.KeepRunningBatch(tokens)) step(tokens);
                                 })
        ->UseRealTime()
        ->MinTime(0.5)
        ->Unit(benchmark::kMicrosecond);
  }
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  const std::string_view command = argc == 3 ? argv[1] : "";
  if (command != "fill" && command != "time")
    throw std::runtime_error("expected fill FILE or time FILE");
  llama_backend_init();
  command == "fill" ? fill(argv[2]) : time_tokens(argv[2]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
