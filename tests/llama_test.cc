// The generation example on a tiny random checkpoint. optional/test_transformers.py runs a real
// one.
#include "../examples/generate/prompt_cache.h"
#include "support/dense.h"

namespace flashway::test {
namespace {

using llama::Json;

class TinyLlama : public testing::Test {
 protected:
  TinyLlama() {
    std::filesystem::create_directories(folder);
    add("model.embed_tokens", {20, 16});
    add("model.norm", {16});
    for (const char* name : {"input_layernorm", "post_attention_layernorm"})
      add_to_layer(name, {16});
    for (const char* name : {"self_attn.k_proj", "self_attn.v_proj"}) add_to_layer(name, {8, 16});
    for (const char* name : {"self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj",
                             "mlp.down_proj"}) {
      add_to_layer(name, {16, 16});
    }
  }
  ~TinyLlama() override { std::filesystem::remove_all(folder); }

  void add(const std::string& name, const std::vector<Index>& shape) {
    const std::size_t begin = weights.size() * sizeof(float);
    for (const float value :
         normals(shape[0] * (shape.size() == 1 ? 1 : shape[1]), static_cast<unsigned>(begin))) {
      weights.push_back(value / 2);
    }
    header[name + ".weight"] = {{"dtype", "F32"},
                                {"shape", shape},
                                {"data_offsets", {begin, weights.size() * sizeof(float)}}};
  }
  void add_to_layer(const std::string& name, const std::vector<Index>& shape) {
    add("model.layers.0." + name, shape);
  }

  void save() const {
    std::ofstream(folder / "config.json") << config;
    save_tensors("model.safetensors", header);
  }

  void save_tensors(const std::string& name, const Json& entries) const {
    const std::string text = entries.dump();
    const std::uint64_t size = text.size();
    std::ofstream file(folder / name, std::ios::binary);
    file.write(reinterpret_cast<const char*>(&size), sizeof size) << text;
    file.write(reinterpret_cast<const char*>(weights.data()), std::ssize(weights) * 4);
  }

  llama::Matrix logits() const {
    llama::Model model(folder);
    return model.logits(model.read({3, 1, 4, 1, 5, 9, 2, 6}));
  }

  llama::Config config_with(const Json& changes) const {
    Json changed = config;
    changed.update(changes);
    std::ofstream(folder / "config.json") << changed;
    return llama::Config(folder);
  }

  void expect_refusal(const std::string& words) const {
    EXPECT_THAT([&] { llama::Model{folder}; },
                testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr(words)));
  }

  std::filesystem::path folder = testing::TempDir() + "flashway_llama_" + std::to_string(getpid());
  Json config{{"model_type", "llama"},    {"vocab_size", 20},
              {"hidden_size", 16},        {"intermediate_size", 16},
              {"num_hidden_layers", 1},   {"num_attention_heads", 4},
              {"num_key_value_heads", 2}, {"tie_word_embeddings", true},
              {"rms_norm_eps", 1e-5}};
  Json header;
  std::vector<float> weights;
};

TEST_F(TinyLlama, PrefillAndDecodeGiveTheSameLogits) {
  save();
  std::vector<Index> tokens(40);
  for (std::size_t i = 0; i < tokens.size(); ++i) tokens[i] = static_cast<Index>(i * i % 20);
  llama::Model at_once(folder);
  llama::Model one_by_one(folder);
  const llama::Matrix want = at_once.logits(at_once.read(tokens));
  for (Index i = 0; const Index token : tokens) {
    EXPECT_LT((one_by_one.logits(one_by_one.read({token})) - want.row(i++)).norm(), 1e-4f);
  }
  EXPECT_GT((want.row(1) - want.row(9)).norm(), 0.01f);  // The same token in another context.
}

TEST_F(TinyLlama, APromptCacheGivesWhatTwoPromptsShare) {
  save();
  const auto after = [&](const std::vector<Index>& prompt, Index reused) {
    llama::Model model(folder);
    EXPECT_EQ(llama::PromptCache(folder / "prompt", model).read(prompt), reused);
    return model.logits(model.read({6}));
  };
  std::ofstream(folder / "prompt").close();
  const llama::Matrix first = after({3, 1, 4, 1, 5, 9, 2}, 0);
  EXPECT_TRUE(first.isApprox(logits().bottomRows(1), 1e-5f));
  EXPECT_EQ(after({3, 1, 4, 1, 5, 9, 2}, 7), first);
  after({3, 1, 4}, 3);  // A shorter prompt leaves the file as it is.
  EXPECT_FALSE(after({3, 1, 4, 1, 7, 7, 7, 7}, 4).isApprox(first, 1e-3f));
  EXPECT_TRUE(after({3, 1, 4, 1, 5, 9, 2}, 4).isApprox(first, 1e-5f));
  EXPECT_EQ(std::ranges::distance(std::filesystem::directory_iterator(folder)), 3);
}

std::string contents_of(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

TEST_F(TinyLlama, APromptCacheKeepsItsMode) {
  using std::filesystem::perms;
  save();
  std::vector<Index> prompt;
  const auto mode_after_more = [&] {
    llama::Model model(folder);
    prompt.push_back(3);
    llama::PromptCache(folder / "prompt", model).read(prompt);
    return std::filesystem::status(folder / "prompt").permissions();
  };
  EXPECT_EQ(mode_after_more(), perms::owner_read | perms::owner_write);
  for (const perms mode :
       {perms::owner_read | perms::owner_write, perms::owner_all | perms::group_read}) {
    std::filesystem::permissions(folder / "prompt", mode);
    EXPECT_EQ(mode_after_more(), mode);
  }
}

TEST_F(TinyLlama, APromptCacheWithAnyBitFlippedIsRefusedAndLeftAlone) {
  save();
  llama::Model first(folder);
  llama::PromptCache(folder / "prompt", first).read({3, 1, 4});
  const std::string whole = contents_of(folder / "prompt");
  for (std::size_t bit = 0; bit < 8 * whole.size(); bit += bit < 600 ? 1 : 1009) {
    std::string damaged = whole;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ 1 << bit % 8);
    std::ofstream(folder / "prompt", std::ios::binary) << damaged;
    llama::Model model(folder);
    EXPECT_THROW(llama::PromptCache(folder / "prompt", model).read({3, 1, 5}), std::runtime_error)
        << bit;
    ASSERT_TRUE(contents_of(folder / "prompt") == damaged);
  }
}

TEST_F(TinyLlama, ASignalLeavesAWholeFileAndNoDraft) {
  GTEST_FLAG_SET(death_test_style, "fast");
  for (const int signal : {SIGINT, SIGTERM}) {
    const auto interrupted = [&] {
      std::signal(signal, SIG_DFL);
      llama::replace_file(folder / "prompt", [&](std::ofstream& file) {
        file << "whole ";
        std::raise(signal);
        file << signal;
      });
    };
    EXPECT_EXIT(interrupted(), testing::KilledBySignal(signal), "");
    EXPECT_EQ(contents_of(folder / "prompt"), "whole " + std::to_string(signal));
    EXPECT_EQ(std::ranges::distance(std::filesystem::directory_iterator(folder)), 1);
  }
}

/// The files hold the tokens 3, 1, 4, 1, 5, 9, 2 and libstdc++'s hash of the model beside them.
TEST_F(TinyLlama, ThePromptFilesOfEachVersionStillLoad) {
#ifndef __GLIBCXX__
  GTEST_SKIP() << "this C++ library has another std::hash";
#endif
  const std::filesystem::path stored = FLASHWAY_SOURCE_DIR "/tests/released/prompt_files";
  llama::Model fresh(stored);
  const llama::Matrix want = fresh.logits(fresh.read({3, 1, 4, 1, 5, 9, 2, 6})).bottomRows(1);
  for (const char* name : {"version_1", "version_2"}) {
    std::filesystem::copy_file(stored / name, folder / name);
    llama::Model model(stored);
    EXPECT_EQ(llama::PromptCache(folder / name, model).read({3, 1, 4, 1, 5, 9, 2}), 7);
    EXPECT_TRUE(model.logits(model.read({6})).isApprox(want, 1e-5f));
  }
}

TEST_F(TinyLlama, APromptCacheStartsAgainWhereAWindowHasFreedKeys) {
  config.update({{"model_type", "mistral"}, {"sliding_window", 4}});
  save();
  std::vector<Index> prompt(200, 3);
  for (const auto& [changed, reused] : {std::pair{0, 0}, {199, 199}, {5, 0}}) {
    prompt[static_cast<std::size_t>(changed)] = 4;
    llama::Model model(folder);
    EXPECT_EQ(llama::PromptCache(folder / "prompt", model).read(prompt), reused);
  }
}

TEST_F(TinyLlama, APromptCacheRefusesAndKeepsAFileThatIsNotItsOwn) {
  save();
  const auto read = [&](const char* name, CacheType type = CacheType::f32) {
    llama::Model model(folder, type);
    llama::PromptCache(folder / name, model).read({3, 1, 4});
  };
  const auto fails = [](const char* words) {
    return testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr(words));
  };
  read("prompt");
  const auto size = std::filesystem::file_size(folder / "prompt");
  EXPECT_THAT([&] { read("config.json"); }, fails("config.json is no prompt cache"));
  EXPECT_THAT([&] { read("missing/prompt"); }, fails("cannot write beside"));
  EXPECT_THAT([&] { read("prompt", CacheType::int8); }, fails("its type of keys is f32"));
  std::filesystem::resize_file(folder / "prompt", size - 1);
  EXPECT_THAT([&] { read("prompt"); }, fails("cut short"));
  weights.back() += 1e-3f;
  save();
  EXPECT_THAT([&] { read("prompt"); }, fails("saved from another model"));
  EXPECT_EQ(std::filesystem::file_size(folder / "prompt"), size - 1);
}

TEST_F(TinyLlama, TheIndexSaysWhichFilesAreTheModel) {
  save();
  const llama::Matrix want = logits();
  std::filesystem::rename(folder / "model.safetensors", folder / "consolidated.safetensors");
  std::ofstream(folder / "._first.safetensors") << "a resource fork";
  Json shards, index;
  for (const auto& [name, entry] : header.items()) {
    const char* shard = name.starts_with("model.layers") ? "first.safetensors" : "last.safetensors";
    shards[shard][name] = entry;
    index["weight_map"][name] = shard;
  }
  for (const auto& [name, entries] : shards.items()) save_tensors(name, entries);
  std::ofstream(folder / "model.safetensors.index.json") << index;
  EXPECT_EQ(logits(), want);
  std::filesystem::remove(folder / "last.safetensors");
  expect_refusal("last.safetensors is missing");
}

TEST_F(TinyLlama, AStoredHeadIsUsedEvenIfTheConfigSaysTied) {
  save();
  const llama::Matrix tied = logits();
  const Json embedding = header["model.embed_tokens.weight"];
  add("lm_head", {20, 16});
  save();
  const llama::Matrix with_both = logits();
  config["tie_word_embeddings"] = false;
  save();
  EXPECT_EQ(with_both, logits());
  EXPECT_GT((with_both - tied).norm(), 1);

  config["tie_word_embeddings"] = true;
  header.erase("model.embed_tokens.weight");
  header["lm_head.weight"] = embedding;
  save();
  EXPECT_EQ(logits(), tied);
}

TEST_F(TinyLlama, TheGenerationConfigReplacesTheEndTokens) {
  EXPECT_THAT(config_with({{"eos_token_id", 2}}).end_tokens, testing::ElementsAre(2));
  std::ofstream(folder / "generation_config.json") << R"({"eos_token_id": [7, 9]})";
  EXPECT_THAT(config_with({{"eos_token_id", 2}}).end_tokens, testing::ElementsAre(7, 9));
}

TEST_F(TinyLlama, EachMistralLayerHasItsWindow) {
  config.update({{"model_type", "mistral"}, {"num_hidden_layers", 2}});
  using testing::ElementsAre;
  EXPECT_THAT(config_with(Json::object()).windows, ElementsAre(4096, 4096));
  EXPECT_THAT(config_with({{"sliding_window", nullptr}}).windows, ElementsAre(0, 0));
  const Json types = Json::array({"full_attention", "sliding_attention"});
  EXPECT_THAT(config_with({{"sliding_window", 3}, {"layer_types", types}}).windows,
              ElementsAre(0, 3));
}

TEST_F(TinyLlama, RopeScalingReplacesRopeParameters) {
  config.update({{"rope_theta", 100}, {"rope_parameters", {{"rope_theta", 4}}}});
  EXPECT_FLOAT_EQ(config_with({{"rope_scaling", Json::object()}}).frequencies[1], 0.5f);
  EXPECT_FLOAT_EQ(config_with({{"rope_scaling", {{"type", "default"}}}}).frequencies[1], 0.1f);
}

TEST_F(TinyLlama, NumbersThatAreNotFiniteAreNamed) {
  for (const float value : {NAN, INFINITY}) {
    weights.back() = value;
    save();
    expect_refusal("mlp.down_proj.weight in " + (folder / "model.safetensors").string() +
                   " holds a NaN or an infinity");
  }
  std::fill(weights.begin() + Index{20} * 16, weights.end(), 1e30f);  // All but the embedding.
  save();
  EXPECT_THAT([&] { logits(); }, testing::ThrowsMessage<std::runtime_error>(
                                     testing::HasSubstr("logits are not finite")));
}

TEST_F(TinyLlama, MissingAndTruncatedFilesAreNamed) {
  expect_refusal("config.json is missing");
  save();
  const std::filesystem::path file = folder / "model.safetensors";
  std::filesystem::resize_file(file, std::filesystem::file_size(file) - 1);
  expect_refusal("model.safetensors is truncated: model.layers.0.mlp.down_proj.weight ends at");
  std::filesystem::resize_file(file, 5);
  expect_refusal("truncated or not a safetensors file");
  std::filesystem::remove(file);
  expect_refusal("has neither model.safetensors nor model.safetensors.index.json");
  std::filesystem::resize_file(folder / "config.json", 30);
  expect_refusal("config.json is not valid");
}

TEST_F(TinyLlama, UnsupportedCheckpointsAreNamed) {
  const auto expect_with = [&](Json& setting, const Json& value, const std::string& words) {
    const Json before = std::exchange(setting, value);
    save();
    expect_refusal(words);
    setting = before;
  };
  expect_with(config["model_type"], "gpt2", "unsupported model_type \"gpt2\"");
  expect_with(config["rope_scaling"], {{"rope_type", "yarn"}}, "unsupported rope type yarn");
  expect_with(config["partial_rotary_factor"], 0.5, "unsupported partial_rotary_factor 0.5");
  expect_with(config["rope_parameters"], {{"full_attention", {{"rope_theta", 9}}}},
              "unsupported full_attention");
  expect_with(config["is_causal"], false, "unsupported is_causal false");
  expect_with(config["repetition_penalty"], 1.5, "unsupported repetition_penalty 1.5");
  expect_with(config["sliding_window"], 4, "model_type llama does not support");
  expect_with(config["layer_types"], {"chunked_attention"}, "layer type \"chunked_attention\"");
  expect_with(config["layer_types"], {"sliding_attention"}, "no sliding_window");
  expect_with(config["layer_types"], Json::array(), "expected a list of 1");
  expect_with(config["rms_norm_eps"], -1, "rms_norm_eps -1; expected a positive number");
  expect_with(config["hidden_size"], nullptr, "hidden_size null");
  expect_with(config["vocab_size"], 21, "has shape [20,16], but config.json implies [21,16]");
  expect_with(config["tie_word_embeddings"], false, "no tensor lm_head.weight");
  expect_with(header["model.norm.weight"]["dtype"], "I8", "unsupported type I8");
  expect_with(header["q_proj.bias"], header["model.norm.weight"], "q_proj.bias is not supported");
}

}  // namespace
}  // namespace flashway::test
