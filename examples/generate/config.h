// The settings of a Llama-family model. What this example cannot honour, it refuses.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "checkpoint.h"

namespace llama {

class Config {
 public:
  explicit Config(const std::filesystem::path& path) {
    reading(path, [&](std::istream& file) { read(Json::parse(file)); });
  }

  Index vocabulary = 0, width = 0, hidden = 0, layers = 0;
  Index heads = 0, kv_heads = 0, dim = 0;
  Index window = 0;  ///< 0 if there is none.
  Index longest = 0;
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  std::vector<Index> end_tokens;
  Eigen::RowVectorXf frequencies;  ///< Of the rotary embedding, in radians a position.

 private:
  void read(Json json) {
    require(json.is_object(), "config.json is not a JSON object");
    const auto size = [&](const char* name, Index otherwise = 0) {
      const Json value = json[name].is_null() && otherwise > 0 ? Json(otherwise) : json[name];
      require(value.is_number_integer() && value > 0 && value < 1 << 30, "config.json has ", name,
              " ", value, "; expected a positive whole number");
      return value.get<Index>();
    };
    const Json type = json["model_type"];
    require(type == "llama" || type == "mistral", "config.json has the unsupported model_type ",
            type, "; expected llama or mistral");
    const Json activation = json.value("hidden_act", Json("silu"));
    require(activation == "silu", "config.json has the unsupported hidden_act ", activation);
    require(!json.contains("quantization_config"), "quantized checkpoints are not supported");
    vocabulary = size("vocab_size");
    width = size("hidden_size");
    hidden = size("intermediate_size");
    layers = size("num_hidden_layers");
    heads = size("num_attention_heads");
    kv_heads = size("num_key_value_heads", heads);
    dim = size("head_dim", width / heads);
    require(dim % 2 == 0, "config.json has the odd head size ", dim,
            "; the rotary embedding needs pairs");
    window = type == "mistral" && !json["sliding_window"].is_null() ? size("sliding_window") : 0;
    longest = size("max_position_embeddings", 2048);
    norm_epsilon = json.value("rms_norm_eps", 1e-6f);
    tied_embeddings = json.value("tie_word_embeddings", false);
    for (const Json& token : json["eos_token_id"]) end_tokens.push_back(token);  // One, or a list.

    // Newer files keep all of the rotary settings under rope_parameters.
    Json rope{{"rope_theta", json.value("rope_theta", 1e4f)}};
    for (const char* name : {"rope_scaling", "rope_parameters"}) {
      if (!json[name].is_null()) rope.update(json[name]);
    }
    read_frequencies(rope);
  }

  void read_frequencies(const Json& rope) {
    const std::string type = rope.value("rope_type", rope.value("type", "default"));
    require(type == "default" || type == "llama3", "config.json has the unsupported rope type ",
            type);
    const auto number = [&](const char* name) { return rope.at(name).get<float>(); };
    frequencies.resize(dim / 2);
    for (Index i = 0; i < frequencies.size(); ++i) {
      frequencies[i] =
          1 / std::pow(number("rope_theta"), static_cast<float>(2 * i) / static_cast<float>(dim));
      if (type == "default") continue;
      // Llama 3 slows the channels that turn only a few times over its original context.
      const float turns = number("original_max_position_embeddings") * frequencies[i] /
                          (2 * std::numbers::pi_v<float>);
      const float low = number("low_freq_factor");
      const float kept = std::clamp((turns - low) / (number("high_freq_factor") - low), 0.0f, 1.0f);
      frequencies[i] *= kept + (1 - kept) / number("factor");
    }
  }
};

}  // namespace llama
