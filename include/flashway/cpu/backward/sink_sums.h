// dSinks. Each row leaves a term for its head's largest sink, and they are summed in double.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/tile/denominator.h"
#include "flashway/cpu/tile/rows.h"

namespace flashway::detail {

/// Shared by the threads of a call.
class SinkSums {
 public:
  SinkSums(const Call& call, Arena& arena, Span<float> d_sinks)
      : call_(call),
        d_sinks_(d_sinks),
        terms_(arena.take_filled(d_sinks.empty() ? 0 : call.lse.size(), 0.0f)) {}

  float largest_sink(Index head) const { return Denominator::of(call_.sinks_of(head)).max; }

  void set_term(Index row, float term) const { terms_[row] = term; }

  void write(Span<const float> d_lse) const {
    if (terms_ != nullptr && !d_lse.empty()) set_terms_of_padding(d_lse);
    std::fill(d_sinks_.begin(), d_sinks_.end(), 0.0f);
    for (Index head = 0; terms_ != nullptr && head < call_.heads(); ++head) {
      double total = 0;
      for (Index batch = 0; batch < call_.q.shape.batch; ++batch) {
        const float* const terms = terms_ + call_.row_index(batch, head, 0);
        total = std::accumulate(terms, terms + call_.q.shape.seq, total);
      }
      const Span<const float> sinks = call_.sinks_of(head);
      const float largest = largest_sink(head);
      float* target = d_sinks_.data() + (sinks.data() - call_.sinks.logits.data());
      for (const float sink : sinks)
        *target++ += static_cast<float>(total) * std::exp(sink - largest);
    }
  }

 private:
  /// No task has a row of padding, but its lse is that of the sinks.
  void set_terms_of_padding(Span<const float> d_lse) const {
    for_each_unused(call_, call_.q, &Sequence::queries, [&](Index batch, Range tokens) {
      for (Index head = 0; head < call_.heads(); ++head) {
        const float sum = Denominator::of(call_.sinks_of(head)).sum;
        for (Index token = tokens.begin; token < tokens.end && sum != 0; ++token) {
          const Index row = call_.row_index(batch, head, token);
          set_term(row, d_lse[row] / sum);
        }
      }
    });
  }

  const Call& call_;
  Span<float> d_sinks_;
  float* terms_;
};

}  // namespace flashway::detail
