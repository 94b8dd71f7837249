// The generation example on a tiny random checkpoint. optional/test_transformers.py runs a real
// one.
#include "../examples/generate/llama.h"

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
    const std::string text = header.dump();
    const std::uint64_t size = text.size();
    std::ofstream file(folder / "model.safetensors", std::ios::binary);
    file.write(reinterpret_cast<const char*>(&size), sizeof size) << text;
    file.write(reinterpret_cast<const char*>(weights.data()), std::ssize(weights) * 4);
  }

  void expect_refusal(const std::string& words) const {
    EXPECT_THAT([&] { llama::Model{folder}; },
                testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr(words)));
  }

  std::filesystem::path folder = testing::TempDir() + "flashway_llama_" + std::to_string(getpid());
  Json config{{"model_type", "llama"},    {"vocab_size", 20},           {"hidden_size", 16},
              {"intermediate_size", 16},  {"num_hidden_layers", 1},     {"num_attention_heads", 4},
              {"num_key_value_heads", 2}, {"tie_word_embeddings", true}};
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

TEST_F(TinyLlama, MissingAndTruncatedFilesAreNamed) {
  expect_refusal("config.json is missing");
  save();
  const std::filesystem::path file = folder / "model.safetensors";
  std::filesystem::resize_file(file, std::filesystem::file_size(file) - 1);
  expect_refusal("model.safetensors is truncated: model.layers.0.mlp.down_proj.weight ends at");
  std::filesystem::resize_file(file, 5);
  expect_refusal("truncated or not a safetensors file");
  std::filesystem::remove(file);
  expect_refusal("has no .safetensors file");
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
  expect_with(config["hidden_size"], nullptr, "hidden_size null");
  expect_with(config["vocab_size"], 21, "has shape [20,16], but config.json implies [21,16]");
  expect_with(config["tie_word_embeddings"], false, "no tensor lm_head.weight");
  expect_with(header["model.norm.weight"]["dtype"], "I8", "unsupported type I8");
  expect_with(header["q_proj.bias"], header["model.norm.weight"], "q_proj.bias is not supported");
}

}  // namespace
}  // namespace flashway::test
