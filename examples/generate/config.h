// The settings of a Llama-family model. What this example cannot honour, it refuses.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "checkpoint.h"

namespace llama {

class Config {
 public:
  explicit Config(const std::filesystem::path& folder) {
    reading(folder / "config.json", [&](std::istream& file) { read(Json::parse(file)); });
    // That file replaces what config.json says about generating; the two are not merged.
    const bool separate = std::filesystem::exists(folder / "generation_config.json");
    const char* name = separate ? "generation_config.json" : "config.json";
    reading(folder / name, [&](std::istream& file) { read_generation(name, Json::parse(file)); });
  }

  Index vocabulary = 0, width = 0, hidden = 0, layers = 0;
  Index heads = 0, kv_heads = 0, dim = 0;
  std::vector<Index> windows;  ///< Of each layer, and 0 where there is none.
  Index longest = 0;
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  std::vector<Index> end_tokens;
  Eigen::RowVectorXf frequencies;  ///< Of the rotary embedding, in radians a position.

 private:
  /// What transformers takes for a setting that is left out. One that is null does not get these.
  static Json defaults(const Json& model_type) {
    Json values{
        {"vocab_size", 32000},     {"hidden_size", 4096},       {"intermediate_size", 11008},
        {"num_hidden_layers", 32}, {"num_attention_heads", 32}, {"max_position_embeddings", 2048},
        {"rms_norm_eps", 1e-6},    {"rope_theta", 1e4},         {"tie_word_embeddings", false}};
    if (model_type == "llama") return values;
    values.update({{"intermediate_size", 14336},
                   {"num_key_value_heads", 8},
                   {"max_position_embeddings", 131072},
                   {"sliding_window", 4096}});
    return values;
  }

  /// Refuses each of these settings unless it is absent, null or has the value given here.
  static void require_values(const char* file, const Json& json, const Json& supported) {
    for (const auto& [name, value] : supported.items()) {
      const Json given = json.value(name, Json());
      require(given.is_null() || given == value, file, " has the unsupported ", name, " ", given);
    }
  }

  static Index positive_size(const char* name, const Json& value) {
    require(value.is_number_integer() && value > 0 && value < 1 << 30, "config.json has ", name,
            " ", value, "; expected a positive whole number");
    return value.get<Index>();
  }

  static float positive_number(const char* name, const Json& value) {
    require(value.is_number() && value > 0, "config.json has ", name, " ", value,
            "; expected a positive number");
    return value.get<float>();
  }

  void read(const Json& given) {
    require(given.is_object(), "config.json is not a JSON object");
    const Json type = given.value("model_type", Json());
    require(type == "llama" || type == "mistral" || type == "ministral",
            "config.json has the unsupported model_type ", type,
            "; expected llama, mistral or ministral");
    require(!given.contains("quantization_config"), "quantized checkpoints are not supported");
    require_values("config.json", given,
                   {{"hidden_act", "silu"},
                    {"attention_bias", false},
                    {"mlp_bias", false},
                    {"is_causal", true},
                    {"attention_chunk_size", nullptr},
                    {"per_layer_config", Json::object()},
                    {"transformers_weights", nullptr}});
    Json json = defaults(type);
    json.update(given);
    const auto size = [&](const char* name, Index if_null = 0) {
      return json[name].is_null() && if_null > 0 ? if_null : positive_size(name, json[name]);
    };
    vocabulary = size("vocab_size");
    width = size("hidden_size");
    hidden = size("intermediate_size");
    layers = size("num_hidden_layers");
    heads = size("num_attention_heads");
    kv_heads = size("num_key_value_heads", heads);
    dim = size("head_dim", width / heads);
    require(dim % 2 == 0, "config.json has the odd head size ", dim,
            "; the rotary embedding needs pairs");
    longest = size("max_position_embeddings");
    norm_epsilon = positive_number("rms_norm_eps", json["rms_norm_eps"]);
    tied_embeddings = json["tie_word_embeddings"];
    read_windows(json);
    read_frequencies(rotary_settings(json));
  }

  void read_windows(Json& json) {
    const Json sliding = json["sliding_window"];
    const Index window = sliding.is_null() ? 0 : positive_size("sliding_window", sliding);
    // transformers would hide no keys from the prompt, and then drop some from its cache.
    require(window == 0 || json["model_type"] != "llama",
            "config.json has a sliding_window, which model_type llama does not support");
    const Json types = json["layer_types"];
    if (types.is_null()) return windows.assign(static_cast<std::size_t>(layers), window);
    require(types.is_array() && std::ssize(types) == layers, "config.json has layer_types ", types,
            "; expected a list of ", layers);
    for (const Json& type : types) {
      const bool slides = type == "sliding_attention";
      require(slides || type == "full_attention", "config.json has the unsupported layer type ",
              type);
      require(!slides || window > 0, "config.json has sliding layer_types and no sliding_window");
      windows.push_back(slides ? window : 0);
    }
  }

  /// The older rope_scaling replaces all of rope_parameters, and the top level fills the gaps.
  Json rotary_settings(Json& json) const {
    Json rope{{"rope_theta", json["rope_theta"]},
              {"partial_rotary_factor", json["partial_rotary_factor"]},
              {"original_max_position_embeddings", longest}};
    const Json given = json[json["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling"];
    if (!given.is_null()) rope.update(given);
    if (json.contains("original_max_position_embeddings"))
      rope["original_max_position_embeddings"] = json["original_max_position_embeddings"];
    return rope;
  }

  void read_frequencies(const Json& rope) {
    const std::string type = rope.value("rope_type", rope.value("type", "default"));
    require(type == "default" || type == "llama3", "config.json has the unsupported rope type ",
            type);
    // The last two would give each type of layer a rotation of its own.
    require_values("config.json", rope,
                   {{"partial_rotary_factor", 1},
                    {"full_attention", nullptr},
                    {"sliding_attention", nullptr}});
    const auto number = [&](const char* name) {
      return positive_number(name, rope.value(name, Json()));
    };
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

  /// Decoding is greedy, so sampling and beams do not apply. These settings would still change it.
  void read_generation(const char* file, const Json& json) {
    require_values(file, json,
                   {{"repetition_penalty", 1},
                    {"encoder_repetition_penalty", 1},
                    {"no_repeat_ngram_size", 0},
                    {"encoder_no_repeat_ngram_size", 0},
                    {"min_length", 0},
                    {"min_new_tokens", 0},
                    {"guidance_scale", 1},
                    {"bad_words_ids", nullptr},
                    {"sequence_bias", nullptr},
                    {"suppress_tokens", Json::array()},
                    {"begin_suppress_tokens", Json::array()},
                    {"forced_bos_token_id", nullptr},
                    {"forced_eos_token_id", nullptr},
                    {"exponential_decay_length_penalty", nullptr},
                    {"stop_strings", nullptr},
                    {"watermarking_config", nullptr}});
    for (const Json& token : json.value("eos_token_id", Json())) {  // None, one, or a list.
      require(token.is_number_integer(), file, " has the eos_token_id ", token,
              "; expected a whole number");
      end_tokens.push_back(token);
    }
  }
};

}  // namespace llama
