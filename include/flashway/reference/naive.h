// Attention as the textbook writes it, in double, with the whole score matrix of a head in memory.
// It shares the kernels' description of a call, and none of their arithmetic or tiles.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "flashway/detail/sequences.h"
#include "flashway/reference/eigen_core.h"
#include "flashway/reference/entry.h"
#include "flashway/reference/tensors.h"

namespace flashway::detail {

using Numbers = Eigen::ArrayXXd;
using Flags = Eigen::Array<bool, Eigen::Dynamic, Eigen::Dynamic>;

inline Numbers product(const Numbers& a, const Numbers& b) { return a.matrix() * b.matrix(); }

/// With 0 in place of each NaN and infinity.
inline Numbers finite_part(Numbers numbers) {
  for (Index i = 0; i < numbers.size(); ++i) {
    if (!hwy::ScalarIsFinite(numbers(i))) numbers(i) = 0;
  }
  return numbers;
}

/// Every step of one head of one sequence. Arrays of pairs are [query, key].
struct NaiveHead {
  Sequence sequence;
  Index head = 0;
  Index kv_head = 0;
  double scale = 0;
  Numbers q{}, k{}, v{};
  Numbers products_with_centres{};  ///< Empty unless the checker has taken centres off `k`.
  Flags visible{};
  Numbers logits{}, cap_derivative{};
  Numbers before_score{},
      score_derivative{};  ///< The score function's argument and its derivative there.
  Numbers added_terms{};   ///< The sizes of the bias and of ALiBi's term, as they reach the logit.
  Numbers weights{}, sink_weights{}, dropout{}, lse{}, out{};
  Numbers d_out{}, d_weights{}, delta{}, d_logits{};  ///< Empty for forward alone.

  /// The derivative of each logit by its scaled product.
  Numbers derivative() const { return cap_derivative * score_derivative; }

  /// The derivative of each logit by its bias.
  Numbers derivative_by_bias(BiasOrder order) const {
    if (order == BiasOrder::after_cap) return score_derivative;
    return derivative() * (order == BiasOrder::before_scale ? scale : 1);
  }
};

/// Where the bias of query i and key j of a sequence lies along its last axis.
inline Index bias_column(const Call& call, const Sequence& sequence, Index i, Index j) {
  if (!call.bias_before) return sequence.keys.index + j;
  const Index distance = (sequence.keys.position + j) - (sequence.queries.position + i);
  return std::clamp<Index>(distance + *call.bias_before, 0, call.bias.shape.keys - 1);
}

struct Scored {
  double value;
  double derivative;
};

/// What the call's score function, if it has one, makes of a pair's logit.
inline Scored score_of(const Call& call, const NaiveHead& h, Index i, Index j, double logit) {
  if (call.options.score == nullptr) return {logit, 1};
  auto value = static_cast<float>(logit);
  if (value == -std::numeric_limits<float>::infinity())
    value = std::numeric_limits<float>::quiet_NaN();
  float derivative = 1;
  Access::state(*call.options.score)
      .loop->apply({&value, &derivative, 1, h.sequence.number, h.head,
                    h.sequence.queries.slice(i, 1), h.sequence.keys.slice(j, 1)},
                   /*vector_lanes=*/1);
  return {value, derivative};
}

/// A number for each element of each result of a call. Heads add their parts to it.
class NaiveResults {
 public:
  Doubles out, lse, weights;
  Doubles d_q, d_k, d_v, d_bias, d_sinks;

  NaiveResults(const Call& call, const Extras& extras) : call_(&call) {
    const Axes& q = call.q.shape;
    out = Doubles({q.batch, q.seq, q.heads, call.v_dim()});
    lse = Doubles({q.batch, q.heads, q.seq, 1});
    if (extras.weights != nullptr) weights = Doubles(as_array(extras.weights->shape));
    if (extras.d == nullptr) return;
    d_q = Doubles(as_array(q));
    d_k = Doubles(as_array(call.k.shape));
    d_v = Doubles(as_array(call.v.shape));
    d_bias = Doubles(as_array(call.bias.shape));
    d_sinks = Doubles({call.sinks.logits.size(), 1, 1, 1});
  }

  /// Adds a head's part to one of the members.
  void add(Doubles NaiveResults::* result, const NaiveHead& h, const Numbers& part) {
    const Index batch = h.sequence.batch;
    const Index query = h.sequence.queries.index;
    const Index key = h.sequence.keys.index;
    const Index sink = call_->sinks_of(h.head).data() - call_->sinks.logits.data();
    Doubles& to = this->*result;
    for (Index i = 0; i < part.rows() && !to.values.empty(); ++i) {
      for (Index j = 0; j < part.cols(); ++j) {
        if (&to == &out || &to == &d_q) to(batch, query + i, h.head, j) += part(i, j);
        if (&to == &d_k || &to == &d_v) to(batch, key + i, h.kv_head, j) += part(i, j);
        if (&to == &lse || &to == &weights) to(batch, h.head, query + i, key + j) += part(i, j);
        if (&to == &d_bias)
          to(batch, h.head, query + i, bias_column(*call_, h.sequence, i, j)) += part(i, j);
        if (&to == &d_sinks) to(sink + j, 0, 0, 0) += part(i, j);
      }
    }
  }

 private:
  const Call* call_;
};

/// Calls visit(name, tensor, its member of NaiveResults) for each result that a call asks for.
template <class Visit>
void for_each_result(const Call& call, const Extras& extras, const NaiveResults& shapes,
                     const Visit& visit) {
  const auto if_given = [&](const char* name, const auto& tensor, Doubles NaiveResults::* result) {
    if (tensor.given()) visit(name, tensor, result);
  };
  const GradientCall* const d = extras.d;
  if (extras.weights != nullptr)
    return if_given("weights", *extras.weights, &NaiveResults::weights);
  if (d == nullptr) {
    if_given("out", call.out, &NaiveResults::out);
    if_given("lse", as_tensor(call.lse, shapes.lse.sizes), &NaiveResults::lse);
    return;
  }
  if_given("dQ", d->q, &NaiveResults::d_q);
  if_given("dK", d->k, &NaiveResults::d_k);
  if_given("dV", d->v, &NaiveResults::d_v);
  if_given("dBias", d->bias, &NaiveResults::d_bias);
  if_given("dSinks", as_tensor(d->sinks, shapes.d_sinks.sizes), &NaiveResults::d_sinks);
}

class NaiveAttention {
 public:
  NaiveAttention(const Call& call, const Extras& extras, const ErasedMask& mask)
      : call_(call), d_(extras.d), mask_(mask), results_(call, extras) {}

  /// `prepare` may change a head's Q, K, V and dO before they are used, and `observe` sees it done.
  NaiveResults run(const std::function<void(NaiveHead&)>& prepare = {},
                   const std::function<void(const NaiveHead&)>& observe = {}) && {
    if (is_empty(call_.q.shape)) return std::move(results_);
    for (const Sequence& sequence : sequences_and_padding()) {
      for (Index head = 0; sequence.queries.count > 0 && head < call_.heads(); ++head) {
        NaiveHead h = begin(sequence, head);
        if (prepare) prepare(h);
        attend(h);
        if (d_ != nullptr) differentiate(h);
        if (observe) observe(h);
      }
    }
    return std::move(results_);
  }

 private:
  /// The queries before and after each sequence are a sequence without keys.
  std::vector<Sequence> sequences_and_padding() const {
    std::vector<Sequence> all;
    for (Index batch = 0; batch < call_.q.shape.batch; ++batch) {
      Index covered = 0;
      const auto pad_up_to = [&](Index end) {
        all.push_back({.batch = batch, .queries = {covered, 0, end - covered}});
      };
      const Index end = call_.lengths.packed ? call_.sequences() : batch + 1;
      for (Index number = batch; number < end; ++number) {
        const Sequence sequence = sequence_at(call_, number);
        pad_up_to(sequence.queries.index);
        all.push_back(sequence);
        covered = sequence.queries.index + sequence.queries.count;
      }
      pad_up_to(call_.q.shape.seq);
    }
    return all;
  }

  NaiveHead begin(const Sequence& sequence, Index head) const {
    const auto dim = static_cast<double>(call_.dim());
    NaiveHead h{sequence, head, head / call_.group(),
                call_.options.scale ? double{*call_.options.scale} : 1 / std::sqrt(dim)};
    const Index queries = sequence.queries.count;
    h.visible.resize(queries, sequence.keys.count);
    for (Numbers* pairs : {&h.logits, &h.cap_derivative, &h.before_score, &h.score_derivative,
                           &h.added_terms, &h.weights, &h.dropout}) {
      pairs->setZero(queries, sequence.keys.count);
    }
    h.sink_weights.setZero(queries, call_.sinks_of(head).size());
    h.lse.resize(queries, 1);
    h.q = load(call_.q, sequence, sequence.queries, head);
    h.k = load(call_.k, sequence, sequence.keys, h.kv_head, call_.paged());
    h.v = load(call_.v, sequence, sequence.keys, h.kv_head, call_.paged());
    if (d_ != nullptr) h.d_out = load(d_->out, sequence, sequence.queries, head);
    return h;
  }

  Numbers load(const Tensor& tensor, const Sequence& sequence, const Tokens& tokens, Index head,
               bool paged = false) const {
    Numbers rows = Numbers::Zero(tokens.count, tensor.shape.dim);
    for (Index i = 0; i < tokens.count; ++i) {
      Index batch = sequence.batch;
      Index token = tokens.index + i;
      if (paged) {
        batch = page_at(call_, sequence, page_slot(call_, sequence, token) / tensor.shape.seq);
        token = page_slot(call_, sequence, token) % tensor.shape.seq;
        // No query sees such a key, but the kernels may centre others by the one that they read.
        if (!is_page(call_, batch)) batch = 0;
        if (!is_page(call_, batch)) continue;
      }
      for (Index c = 0; c < rows.cols(); ++c) {
        rows(i, c) = tensor.load(batch, token, head, c);
      }
    }
    return rows;
  }

  /// weights · terms over the visible pairs alone, so that a hidden NaN stays out.
  static Numbers visible_product(const Numbers& weights, const Flags& visible,
                                 const Numbers& terms) {
    Numbers sums = product(visible.select(weights, 0), finite_part(terms));
    for (Index c = 0; c < terms.cols(); ++c) {
      for (Index j = 0; j < terms.rows(); ++j) {
        if (hwy::ScalarIsFinite(terms(j, c))) continue;
        sums.col(c) += visible.col(j).select(weights.col(j) * terms(j, c), 0);
      }
    }
    return sums;
  }

  /// Turns q · k into the pair's logit, and notes its visibility and its dropout factor.
  void score(NaiveHead& h, Index i, Index j, double x) const {
    const Options& options = call_.options;
    const Tokens query = h.sequence.queries.slice(i, 1);
    const Tokens key = h.sequence.keys.slice(j, 1);
    std::uint64_t word = 0;
    mask_.fill({h.sequence.batch, h.sequence.number, h.head, query, key}, KeyBits(&word, 1));
    float bias = call_.bias.given() ? call_.bias.load(h.sequence.batch, h.head, query.index,
                                                      bias_column(call_, h.sequence, i, j))
                                    : 0.0f;
    if (!call_.bias_factors().empty()) bias *= call_.bias_factors()[h.head];
    h.visible(i, j) = (word & 1) != 0 && !(bias <= call_.hiding_bias());
    if (!h.visible(i, j)) return;
    const bool kept =
        options.dropout.rate == 0 ||
        options.dropout.keeps(h.sequence.number, h.head, query.position, key.position);
    h.dropout(i, j) = kept ? 1 / (1 - double{options.dropout.rate}) : 0;

    const auto bias_if = [&](BiasOrder order) { return options.bias_order == order ? bias : 0.0; };
    const double early =
        h.scale * bias_if(BiasOrder::before_scale) + bias_if(BiasOrder::before_cap);
    const double late = bias_if(BiasOrder::after_cap);
    const double alibi = call_.alibi_slope(h.sequence.number, h.head) *
                         static_cast<double>(std::abs(query.position - key.position));
    double z = h.scale * x + early;
    const double ratio = options.soft_cap > 0 ? std::tanh(z / options.soft_cap) : 0;
    if (options.soft_cap > 0) z = options.soft_cap * ratio;
    h.before_score(i, j) = z + late - alibi;
    const Scored scored = score_of(call_, h, i, j, h.before_score(i, j));
    h.logits(i, j) = scored.value;
    h.score_derivative(i, j) = scored.derivative;
    h.cap_derivative(i, j) = 1 - ratio * ratio;
    h.added_terms(i, j) =
        std::abs(early) * h.cap_derivative(i, j) + std::abs(late) + std::abs(alibi);
  }

  void softmax(NaiveHead& h, Index i) const {
    const Span<const float> sinks = call_.sinks_of(h.head);
    double max = std::numeric_limits<double>::lowest();
    for (Index j = 0; j < h.logits.cols(); ++j) {
      if (h.visible(i, j)) max = std::max(max, h.logits(i, j));
    }
    for (const float sink : sinks) max = std::max<double>(max, sink);

    for (Index j = 0; j < h.logits.cols(); ++j) {
      if (h.visible(i, j)) h.weights(i, j) = std::exp(h.logits(i, j) - max);
    }
    for (Index n = 0; n < sinks.size(); ++n) h.sink_weights(i, n) = std::exp(sinks[n] - max);
    const double sum = h.weights.row(i).sum() + h.sink_weights.row(i).sum();
    h.lse(i) = -std::numeric_limits<double>::infinity();
    if (sum == 0 && (call_.options.score != nullptr || !h.visible.row(i).any())) return;
    h.weights.row(i) = h.visible.row(i).select(h.weights.row(i) / sum, 0);
    h.sink_weights.row(i) /= sum;
    h.lse(i) = max + std::log(sum);
  }

  void attend(NaiveHead& h) {
    const Sequence& sequence = h.sequence;
    Numbers products = product(h.q, h.k.transpose());
    if (h.products_with_centres.size() > 0) products += h.products_with_centres;
    for (Index i = 0; i < products.rows(); ++i) {
      for (Index j = 0; j < products.cols(); ++j) score(h, i, j, products(i, j));
      softmax(h, i);
      results_.lse(sequence.batch, h.head, sequence.queries.index + i, 0) = h.lse(i);
    }
    h.out = visible_product(h.weights * h.dropout, h.visible, h.v);
    results_.add(&NaiveResults::out, h, h.out);
    results_.add(&NaiveResults::weights, h, h.weights);
  }

  void differentiate(NaiveHead& h) {
    const Sequence& sequence = h.sequence;
    h.d_weights = h.visible.select(product(h.d_out, h.v.transpose()) * h.dropout, 0);
    h.delta = (h.weights * h.d_weights).rowwise().sum();
    for (Index i = 0; i < h.delta.size() && !d_->lse.empty(); ++i) {
      h.delta(i) -= d_->lse[call_.row_index(sequence.batch, h.head, sequence.queries.index + i)];
    }
    h.d_logits = h.visible.select(h.weights * (h.d_weights.colwise() - h.delta.col(0)), 0);

    const Numbers d_products = h.d_logits * h.derivative() * h.scale;
    const Flags seen_by = h.visible.transpose();
    results_.add(&NaiveResults::d_q, h, visible_product(d_products, h.visible, h.k));
    results_.add(&NaiveResults::d_k, h, visible_product(d_products.transpose(), seen_by, h.q));
    results_.add(&NaiveResults::d_v, h,
                 visible_product((h.weights * h.dropout).transpose(), seen_by, h.d_out));
    results_.add(&NaiveResults::d_bias, h,
                 h.d_logits * h.derivative_by_bias(call_.options.bias_order));
    results_.add(&NaiveResults::d_sinks, h, -(h.sink_weights.colwise() * h.delta.col(0)));
  }

  const Call& call_;
  const GradientCall* d_;
  const ErasedMask& mask_;
  NaiveResults results_;
};

}  // namespace flashway::detail
