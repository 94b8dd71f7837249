// A small byte-level transformer. `Attention` is DotProductAttention, or a stand-in for a test.
#pragma once

#include <flashway/layer.h>

#include <array>
#include <vector>

#include "corpus.h"
#include "layers.h"

namespace train {

inline constexpr Eigen::Index vocabulary = 256, width = 96, hidden = 256;
inline constexpr Eigen::Index heads = 4, kv_heads = 2, head_size = 64;

/// ALiBi gives the model its sense of order, and needs no restart where a paragraph begins.
inline constexpr std::array<float, heads> slopes{2, 0.7f, 0.25f, 0.05f};

template <class Attention>
struct Block {
  explicit Block(std::mt19937& generator)
      : attention({.heads = heads,
                   .kv_heads = kv_heads,
                   .dim = head_size,
                   .options = {.alibi_slopes = slopes}}),
        to_q(width, heads * head_size, generator),
        to_k(width, kv_heads * head_size, generator),
        to_v(width, kv_heads * head_size, generator),
        from_heads(heads * head_size, width, generator),
        up(width, hidden, generator),
        down(hidden, width, generator) {}

  void forward(Matrix& x, const flashway::LayerStep& step) {
    const Matrix& normed = attention_norm.forward(x);
    x += from_heads.forward(
        attention.forward(to_q.forward(normed), to_k.forward(normed), to_v.forward(normed), step));
    x += down.forward(up.forward(feed_norm.forward(x)).cwiseMax(0));
  }

  void backward(Matrix& d_x) {
    const Matrix d_hidden = (down.input.array() > 0).select(down.backward(d_x), 0);
    d_x += feed_norm.backward(up.backward(d_hidden));
    const auto& d = attention.backward(from_heads.backward(d_x));
    d_x += attention_norm.backward(to_q.backward(d.q) + to_k.backward(d.k) + to_v.backward(d.v));
  }

  Attention attention;
  Linear to_q, to_k, to_v, from_heads, up, down;
  RmsNorm attention_norm, feed_norm;
};

template <class Attention = flashway::DotProductAttention<float>>
class Transformer {
 public:
  explicit Transformer(std::mt19937& generator)
      : embedding_(vocabulary, width, 0.3f, generator),
        blocks_{Block<Attention>(generator), Block<Attention>(generator)},
        to_logits_(width, vocabulary, generator) {}

  /// For each byte, the probabilities of the next.
  Matrix predict(const Batch& batch) {
    const flashway::LayerStep step{
        .batch = batch.rows,
        .mask = flashway::Causal{} & flashway::Segments{.q = batch.segments, .kv = batch.segments}};
    Matrix x = embedding_.value(batch.bytes, Eigen::seqN(0, width));
    for (auto& block : blocks_) block.forward(x, step);
    Matrix logits = to_logits_.forward(norm_.forward(x));
    for (auto row : logits.rowwise()) {
      row = (row.array() - row.maxCoeff()).exp();
      row /= row.sum();
    }
    return logits;
  }

  /// One step of training. Returns the loss before it, in nats a byte.
  float learn(const Batch& batch, float learning_rate) {
    Matrix d_logits = predict(batch);
    const auto count = static_cast<float>(d_logits.rows());
    float loss = 0;
    for (Eigen::Index i = 0; const int next : batch.next_bytes) {
      loss -= std::log(d_logits(i, next)) / count;
      d_logits(i++, next) -= 1;
    }

    Matrix d_x = norm_.backward(to_logits_.backward(d_logits / count));
    for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) block->backward(d_x);
    for (Eigen::Index i = 0; const int byte : batch.bytes)
      embedding_.gradient.row(byte) += d_x.row(i++);

    ++steps_;
    for (Parameter* parameter : {&embedding_, &to_logits_.weights})
      parameter->update(learning_rate, steps_);
    for (auto& b : blocks_) {
      for (Linear* linear : {&b.to_q, &b.to_k, &b.to_v, &b.from_heads, &b.up, &b.down}) {
        linear->weights.update(learning_rate, steps_);
      }
    }
    return loss;
  }

 private:
  Parameter embedding_;
  std::array<Block<Attention>, 2> blocks_;
  RmsNorm norm_;
  Linear to_logits_;
  int steps_ = 0;
};

}  // namespace train
