// A chunk of tokens, which meets the state in matrix products and not token by token.
//
// Token t adds k_t ⊗ u_t to the state, where its *update* u_t is β_t times its *error*
// z_t = v_t − Sᵀk_t. Let D(s, t) be the product of the decays after token s, up to t. With the
// state S before the chunk, and * for its start,
//
//   z_t = v_t − Sᵀ(D(*, t) k_t) − Σ s < t  (k_t · D(s, t) k_s) u_s
//   o_t =       Sᵀ(D(*, t) q_t) + Σ s ≤ t  (q_t · D(s, t) k_s) u_s
//   S'  = D(*, last) S + Σ s  D(s, last) k_s ⊗ u_s
//
// The terms with S are GEMMs. The dot products are the *overlaps* of pairs of tokens. Each D is a
// running product, and never a quotient or a difference of logarithms, so any decay is safe.
#ifndef FLASHWAY_DELTA_RULE_CHUNK_INL_H
#define FLASHWAY_DELTA_RULE_CHUNK_INL_H

#include <array>
#include <cmath>

#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/simd/math-inl.h"
#include "flashway/cpu/simd/prefetch_queue.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/cpu/tile/rows.h"
#include "flashway/delta_rule/call.h"
#include "flashway/delta_rule/rows-inl.h"
#include "flashway/delta_rule/tasks.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// [t][s], of which only s ≤ t is used.
using Pairs = std::array<std::array<float, chunk_tokens>, chunk_tokens>;

/// Its members are rows of scratch, one for each token.
struct DeltaChunk {
  const DeltaCall& call;
  Index dim;
  Index count = 0;
  Index columns = 0;
  Matrix q, k;  ///< Normalised, if that is asked for.
  Matrix decays;
  float *gate_sums, *leading, *remainders;  ///< One row each.
  std::array<float, chunk_tokens> beta{}, q_factors{}, k_factors{};

  Matrix kept;           ///< D(*, t)
  Matrix probes;         ///< −D(*, t) k_t for all tokens, and then D(*, t) q_t.
  Matrix carried;        ///< D(s, last) k_s
  Pairs key_overlaps{};  ///< With the sign that they have in z.
  Pairs query_overlaps{};
  Matrix updates;
  PrefetchQueue prefetch;

  DeltaChunk(const DeltaCall& given, Arena& arena)
      : call(given),
        dim(call.dim()),
        q(arena.matrix(chunk_tokens, dim)),
        k(arena.matrix(chunk_tokens, dim)),
        decays(arena.matrix(chunk_tokens, dim)),
        gate_sums(arena.matrix(1, dim).data),
        leading(arena.matrix(1, dim).data),
        remainders(arena.matrix(1, dim).data),
        kept(arena.matrix(chunk_tokens, dim)),
        probes(arena.matrix(2 * chunk_tokens, dim)),
        carried(arena.matrix(chunk_tokens, dim)),
        updates(arena.matrix(chunk_tokens, call.v_dim())),
        prefetch(arena.take<PrefetchQueue::Region>(12), 12, 4) {
    zero(carried, chunk_tokens);
  }

  float scale() const {
    return call.options.scale.value_or(1 / std::sqrt(static_cast<float>(dim)));
  }

  Place keys_of(const DeltaHead& at, Range tokens) const {
    return {at.sequence.batch, tokens, at.key_head, {0, dim}};
  }
  static Place values_of(const DeltaHead& at, Range tokens) {
    return {at.sequence.batch, tokens, at.head, at.columns};
  }
  static Place gates_of(const DeltaHead& at, Range tokens, const Tensor& gates) {
    return {at.sequence.batch, tokens, at.head, {0, gates.shape.dim}};
  }

  /// Reads all but v.
  void read(const DeltaHead& at, Range tokens, bool with_queries) {
    count = tokens.size();
    columns = at.columns.size();
    read_normalised(call.k, keys_of(at, tokens), k, k_factors);
    if (with_queries) read_normalised(call.q, keys_of(at, tokens), q, q_factors);
    read_decays(at, tokens);
    for (Index t = 0; t < count; ++t) {
      beta[to_size(t)] =
          call.beta.given() ? call.beta.load(at.sequence.batch, tokens.begin + t, at.head, 0) : 1;
    }
  }

  /// The GEMMs then fetch these tokens as they go.
  void expect(const DeltaHead& at, Range tokens, bool with_queries) {
    prefetch.clear();
    prefetch_tokens(call.k, keys_of(at, tokens), prefetch);
    if (with_queries) prefetch_tokens(call.q, keys_of(at, tokens), prefetch);
    for (const Tensor* gates : {&call.g, &call.beta})
      prefetch_tokens(*gates, gates_of(at, tokens, *gates), prefetch);
  }

  /// Finds all that does not depend on the state.
  template <bool WithQueries>
  void decay_tokens() {
    for (Index t = 0; t < count; ++t) {
      for (Index s = 0; s < t; s += 4) carry_on<WithQueries>(s, t);
      const DeltaChunk::Token token = token_at(t);
      const float* const before = t > 0 ? kept.row(t - 1) : nullptr;
      float* const own = kept.row(t);
      float* const key = carried.row(t);
      float* const key_probe = probes.row(t);
      float* const query_probe = probes.row(count + t);
      for (Index c = 0, width = dim; c < width; c += vector_lanes) {
        const Vector all =
            t > 0 ? hn::Mul(load(before + c), load(token.decay + c)) : load(token.decay + c);
        store(all, own + c);
        store(load(token.k + c), key + c);
        store(hn::Neg(hn::Mul(all, load(token.k + c))), key_probe + c);
        if constexpr (WithQueries) store(hn::Mul(all, load(token.q + c)), query_probe + c);
      }
      if constexpr (WithQueries)
        query_overlaps[to_size(t)][to_size(t)] = dot_product(token.q, token.k, dim);
    }
  }

  /// Turns v_t − Sᵀ(D(*, t) k_t) into z_t, in place, and finds the updates.
  void solve(Matrix errors) const {
    for (Index t = 0; t < count; ++t) {
      add_weighted_rows(key_overlaps[to_size(t)].data(), 1, updates, {0, t}, columns,
                        errors.row(t));
      set_scaled(errors.row(t), beta[to_size(t)], columns, updates.row(t));
    }
  }

  /// S'. The two may be one matrix.
  void advance(Matrix before, Matrix after) {
    Product{dim, count, columns, &prefetch}.onto_decayed(after, whole_decay(), before, carried,
                                                         updates);
  }

  /// D(*, last). A state that decays slowly meets thousands of these, whose roundings may all go
  /// the same way. So near 1 it is 1 and a remainder, from the series of exp(Σg) − 1. The state
  /// times 1 is exact, so it is rounded only once on a CPU without a fused multiply-add too.
  Decays whole_decay() const {
    const float* const rounded = kept.row(count - 1);
    for (Index c = 0; c < dim; c += vector_lanes) {
      const Vector sum = load(gate_sums + c);
      Vector series = splat(1);
      HWY_UNROLL(6)
      for (int term = 7; term >= 2; --term)
        series = hn::MulAdd(hn::Mul(sum, splat(1.0f / static_cast<float>(term))), series, splat(1));
      const Lanes is_near_one = hn::Lt(hn::Abs(sum), splat(0.25f));
      store(hn::IfThenElse(is_near_one, splat(1), load(rounded + c)), leading + c);
      store(hn::IfThenElseZero(is_near_one, hn::Mul(sum, series)), remainders + c);
    }
    return {leading, remainders};
  }

  struct Token {
    const float *q, *k, *decay;
  };

  Token token_at(Index t) const { return {q.row(t), k.row(t), decays.row(t)}; }

 private:
  void read_normalised(const Tensor& tensor, const Place& at, Matrix rows,
                       std::array<float, chunk_tokens>& factors) const {
    read_tokens(tensor, at, rows);
    if (!call.options.normalise) return;
    for (Index t = 0; t < count; ++t)
      factors[to_size(t)] = 1 / std::sqrt(squared_norm(rows.row(t), dim) + normalising_epsilon);
    for (Index t = 0; t < count; ++t)
      set_scaled(rows.row(t), factors[to_size(t)], dim, rows.row(t));
  }

  static HWY_INLINE Vector decay_of(Vector g) {
    return hn::IfThenElse(hn::Gt(g, splat(88)), splat(infinity), exponential(g));
  }

  /// A head's single gate is repeated for each channel, so that both forms take one path.
  void read_decays(const DeltaHead& at, Range tokens) const {
    const Matrix rows = decays;
    const Index width = dim;
    if (call.g.shape.dim > 1) {
      read_tokens(call.g, gates_of(at, tokens, call.g), rows);
      for (Index c = 0; c < width; c += vector_lanes) {
        Vector sum = hn::Zero(df);
        for (Index t = 0; t < count; ++t) {
          sum = hn::Add(sum, load(rows.row(t) + c));
          store(decay_of(load(rows.row(t) + c)), rows.row(t) + c);
        }
        store(sum, gate_sums + c);
      }
      return;
    }
    alignas(64) float gates[chunk_tokens] = {};
    float sum = 0;
    for (Index t = 0; t < count && call.g.given(); ++t)
      sum += gates[t] = call.g.load(at.sequence.batch, tokens.begin + t, at.head, 0);
    for (Index c = 0; c < width; c += vector_lanes) store(splat(sum), gate_sums + c);
    for (Index t = 0; t < count; t += vector_lanes) store(decay_of(load(gates + t)), gates + t);
    for (Index t = 0; t < count; ++t) {
      const Vector decay = splat(gates[t]);
      for (Index c = 0; c < width; c += vector_lanes) store(decay, rows.row(t) + c);
    }
  }

  /// Decays four earlier keys by token t, and takes their overlaps with it. What this does to rows
  /// from t on is overwritten before it is used.
  template <bool WithQueries>
  HWY_INLINE void carry_on(Index first, Index t) {
    const Token token = token_at(t);
    const Matrix keys = carried.from(first);
    Vector with_key[4], with_query[4];
    HWY_UNROLL(4)
    for (int s = 0; s < 4; ++s) with_key[s] = with_query[s] = hn::Zero(df);
    for (Index c = 0, width = dim; c < width; c += vector_lanes) {
      const Vector decay = load(token.decay + c);
      const Vector key = load(token.k + c);
      const Vector query = WithQueries ? load(token.q + c) : key;
      HWY_UNROLL(4)
      for (int s = 0; s < 4; ++s) {
        const Vector earlier = hn::Mul(load(keys.row(s) + c), decay);
        store(earlier, keys.row(s) + c);
        with_key[s] = hn::NegMulAdd(earlier, key, with_key[s]);
        if constexpr (WithQueries) with_query[s] = hn::MulAdd(earlier, query, with_query[s]);
      }
    }
    store_four_sums(with_key, &key_overlaps[to_size(t)][to_size(first)]);
    if constexpr (WithQueries)
      store_four_sums(with_query, &query_overlaps[to_size(t)][to_size(first)]);
  }
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_DELTA_RULE_CHUNK_INL_H
#include "flashway/delta_rule/chunk-inl.h"
#endif
#endif
