// Tokens for the tests of PagedCache.
#pragma once

#include "flashway/paged_cache.h"
#include "support/choices.h"
#include "support/dense.h"

namespace flashway::test {

using detail::to_size;
using Floats = std::vector<float>;

inline constexpr std::array cache_types{CacheType::f32, CacheType::bf16, CacheType::f16,
                                        CacheType::int8, CacheType::int4};

/// A sequence of one side's tokens, [tokens, heads, dim].
struct Side {
  Index heads, dim;
  Floats values{};

  Index tokens() const { return std::ssize(values) / (heads * dim); }
  View<float> view() { return bshd(values.data(), 1, tokens(), heads, dim); }
  float* token(Index number) { return values.data() + number * heads * dim; }
  void resize(Index count) { values.resize(to_size(count * heads * dim)); }
};

/// With a mean and an outlier channel, which the first token lacks, as an attention sink does.
inline Side realistic(Choices& choices, Index tokens, Index heads, Index dim, float size = 1) {
  Side side{heads, dim};
  side.resize(tokens);
  for (std::size_t i = 0; i < side.values.size(); ++i) {
    const float mean = i < to_size(heads * dim) ? 0 : i % to_size(dim) == 1 ? 4.0f : 0.3f;
    side.values[i] = size * (choices.normal() + mean);
  }
  return side;
}

/// All values are one vector, and at a scale of 1, one key in 64 leads the others by `lead`.
struct FaintWeights {
  static constexpr Index tokens = 1024, queries = 32, dim = 64;

  Side q{1, dim, Floats(queries * dim)}, k{1, dim, Floats(tokens * dim)}, v{1, dim};

  explicit FaintWeights(float lead) {
    for (Index t = 0; t < queries; ++t) *q.token(t) = 1;
    for (Index t = 0; t < tokens; ++t) {
      *k.token(t) = t % 64 == 5 ? lead : 0;
      std::ranges::copy(normals(dim, 1), std::back_inserter(v.values));
    }
  }
};

inline double error_of(const Floats& got, const Floats& want) {
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < want.size(); ++i) {
    error += std::pow(double{got[i]} - want[i], 2);
    norm += std::pow(double{want[i]}, 2);
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

inline std::array<Side, 2> stored(const PagedCache& cache, Index id, Index from = 0) {
  const PagedCacheConfig& config = cache.config();
  std::array sides{Side{config.kv_heads, config.dim}, Side{config.kv_heads, config.v_dim}};
  for (Side& side : sides) side.resize(cache.length(id) - from);
  cache.read(id, from, sides[0].view(), sides[1].view());
  return sides;
}

/// One sequence of 2 KV heads, and queries for 6 heads.
struct OneSequence {
  Choices choices{1};
  Side q, k, v;
  PagedCache cache;
  std::vector<Index> ids{cache.add_sequence()};

  OneSequence(CacheType type, Index tokens, Index dim = 64)
      : q(realistic(choices, tokens, 6, dim, 0.3f)),
        k(realistic(choices, tokens, 2, dim)),
        v(realistic(choices, tokens, 2, dim)),
        cache({.kv_heads = 2,
               .dim = dim,
               .keys = type,
               .values = type,
               .max_tokens = 4 * tokens + 256}) {}

  void append() { cache.append(ids[0], k.view(), v.view()); }

  /// The output of the last queries.
  Side attend(Index queries, const AnyMask& mask = Causal{}, const Options& options = {}) {
    Side out{6, v.dim, poisoned(queries * 6 * v.dim)};
    cache.attend({.q = q.view().slice_seq(q.tokens() - queries, queries), .sequences = ids},
                 {out.view()}, mask, options);
    return out;
  }
};

}  // namespace flashway::test
