// The indexer pair by pair, in double, as its definition reads. It shares the kernels' description
// of a call, and none of their arithmetic. flashway/reference.h includes it.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstdint>
#include <numeric>
#include <vector>

#include "flashway/indexer/call.h"
#include "flashway/indexer/validate.h"
#include "flashway/mask/full.h"

namespace flashway {
namespace detail {

class NaiveIndexer {
 public:
  /// The call is valid, and has no `widen_key`.
  NaiveIndexer(const IndexerCall& call, const ErasedMask& mask) : call_(call), mask_(mask) {}

  void top_keys(const PairView<std::int32_t>& lists) const {
    const auto ranks_higher = [](const ScoredKey& a, const ScoredKey& b) {
      const bool a_is_nan = hwy::ScalarIsNaN(a.score);
      if (a_is_nan != hwy::ScalarIsNaN(b.score)) return a_is_nan;
      return a_is_nan || a.score == b.score ? a.index < b.index : a.score > b.score;
    };
    write(lists, -1, [&](Index batch, Index query, std::vector<ScoredKey> keys) {
      std::ranges::sort(keys, ranks_higher);
      keys.resize(std::min(keys.size(), to_size(lists.shape().keys)));
      std::ranges::sort(keys, {}, &ScoredKey::index);
      Index place = 0;
      for (const ScoredKey& key : keys)
        *lists.address(batch, 0, query, place++) = static_cast<std::int32_t>(key.index);
    });
  }

  template <std::floating_point T>
  void key_scores(const PairView<T>& scores) const {
    write(scores, T{minus_infinity},
          [&](Index batch, Index query, const std::vector<ScoredKey>& keys) {
            for (const ScoredKey& key : keys)
              *scores.address(batch, 0, query, key.index) = static_cast<T>(key.score);
          });
  }

 private:
  // Files with -ffast-math include this too, and clang warns where those name an infinity.
  static constexpr auto minus_infinity = std::bit_cast<float>(0xff800000u);

  using Table = std::vector<std::vector<double>>;

  struct ScoredKey {
    Index index = 0;
    double score = 0;
  };

  /// Fills `result` with `blank`, and calls write_row(batch, query, its visible keys) for each
  /// query of each sequence.
  template <class T, class WriteRow>
  void write(const PairView<T>& result, T blank, const WriteRow& write_row) const {
    const WholeFloatMode mode;
    const PairAxes& shape = result.shape();
    if (is_empty(shape)) return;
    for (Index row = 0; row < shape.batch * shape.queries; ++row) {
      for (Index place = 0; place < shape.keys; ++place)
        *result.address(row / shape.queries, 0, row % shape.queries, place) = blank;
    }
    const Call pairs = call_.pairs();
    for (Index number = 0; number < pairs.sequences(); ++number) {
      const Sequence sequence = sequence_at(pairs, number);
      const Table k = rows_of(call_.k, sequence.batch, sequence.keys);
      for (Index i = 0; i < sequence.queries.count; ++i) {
        const Tokens query = sequence.queries.slice(i, 1);
        write_row(sequence.batch, query.index, visible_keys(sequence, query, k));
      }
    }
  }

  /// A row for each head of each token.
  static Table rows_of(const Tensor& tensor, Index batch, const Tokens& tokens) {
    Table rows;
    for (Index token = tokens.index; token < tokens.index + tokens.count; ++token) {
      for (Index head = 0; head < tensor.shape.heads; ++head) {
        std::vector<double>& row = rows.emplace_back(to_size(tensor.shape.dim));
        for (Index c = 0; c < tensor.shape.dim; ++c)
          row[to_size(c)] = tensor.load(batch, token, head, c);
      }
    }
    return rows;
  }

  std::vector<ScoredKey> visible_keys(const Sequence& sequence, const Tokens& query,
                                      const Table& k) const {
    const Table q = rows_of(call_.q, sequence.batch, query);
    const Table weights = rows_of(call_.weights, sequence.batch, query);
    const PairTensor& additive = call_.additive_mask;
    std::vector<ScoredKey> keys;
    for (Index j = 0; j < sequence.keys.count; ++j) {
      const Tokens key = sequence.keys.slice(j, 1);
      std::uint64_t bit = 0;
      mask_.fill({sequence.batch, sequence.number, 0, query, key}, KeyBits(&bit, 1));
      const float added = additive.given() ? additive.load(sequence.batch % additive.shape.batch, 0,
                                                           query.index, key.index)
                                           : 0;
      if ((bit & 1) == 0 || added == minus_infinity) continue;
      keys.push_back({key.index, score(q, k[to_size(j)], weights) + added});
    }
    return keys;
  }

  static double score(const Table& q, const std::vector<double>& key, const Table& weights) {
    double sum = 0;
    for (std::size_t head = 0; head < q.size(); ++head) {
      const double product = std::inner_product(key.begin(), key.end(), q[head].begin(), 0.0);
      sum += weights[head][0] * (product < 0 ? 0 : product);
    }
    return sum;
  }

  const IndexerCall& call_;
  const ErasedMask& mask_;
};

}  // namespace detail

namespace reference {

/// flashway::top_keys(), by scores in double. Where those differ by less than the rounding of
/// floats, the two may choose differently.
template <class T = float, class K = T, class W = float, Mask M = Full>
void top_keys(const IndexerInputs<T, K, W>& in, const PairView<std::int32_t>& lists,
              const M& mask = {}, const IndexerOptions& options = {}) {
  const detail::IndexerCall call = detail::describe(in, mask, options);
  detail::NaiveIndexer(call, detail::erase_mask(mask, detail::validate(call, lists)))
      .top_keys(lists);
}

/// flashway::key_scores(), computed in double and rounded at the end.
template <class T = float, class K = T, class W = float, Mask M = Full>
void key_scores(const IndexerInputs<T, K, W>& in, const PairView<float>& scores, const M& mask = {},
                const IndexerOptions& options = {}) {
  const detail::IndexerCall call = detail::describe(in, mask, options);
  detail::NaiveIndexer(call, detail::erase_mask(mask, detail::validate(call, scores)))
      .key_scores(scores);
}

}  // namespace reference
}  // namespace flashway
