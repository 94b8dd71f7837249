// The gradients within one chunk: the steps of chunk-inl.h in reverse.
#ifndef FLASHWAY_DELTA_RULE_CHUNK_GRADIENTS_INL_H
#define FLASHWAY_DELTA_RULE_CHUNK_GRADIENTS_INL_H

#include <cstddef>

#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/delta_rule/chunk-inl.h"
#include "flashway/delta_rule/rows-inl.h"
#include "flashway/delta_rule/tasks.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

class ChunkGradients {
 public:
  /// dZ for all tokens, which is dV, and then scale · dO. The caller fills in the latter.
  Matrix d_rows;
  Matrix d_q, d_k, d_g;  ///< dG has a number for each channel.
  Matrix d_beta;

  ChunkGradients(DeltaChunk& chunk, Arena& arena)
      : d_rows(arena.matrix(2 * chunk_tokens, chunk.call.v_dim())),
        d_q(arena.matrix(chunk_tokens, chunk.dim)),
        d_k(arena.matrix(chunk_tokens, chunk.dim)),
        d_g(arena.matrix(chunk_tokens, chunk.dim)),
        d_beta(arena.matrix(chunk_tokens, 1)),
        chunk_(chunk),
        d_probes_(arena.matrix(2 * chunk_tokens, chunk.dim)),
        d_carried_(arena.matrix(chunk_tokens, chunk.dim)),
        d_kept_(arena.matrix(1, chunk.dim).data),
        d_overlaps_(arena.matrix(2 * chunk_tokens, chunk_tokens)),
        by_columns_(arena.matrix(round_up(chunk.call.v_dim(), widest_vector), 2 * chunk_tokens)),
        by_channels_(arena.matrix(chunk.dim, 2 * chunk_tokens)) {}

  /// Takes the state before the chunk and the chunk's z. It turns the gradient by the state after
  /// the chunk into that by the state before.
  void find(Matrix state, Matrix errors, Matrix d_state) {
    DeltaChunk& c = chunk_;
    const Index count = c.count;
    for (Index t = 0; t < count; ++t)
      set_scaled(errors.row(t), c.beta[to_size(t)], c.columns, c.updates.row(t));

    // An update reaches the next state, the outputs from its own on, and the later errors.
    Product{count, c.dim, c.columns, &c.prefetch}.into(d_rows, c.carried, d_state);
    for (Index s = count - 1; s >= 0; --s) {
      float* const row = d_rows.row(s);
      add_weighted_rows(&c.query_overlaps[0][to_size(s)], chunk_tokens, d_rows.from(count),
                        {s, count}, c.columns, row);
      add_weighted_rows(&c.key_overlaps[0][to_size(s)], chunk_tokens, d_rows, {s + 1, count},
                        c.columns, row);
      *d_beta.row(s) = dot_product(row, errors.row(s), c.columns);
      set_scaled(row, c.beta[to_size(s)], c.columns, row);
    }

    // The sums over the columns have the tokens along the lanes, so no state is transposed.
    transpose(c.updates, count, c.columns, by_columns_);
    Product{2 * count, c.columns, count, &c.prefetch}.into(d_overlaps_, d_rows, by_columns_);
    multiply_by_columns(d_state, count, d_carried_);
    transpose(d_rows, 2 * count, c.columns, by_columns_);
    multiply_by_columns(state, 2 * count, d_probes_);
    find_d_kept(state, d_state);
    Product{c.dim, 2 * count, c.columns, &c.prefetch}.onto_decayed(d_state, c.whole_decay(),
                                                                   d_state, c.probes, d_rows);

    through_probes();
    for (Index s = 0; s < count; ++s) through_carried_key(s);
  }

 private:
  /// to[token][channel] = state[channel] · `by_columns_`[token]
  void multiply_by_columns(Matrix state, Index tokens, Matrix to) {
    Product{chunk_.dim, chunk_.columns, tokens, &chunk_.prefetch}.into(by_channels_, state,
                                                                       by_columns_);
    transpose(by_channels_, chunk_.dim, tokens, to);
  }

  /// The gradient by D(*, last), as the factor of the old state in the new one.
  void find_d_kept(Matrix state, Matrix d_state) const {
    Index c = 0;
    for (; c + 4 <= chunk_.dim; c += 4) {
      Vector sums[4];
      HWY_UNROLL(4)
      for (Vector& sum : sums) sum = hn::Zero(df);
      for (Index i = 0; i < chunk_.columns; i += vector_lanes) {
        HWY_UNROLL(4)
        for (int r = 0; r < 4; ++r)
          sums[r] = hn::MulAdd(load(state.row(c + r) + i), load(d_state.row(c + r) + i), sums[r]);
      }
      store_four_sums(sums, d_kept_ + c);
    }
    for (; c < round_up(chunk_.dim, vector_lanes); ++c)
      d_kept_[c] = c < chunk_.dim ? dot_product(state.row(c), d_state.row(c), chunk_.columns) : 0;
  }

  // A running product w ← exp(g_t) · w gives dg_t += dw · w, and then dw ← exp(g_t) · dw. So every
  // term of dg_t has that token's decay as a factor, and nothing cancels where that is tiny.

  /// Back along D(*, t). It starts the sums.
  void through_probes() const {
    const DeltaChunk& c = chunk_;
    for (Index t = c.count - 1; t >= 0; --t) {
      const DeltaChunk::Token token = c.token_at(t);
      for (Index i = 0; i < c.dim; i += vector_lanes) {
        const Vector kept = load(c.kept.row(t) + i);
        const Vector by_key = hn::Neg(load(d_probes_.row(t) + i));
        const Vector by_query = load(d_probes_.row(c.count + t) + i);
        const Vector d_w = hn::MulAdd(by_key, load(token.k + i),
                                      hn::MulAdd(by_query, load(token.q + i), load(d_kept_ + i)));
        store(hn::Mul(by_key, kept), d_k.row(t) + i);
        store(hn::Mul(by_query, kept), d_q.row(t) + i);
        store(hn::Mul(d_w, kept), d_g.row(t) + i);
        store(hn::Mul(d_w, load(token.decay + i)), d_kept_ + i);
      }
    }
  }

  /// Back along D(s, t) k_s.
  HWY_FLATTEN void through_carried_key(Index s) const {
    // All these matrices have one pitch, so one offset serves them.
    const Index pitch = d_q.pitch;
    const Index count = chunk_.count;
    const float *const q = chunk_.q.data, *const k = chunk_.k.data,
                       *const decays = chunk_.decays.data;
    float *const to_q = d_q.data, *const to_k = d_k.data, *const to_g = d_g.data;
    const Matrix d_overlaps = d_overlaps_;
    for_each_strip(chunk_.dim, [&]<std::size_t Count>(Vector(&d_w)[Count], Index first) HWY_ATTR {
      Vector w[chunk_tokens][Count];
      HWY_UNROLL(4)
      for (std::size_t v = 0; v < Count; ++v)
        d_w[v] = load(k + s * pitch + first + v * vector_lanes);
      for (Index t = s + 1; t < count; ++t) {
        HWY_UNROLL(4)
        for (std::size_t v = 0; v < Count; ++v)
          w[t][v] = d_w[v] = hn::Mul(d_w[v], load(decays + t * pitch + first + v * vector_lanes));
      }
      HWY_UNROLL(4)
      for (std::size_t v = 0; v < Count; ++v)
        d_w[v] = load(d_carried_.row(s) + first + v * vector_lanes);
      for (Index t = count - 1; t > s; --t) {
        const Vector by_key = splat(d_overlaps.row(t)[s]);
        const Vector by_query = splat(d_overlaps.row(count + t)[s]);
        HWY_UNROLL(4)
        for (std::size_t v = 0; v < Count; ++v) {
          const std::size_t at = to_size(t * pitch + first) + v * vector_lanes;
          d_w[v] =
              hn::Add(d_w[v], hn::NegMulAdd(by_key, load(k + at), hn::Mul(by_query, load(q + at))));
          store(hn::NegMulAdd(by_key, w[t][v], load(to_k + at)), to_k + at);
          store(hn::MulAdd(by_query, w[t][v], load(to_q + at)), to_q + at);
          store(hn::MulAdd(d_w[v], w[t][v], load(to_g + at)), to_g + at);
          d_w[v] = hn::Mul(d_w[v], load(decays + at));
        }
      }
      const Vector by_own_query = splat(d_overlaps.row(count + s)[s]);
      HWY_UNROLL(4)
      for (std::size_t v = 0; v < Count; ++v) {
        const std::size_t at = to_size(s * pitch + first) + v * vector_lanes;
        store(hn::MulAdd(by_own_query, load(q + at), hn::Add(d_w[v], load(to_k + at))), to_k + at);
        store(hn::MulAdd(by_own_query, load(k + at), load(to_q + at)), to_q + at);
      }
    });
  }

  DeltaChunk& chunk_;
  Matrix d_probes_, d_carried_;
  float* d_kept_;
  Matrix d_overlaps_;  ///< Of the keys, and then of the queries.
  Matrix by_columns_, by_channels_;
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_DELTA_RULE_CHUNK_GRADIENTS_INL_H
#include "flashway/delta_rule/chunk_gradients-inl.h"
#endif
#endif
