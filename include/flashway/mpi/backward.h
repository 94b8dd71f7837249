// Ring attention's backward. All sums stay in float until every step has succeeded.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#include "flashway/mpi/forward.h"

namespace flashway::detail {

/// A chunk's part of a [batch, heads, tokens] list such as lse; nothing if the list is empty.
inline std::vector<float> rows_of(Span<const float> list, const Axes& shape,
                                  const mpi::Chunk& chunk) {
  std::vector<float> part;
  for (Index at = chunk.local; at < list.size(); at += shape.seq) {
    part.insert(part.end(), &list[at], &list[at] + chunk.count);
  }
  return part;
}

inline void add_to(const Tensor& terms, const Tensor& sums) { run_copy(terms, sums, /*add=*/true); }

/// `values` as a contiguous table like this one, which may be left out.
inline PairTensor table_in(const PairTensor& like, std::vector<float>& values) {
  if (!like.given()) return {};
  return erase(bhqk(values.data(), like.shape.batch, like.shape.heads, 1, like.shape.keys));
}

/// A table as a tensor of tokens, which run_copy() takes.
inline Tensor as_tokens(const PairTensor& table) {
  const auto axes = [](const PairAxes& of) {
    return Axes{of.batch, of.heads, of.queries, of.keys};
  };
  return {table.data, table.type, axes(table.shape), axes(table.strides)};
}

/// See GradientCall::Part. Both tensors are float, with adjacent channels.
inline void correct_d_queries(const Tensor& d_q, const Tensor& weighted_keys,
                              Span<const float> delta_errors, Span<const float> d_lse) {
  const Axes& shape = d_q.shape;
  for (Index row = 0; row < delta_errors.size(); ++row) {
    const float error = delta_errors[row] - (d_lse.empty() ? 0 : d_lse[row]);
    if (!hwy::ScalarIsFinite(error)) continue;
    const auto row_of = [&](const Tensor& tensor) {
      return reinterpret_cast<float*>(tensor.address(row / shape.seq / shape.heads, row % shape.seq,
                                                     row / shape.seq % shape.heads));
    };
    float* const target = row_of(d_q);
    const float* const keys = row_of(weighted_keys);
    for (Index c = 0; c < shape.dim; ++c) target[c] -= error * keys[c];
  }
}

/// dK and dV follow their keys round the ring, a step behind, and each rank adds its part.
class RingBackward {
 public:
  RingBackward(Ring& ring, const Call& local, const GradientCall& d, const MaskFactory& make_mask)
      : ring_(ring),
        local_(local),
        d_(d),
        tokens_(local.q.shape.seq),
        corrects_d_q_(d.q.given() && local.out.type != ElementType::f32) {
    ring.begin(
        make_mask, [&] { prepare(); },
        1 + 2 * Index{d.k.given()} + 4 * Index{d.v.given()} + 8 * Index{d.sinks.empty()} +
            16 * Index{d.bias.given()});
  }

  void run() {
    float coarse_rows = std::ranges::any_of(local_.lse, is_coarse) ? 1 : 0;
    ring_.link.sum({&coarse_rows, 1});
    if (coarse_rows > 0) recompute_lse_and_delta();

    for (int step = 0; step < ring_.link.ranks(); ++step) {
      ring_.step(step, [&](const Call& call, std::size_t own, const mpi::Chunk& keys, bool first) {
        add_gradients(call, own, keys, ring_.tokens(step), first);
      });
      ring_.link.finish(Link::gradients);
      std::swap(d_kv_, d_kv_sent_);
      ring_.link.start(Link::gradients, d_kv_sent_.bytes(ring_.tokens(step)),
                       d_kv_.bytes(ring_.tokens(step + 1)));
    }
    ring_.link.finish(Link::gradients);  // The last hop brings them home.
    ring_.link.share_failure();
    ring_.link.sum(d_sinks_);
    ring_.link.sum(d_table_);

    run_copy(as_tokens(table_in(d_.bias, d_table_)), as_tokens(d_.bias));
    std::copy(d_sinks_.begin(), d_sinks_.end(), d_.sinks.begin());
    if (corrects_d_q_) {
      correct_d_queries(d_q_.tensor(0, tokens_), d_q_.tensor(1, tokens_), d_logit_sums_, d_.lse);
    }
    run_copy(d_q_.tensor(0, tokens_), d_.q);
    run_copy(d_kv_.tensor(0, tokens_), d_.k);
    run_copy(d_kv_.tensor(1, tokens_), d_.v);
  }

 private:
  void prepare() {
    validate_backward(local_, d_);
    const Axes mean_keys = corrects_d_q_ ? d_.q.shape : Axes();
    d_q_ = {ElementType::f32, tokens_, d_.q.shape, mean_keys};
    d_q_part_ = {ElementType::f32, ring_.longest_chunk(), d_.q.shape, mean_keys};
    for (Parcel* parcel : {&d_kv_, &d_kv_sent_}) {
      *parcel = {ElementType::f32, ring_.most_tokens(), d_.k.shape, d_.v.shape};
    }
    d_kv_part_ = {ElementType::f32, ring_.longest_chunk(), d_.k.shape, d_.v.shape};
    d_lse_.assign(d_.lse.begin(), d_.lse.end());
    d_logit_sums_.resize(to_size(local_.lse.size()));
    d_logit_sums_part_ = d_logit_sums_;
    d_sinks_.resize(to_size(d_.sinks.size()));
    d_sinks_part_ = d_sinks_;
    d_table_.resize(to_size(d_.bias.shape.batch * d_.bias.shape.heads * d_.bias.shape.keys));
    d_table_part_ = d_table_;
  }

  /// Two more rounds, for what one process takes from the keys again where lse is coarse. The first
  /// finds what lse lost in its rounding, and the second how far each row's dS is from its true
  /// sum.
  void recompute_lse_and_delta() {
    ring_.link.attempt([&] {
      forward_ = std::make_unique<RingForward>(ring_, local_.out.shape);
      d_lse_.resize(d_logit_sums_.size());
    });
    ring_.link.share_failure();
    forward_->run();
    for (int step = 0; step < ring_.link.ranks(); ++step) {
      ring_.step(
          step, [&](const Call& call, std::size_t own, const mpi::Chunk& /*keys*/, bool /*first*/) {
            meet(call, own, {.part = GradientCall::Part{d_logit_sums_part_}});
          });
    }
    ring_.link.share_failure();
    // Δ = dO · O - d_lse, so the kernels can take the correction of Δ as a change of d_lse.
    for (std::size_t row = 0; row < d_lse_.size(); ++row) {
      const float error = std::exchange(d_logit_sums_[row], 0) - d_lse_[row];
      if (hwy::ScalarIsFinite(error)) d_lse_[row] -= error;
    }
  }

  /// Runs backward on one meeting, for the gradients in `these`.
  void meet(Call call, std::size_t own, GradientCall these) {
    const mpi::Chunk& queries = ring_.chunks(0)[own];
    std::vector<float> lse = rows_of(local_.lse, local_.q.shape, queries);
    const std::vector<float> d_lse = rows_of(d_lse_, local_.q.shape, queries);
    const PartialResult exact = forward_ ? forward_->result_of(own) : PartialResult{{}, lse};
    call.out = slice(local_.out, queries);
    call.lse = exact.lse;
    ring_.key_shard.lse_remainders = exact.lse_remainders;
    these.out = slice(d_.out, queries);
    these.lse = d_lse;
    run_backward(call, these, ring_.mask());
    if (!these.part || these.part->delta_errors.empty()) return;
    for (Index row = 0; row < std::ssize(lse); ++row) {
      d_logit_sums_[to_size(row / queries.count * tokens_ + queries.local + row % queries.count)] +=
          d_logit_sums_part_[to_size(row)];
    }
  }

  void add_gradients(const Call& call, std::size_t own, const mpi::Chunk& keys, Index shard_tokens,
                     bool first) {
    const mpi::Chunk& queries = ring_.chunks(0)[own];
    const GradientCall::Part part =
        corrects_d_q_ ? GradientCall::Part{d_logit_sums_part_, d_q_part_.tensor(1, queries.count)}
                      : GradientCall::Part{};
    const GradientCall these{.q = d_.q.given() ? d_q_part_.tensor(0, queries.count) : Tensor(),
                             .k = d_.k.given() ? d_kv_part_.tensor(0, keys.count) : Tensor(),
                             .v = d_.v.given() ? d_kv_part_.tensor(1, keys.count) : Tensor(),
                             .bias = table_in(d_.bias, d_table_part_),
                             .sinks = first ? Span<float>(d_sinks_part_) : Span<float>(),
                             .part = part};
    meet(call, own, these);

    add_to(these.q, slice(d_q_.tensor(0, tokens_), queries));
    add_to(part.weighted_keys, slice(d_q_.tensor(1, tokens_), queries));
    std::transform(these.sinks.begin(), these.sinks.end(), d_sinks_.begin(), d_sinks_.begin(),
                   std::plus());
    add_to(as_tokens(these.bias), as_tokens(table_in(d_.bias, d_table_)));
    ring_.link.finish(Link::gradients);
    add_to(these.k, slice(d_kv_.tensor(0, shard_tokens), keys));
    add_to(these.v, slice(d_kv_.tensor(1, shard_tokens), keys));
  }

  Ring& ring_;
  const Call& local_;
  const GradientCall& d_;
  Index tokens_;
  bool corrects_d_q_;
  std::unique_ptr<RingForward> forward_;  ///< Null unless lse was recomputed.
  Parcel d_q_, d_q_part_;                 ///< With the weighted keys second, if dQ is corrected.
  Parcel d_kv_, d_kv_sent_, d_kv_part_;
  std::vector<float> d_lse_, d_logit_sums_, d_logit_sums_part_;
  std::vector<float> d_sinks_, d_sinks_part_, d_table_, d_table_part_;
};

}  // namespace flashway::detail
