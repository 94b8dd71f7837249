// Attention as the textbook writes it, with the whole score matrix of a head in memory.
// It shares the kernels' description of a call, and none of their arithmetic or tiles.
#pragma once

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "flashway/kernel/sequences.h"

namespace flashway::detail {

inline float load_float(const std::byte* address, ElementType type) {
  if (type == ElementType::bf16) return load_float(reinterpret_cast<const bf16*>(address));
  if (type == ElementType::f16) return load_float(reinterpret_cast<const f16*>(address));
  return load_float(reinterpret_cast<const float*>(address));
}

inline void store_float(float value, std::byte* address, ElementType type) {
  if (type == ElementType::bf16) return store_float(value, reinterpret_cast<bf16*>(address));
  if (type == ElementType::f16) return store_float(value, reinterpret_cast<f16*>(address));
  store_float(value, reinterpret_cast<float*>(address));
}

inline float round_to(ElementType type, double value) {
  alignas(float) std::byte rounded[sizeof(float)];
  store_float(static_cast<float>(value), rounded, type);
  return load_float(rounded, type);
}

/// A contiguous tensor of doubles, which starts as zeros.
struct Doubles {
  std::array<Index, 4> sizes{};
  std::vector<double> values{};

  Doubles() = default;
  explicit Doubles(const std::array<Index, 4>& shape)
      : sizes(shape), values(to_size(shape[0] * shape[1] * shape[2] * shape[3])) {}

  /// An axis of size 1 broadcasts.
  double& operator()(Index a, Index b, Index c, Index d) {
    const std::array<Index, 4> at{a, b, c, d};
    Index flat = 0;
    for (std::size_t axis = 0; axis < 4; ++axis) {
      flat = flat * sizes[axis] + (sizes[axis] == 1 ? 0 : at[axis]);
    }
    return values[to_size(flat)];
  }
};

struct NaiveResults {
  Doubles out, lse;
  Doubles d_q, d_k, d_v, d_bias, d_sinks;
};

/// Computes in `Scalar`. With a `narrow` type, it also rounds operands, logits, weights and results
/// to that type, as a plain implementation in it would.
template <class Scalar>
class NaiveAttention {
 public:
  /// `d` is null for forward alone.
  NaiveAttention(const Call& call, const GradientCall* d, const TileOracle& mask,
                 std::optional<ElementType> narrow = {})
      : call_(call), d_(d), mask_(mask), narrow_(narrow) {}

  NaiveResults run() && {
    const Axes& q = call_.q.shape;
    results_.out = Doubles({q.batch, q.seq, q.heads, call_.v_dim()});
    results_.lse = Doubles({q.batch, q.heads, q.seq, 1});
    if (d_ != nullptr) {
      results_.d_q = Doubles(as_array(q));
      results_.d_k = Doubles(as_array(call_.k.shape));
      results_.d_v = Doubles(as_array(call_.v.shape));
      results_.d_bias = Doubles(as_array(call_.bias.shape));
      results_.d_sinks = Doubles({call_.sinks.logits.size(), 1, 1, 1});
    }
    for (Index head = 0; !is_empty(q) && head < q.heads; ++head) {
      const double of_sinks = softmax(Row(0), Flags(1, 0), head).lse;
      for (Index row = 0; row < q.batch * q.seq; ++row) {
        results_.lse(row / q.seq, head, row % q.seq, 0) = of_sinks;
      }
      for (Index number = 0; number < call_.sequences(); ++number) {
        attend(sequence_at(call_, number), head);
      }
    }
    for (Doubles* tensor : {&results_.out, &results_.lse, &results_.d_q, &results_.d_k,
                            &results_.d_v, &results_.d_bias, &results_.d_sinks}) {
      for (double& value : tensor->values) value = narrow_ ? round_to(*narrow_, value) : value;
    }
    return std::move(results_);
  }

 private:
  using Matrix = Eigen::Matrix<Scalar, Eigen::Dynamic, Eigen::Dynamic>;
  using Row = Eigen::Matrix<Scalar, 1, Eigen::Dynamic>;
  using Flags = Eigen::Array<bool, Eigen::Dynamic, Eigen::Dynamic>;

  /// One head of one sequence. Matrices of pairs are [query, key].
  struct Head {
    Sequence sequence;
    Index head;
    Matrix q{}, k{}, v{};
    Flags visible{};
    Matrix cap_slope{}, weights{}, sink_weights{}, dropout{};
  };

  struct RowSoftmax {
    Row weights;
    Row sink_weights;
    double lse;
  };

  Scalar rounded(Scalar value) const {
    return narrow_ ? static_cast<Scalar>(round_to(*narrow_, static_cast<double>(value))) : value;
  }
  Matrix rounded(Matrix matrix) const {
    for (Index i = 0; narrow_ && i < matrix.size(); ++i) matrix(i) = rounded(matrix(i));
    return matrix;
  }

  Scalar scale() const {
    return call_.options.scale ? static_cast<Scalar>(*call_.options.scale)
                               : 1 / std::sqrt(static_cast<Scalar>(call_.dim()));
  }

  Matrix load(const Tensor& tensor, const Sequence& sequence, const Tokens& tokens, Index head,
              bool paged = false) const {
    Matrix matrix(tokens.count, tensor.shape.dim);
    for (Index i = 0; i < tokens.count; ++i) {
      Index batch = sequence.batch;
      Index token = tokens.index + i;
      if (paged) {
        batch = page_at(call_, sequence, page_slot(call_, sequence, token) / tensor.shape.seq);
        token = page_slot(call_, sequence, token) % tensor.shape.seq;
      }
      for (Index c = 0; c < matrix.cols(); ++c) {
        matrix(i, c) = load_float(tensor.address(batch, token, head, c), tensor.type);
      }
    }
    return rounded(matrix);
  }

  static void add(const Matrix& matrix, Index batch, const Tokens& tokens, Index head,
                  Doubles& to) {
    for (Index i = 0; i < matrix.rows(); ++i) {
      for (Index c = 0; c < matrix.cols(); ++c)
        to(batch, tokens.index + i, head, c) += matrix(i, c);
    }
  }

  /// weights · terms over the visible pairs alone, so that a hidden NaN stays out.
  static Matrix visible_product(const Matrix& weights, const Flags& visible, const Matrix& terms) {
    if (terms.allFinite()) return weights * terms;
    Matrix product = Matrix::Zero(weights.rows(), terms.cols());
    for (Index i = 0; i < weights.rows(); ++i) {
      for (Index j = 0; j < weights.cols(); ++j) {
        if (visible(i, j)) product.row(i) += weights(i, j) * terms.row(j);
      }
    }
    return product;
  }

  /// Turns q · k into the pair's logit, and notes its visibility, cap slope and dropout factor.
  Scalar logit(Head& h, Index i, Index j, Scalar product) const {
    const Options& options = call_.options;
    const Tokens query = h.sequence.queries.slice(i, 1);
    const Tokens key = h.sequence.keys.slice(j, 1);
    std::uint64_t word = 0;
    mask_.fill({h.sequence.batch, h.sequence.number, h.head, query, key}, KeyBits(&word, 1));
    const float bias =
        call_.bias.given()
            ? load_float(call_.bias.address(h.sequence.batch, h.head, query.index, key.index),
                         call_.bias.type)
            : 0.0f;
    h.visible(i, j) = (word & 1) != 0 && !(bias <= hiding_bias(call_.bias.type));
    const bool kept =
        options.dropout.rate == 0 ||
        options.dropout.keeps(h.sequence.number, h.head, query.position, key.position);
    h.dropout(i, j) = kept ? 1 / (1 - Scalar{options.dropout.rate}) : 0;

    const auto bias_if = [&](BiasOrder order) { return options.bias_order == order ? bias : 0.0f; };
    Scalar z =
        scale() * (product + bias_if(BiasOrder::before_scale)) + bias_if(BiasOrder::before_cap);
    const Scalar ratio = options.soft_cap > 0 ? std::tanh(z / options.soft_cap) : 0;
    h.cap_slope(i, j) = 1 - ratio * ratio;
    if (options.soft_cap > 0) z = options.soft_cap * ratio;
    z += bias_if(BiasOrder::after_cap);
    if (!options.alibi_slopes.empty()) {
      z -= options.alibi_slopes[h.head] *
           static_cast<Scalar>(std::abs(query.position - key.position));
    }
    return rounded(z);
  }

  RowSoftmax softmax(const Row& logits, const Flags& visible, Index head) const {
    const Span<const float> sinks = call_.sinks_of(head);
    Scalar max = std::numeric_limits<Scalar>::lowest();
    for (Index j = 0; j < logits.size(); ++j) max = visible(j) ? std::max(max, logits(j)) : max;
    for (const float sink : sinks) max = std::max<Scalar>(max, sink);

    RowSoftmax row{Row::Zero(logits.size()), Row::Zero(sinks.size()),
                   -std::numeric_limits<double>::infinity()};
    for (Index j = 0; j < logits.size(); ++j)
      row.weights(j) = visible(j) ? std::exp(logits(j) - max) : 0;
    for (Index n = 0; n < sinks.size(); ++n) row.sink_weights(n) = std::exp(sinks[n] - max);
    const Scalar sum = row.weights.sum() + row.sink_weights.sum();
    if (sum == 0 && !visible.any()) return row;
    for (Index j = 0; j < logits.size(); ++j)
      row.weights(j) = visible(j) ? row.weights(j) / sum : 0;
    row.sink_weights /= sum;
    row.lse = static_cast<double>(max + std::log(sum));
    return row;
  }

  void attend(const Sequence& sequence, Index head) {
    const Index queries = sequence.queries.count;
    const Index keys = sequence.keys.count;
    if (queries == 0) return;
    Head h{sequence, head};
    h.q = load(call_.q, sequence, sequence.queries, head);
    h.k = load(call_.k, sequence, sequence.keys, head / call_.group(), call_.paged());
    h.v = load(call_.v, sequence, sequence.keys, head / call_.group(), call_.paged());
    h.visible.resize(queries, keys);
    h.cap_slope = h.dropout = h.weights = h.q * h.k.transpose();
    h.sink_weights.resize(queries, call_.sinks_of(head).size());
    for (Index i = 0; i < queries; ++i) {
      Row logits = h.weights.row(i);
      for (Index j = 0; j < keys; ++j) logits(j) = logit(h, i, j, logits(j));
      const RowSoftmax row = softmax(logits, h.visible.row(i), head);
      h.weights.row(i) = row.weights;
      h.sink_weights.row(i) = row.sink_weights;
      results_.lse(sequence.batch, head, sequence.queries.index + i, 0) = row.lse;
    }
    h.weights = rounded(h.weights);
    const Matrix dropped = h.weights.cwiseProduct(h.dropout);
    add(visible_product(dropped, h.visible, h.v), sequence.batch, sequence.queries, head,
        results_.out);
    if (d_ != nullptr) differentiate(h, dropped);
  }

  void differentiate(const Head& h, const Matrix& dropped) {
    const Sequence& sequence = h.sequence;
    const Matrix d_out = load(d_->out, sequence, sequence.queries, h.head);
    const Matrix d_weights = rounded(Matrix(d_out * h.v.transpose())).cwiseProduct(h.dropout);
    const BiasOrder order = call_.options.bias_order;
    const Index first_sink = call_.sinks_of(h.head).data() - call_.sinks.logits.data();

    Matrix d_products = Matrix::Zero(h.weights.rows(), h.weights.cols());
    for (Index i = 0; i < d_products.rows(); ++i) {
      const Index token = sequence.queries.index + i;
      Scalar delta = d_->lse.empty() ? 0 : -d_->lse[call_.row_index(sequence.batch, h.head, token)];
      for (Index j = 0; j < d_products.cols(); ++j) {
        if (h.visible(i, j)) delta += h.weights(i, j) * d_weights(i, j);
      }
      for (Index j = 0; j < d_products.cols(); ++j) {
        if (!h.visible(i, j)) continue;
        const Scalar d_logit = rounded(h.weights(i, j) * (d_weights(i, j) - delta));
        const Scalar d_uncapped = d_logit * h.cap_slope(i, j);
        d_products(i, j) = scale() * d_uncapped;
        if (!call_.bias.given()) continue;
        results_.d_bias(sequence.batch, h.head, token, sequence.keys.index + j) +=
            order == BiasOrder::after_cap
                ? d_logit
                : (order == BiasOrder::before_cap ? d_uncapped : d_products(i, j));
      }
      for (Index n = 0; n < h.sink_weights.cols(); ++n) {
        results_.d_sinks(first_sink + n, 0, 0, 0) -= h.sink_weights(i, n) * delta;
      }
    }

    const Index kv_head = h.head / call_.group();
    const Flags seen_by = h.visible.transpose();
    add(visible_product(d_products, h.visible, h.k), sequence.batch, sequence.queries, h.head,
        results_.d_q);
    add(visible_product(d_products.transpose(), seen_by, h.q), sequence.batch, sequence.keys,
        kv_head, results_.d_k);
    add(visible_product(dropped.transpose(), seen_by, d_out), sequence.batch, sequence.keys,
        kv_head, results_.d_v);
  }

  const Call& call_;
  const GradientCall* d_;
  const TileOracle& mask_;
  std::optional<ElementType> narrow_;
  NaiveResults results_;
};

}  // namespace flashway::detail
