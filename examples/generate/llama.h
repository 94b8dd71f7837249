// A Llama-family decoder: Eigen for the linear layers, and flashway for prefill and decode.
#pragma once

#include <flashway/eigen.h>
#include <flashway/flashway.h>
#include <flashway/paged_cache.h>

#include <chrono>
#include <string_view>

#include "config.h"

namespace llama {

class Model {
 public:
  explicit Model(const std::filesystem::path& folder,
                 flashway::CacheType cache_type = flashway::CacheType::f32)
      : config(folder) {
    const Config& c = config;
    Checkpoint weights(folder);
    // Tied weights may be stored under either name, and are not tied if they are under both.
    const char* head = "lm_head.weight";
    const char* embedding = "model.embed_tokens.weight";
    if (c.tied_embeddings && !weights.has(embedding) && weights.has(head)) embedding = head;
    embedding_ = weights.take(embedding, {c.vocabulary, c.width});
    if (!c.tied_embeddings || weights.has(head))
      unembedding_ = weights.take(head, {c.vocabulary, c.width});
    for (const Index window : c.windows) {
      const std::size_t number = layers_.size();
      const auto take = [&](const char* name, const std::vector<Index>& shape) {
        return weights.take("model.layers." + std::to_string(number) + "." + name + ".weight",
                            shape);
      };
      layers_.push_back(
          {take("input_layernorm", {c.width}), take("self_attn.q_proj", {c.heads * c.dim, c.width}),
           take("self_attn.k_proj", {c.kv_heads * c.dim, c.width}),
           take("self_attn.v_proj", {c.kv_heads * c.dim, c.width}),
           take("self_attn.o_proj", {c.width, c.heads * c.dim}),
           take("post_attention_layernorm", {c.width}), take("mlp.gate_proj", {c.hidden, c.width}),
           take("mlp.up_proj", {c.hidden, c.width}), take("mlp.down_proj", {c.width, c.hidden}),
           flashway::PagedCache({.kv_heads = c.kv_heads,
                                 .dim = c.dim,
                                 .keys = cache_type,
                                 .values = cache_type,
                                 .window = window})});
      layers_.back().sequence = layers_.back().cache.add_sequence();
    }
    final_norm_ = weights.take("model.norm.weight", {c.width});
    weights.require_all_taken();
  }

  /// Reads tokens that follow those read so far, a prompt or a single one. Returns their states.
  Matrix read(const std::vector<Index>& tokens) {
    for (const Index token : tokens) {
      require(0 <= token && token < config.vocabulary, "token ", token,
              " is outside the vocabulary of ", config.vocabulary);
    }
    const Index first_position = layers_[0].cache.length(layers_[0].sequence);
    require(first_position + std::ssize(tokens) <= config.longest,
            "the text is longer than the model's ", config.longest, " tokens");
    Matrix x = embedding_(tokens, Eigen::seqN(0, config.width));
    const Matrix angles =
        Eigen::VectorXi::LinSpaced(x.rows(), 0, static_cast<int>(x.rows()) - 1)
            .unaryExpr([&](int i) { return static_cast<float>(first_position + i); }) *
        config.frequencies;
    const Rotation rotation{angles.array().cos(), angles.array().sin()};

    for (Layer& layer : layers_) {
      x += linear(attend(layer, normalize(x, layer.attention_norm), rotation), layer.from_heads);
      const Matrix normed = normalize(x, layer.feed_norm);
      const Matrix gate = linear(normed, layer.gate);
      x += linear(gate.array() / (1 + (-gate.array()).exp()) * linear(normed, layer.up).array(),
                  layer.down);
    }
    return x;
  }

  /// For each state, the logits of the next token.
  Matrix logits(const Matrix& states) const {
    Matrix values = linear(normalize(states, final_norm_),
                           unembedding_.size() == 0 ? embedding_ : unembedding_);
    require(values.array().isFinite().all(),
            "the logits are not finite: the model overflows float");
    return values;
  }

  /// Tells this model from any other whose caches would hold other numbers.
  std::uint64_t fingerprint() const {
    std::uint64_t all = 0;
    const auto add = [&](const auto& numbers) {
      const auto bytes =
          std::as_bytes(std::span(numbers.data(), static_cast<std::size_t>(numbers.size())));
      all = all * 31 + std::hash<std::string_view>()(
                           {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
    };
    add(std::array{config.norm_epsilon});
    add(config.windows);
    add(config.frequencies);
    add(embedding_);
    for (const Layer& l : layers_) {
      for (const Matrix* weights : {&l.attention_norm, &l.to_q, &l.to_k, &l.to_v, &l.from_heads,
                                    &l.feed_norm, &l.gate, &l.up, &l.down}) {
        add(*weights);
      }
    }
    return all;
  }

  /// What one layer has read so far.
  std::vector<std::byte> save(Index layer) const {
    const Layer& own = layers_[static_cast<std::size_t>(layer)];
    return own.cache.save(own.sequence);
  }

  /// Returns how many tokens the layer then has.
  Index load(Index layer, std::span<const std::byte> saved) {
    Layer& own = layers_[static_cast<std::size_t>(layer)];
    own.cache.release(std::exchange(own.sequence, own.cache.load(saved)));
    return own.cache.length(own.sequence);
  }

  /// Forgets all but the first `tokens`, or all if a window has freed keys that those need. Returns
  /// how many are left.
  Index go_back_to(Index tokens) {
    const bool can = std::ranges::all_of(layers_, [&](const Layer& layer) {
      const Index first = layer.cache.first_held(layer.sequence);
      return first == 0 || first + layer.cache.config().window - 1 <= tokens;
    });
    for (Layer& layer : layers_) {
      if (can) {
        layer.cache.roll_back(layer.sequence, layer.cache.length(layer.sequence) - tokens);
      } else {
        layer.cache.release(std::exchange(layer.sequence, layer.cache.add_sequence()));
      }
    }
    return can ? tokens : 0;
  }

  const Config config;
  std::chrono::duration<double> attention_time{};  ///< With that of the appends.

 private:
  struct Layer {
    Matrix attention_norm, to_q, to_k, to_v, from_heads, feed_norm, gate, up, down;
    flashway::PagedCache cache;
    Index sequence = 0;
  };

  /// Turns channel i of each head together with channel i + dim / 2.
  struct Rotation {
    Matrix cos, sin;

    Matrix operator()(const Matrix& x) const {
      const Index half = cos.cols();
      Matrix turned(x.rows(), x.cols());
      for (Index head = 0; head < x.cols(); head += 2 * half) {
        const auto first = x.middleCols(head, half);
        const auto second = x.middleCols(head + half, half);
        turned.middleCols(head, half) = first.cwiseProduct(cos) - second.cwiseProduct(sin);
        turned.middleCols(head + half, half) = second.cwiseProduct(cos) + first.cwiseProduct(sin);
      }
      return turned;
    }
  };

  Matrix attend(Layer& layer, const Matrix& x, const Rotation& rotate) {
    using flashway::view;
    const Matrix q = rotate(linear(x, layer.to_q));
    const Matrix k = rotate(linear(x, layer.to_k));
    const Matrix v = linear(x, layer.to_v);
    Matrix out(q.rows(), q.cols());
    const auto start = std::chrono::steady_clock::now();
    layer.cache.append(layer.sequence, view(k, config.kv_heads), view(v, config.kv_heads));
    layer.cache.attend({.q = view(q, config.heads), .sequences = {&layer.sequence, 1}},
                       {view(out, config.heads)}, flashway::Causal{}, {.workspace = &workspace_});
    attention_time += std::chrono::steady_clock::now() - start;
    return out;
  }

  Matrix normalize(const Matrix& x, const Matrix& gains) const {
    const Eigen::VectorXf scales =
        (x.array().square().rowwise().mean() + config.norm_epsilon).rsqrt();
    return scales.asDiagonal() * x * gains.row(0).asDiagonal();
  }

  /// x · weightsᵀ, on flashway's threads.
  static Matrix linear(const Matrix& x, const Matrix& weights) {
    Matrix y(x.rows(), weights.rows());
    const int parts = flashway::default_executor().threads();
    flashway::default_executor().run(parts, [&](int part) {
      const Index first = y.cols() * part / parts;
      const Index count = y.cols() * (part + 1) / parts - first;
      y.middleCols(first, count).noalias() = x * weights.middleRows(first, count).transpose();
    });
    return y;
  }

  Matrix embedding_, final_norm_, unembedding_;
  std::vector<Layer> layers_;
  flashway::Workspace workspace_;
};

}  // namespace llama
