// The delta rule, forward. chunk-inl.h has the formulas.
#ifndef FLASHWAY_DELTA_RULE_FORWARD_INL_H
#define FLASHWAY_DELTA_RULE_FORWARD_INL_H

#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/cpu/tile/rows.h"
#include "flashway/delta_rule/call.h"
#include "flashway/delta_rule/chunk-inl.h"
#include "flashway/delta_rule/rows-inl.h"
#include "flashway/delta_rule/step-inl.h"
#include "flashway/delta_rule/tasks.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// One thread's part of a forward call.
class DeltaForward {
 public:
  DeltaForward(const DeltaCall& call, const DeltaResults& results, Arena& arena)
      : call_(call),
        results_(results),
        chunk_(call, arena),
        state_(take_states(arena, call, 1)[0]),
        rows_(arena.matrix(2 * chunk_tokens, call.v_dim())) {}

  void run(const DeltaHead& at) {
    const Index tokens = at.sequence.tokens.size();
    if (1 <= tokens && tokens <= most_steps()) return decode(at);

    read_state(call_.first_state, state_of(call_, at), state_);
    for (Index number = 0; number < at.chunks(); ++number) {
      const Place place = DeltaChunk::values_of(at, at.chunk(number));
      const Index count = place.tokens.size();
      const Matrix errors = rows_;
      const Matrix outs = rows_.from(count);
      chunk_.read(at, place.tokens, true);
      read_tokens(call_.v, place, errors);
      chunk_.expect(at, at.chunk(number + 1), true);
      prefetch_tokens(call_.v, DeltaChunk::values_of(at, at.chunk(number + 1)), chunk_.prefetch);
      prefetch_tokens(results_.out, DeltaChunk::values_of(at, at.chunk(number + 1)),
                      chunk_.prefetch);
      chunk_.decay_tokens<true>();

      // What the state before the chunk gives to each z and o
      zero(outs, count);
      Product{2 * count, chunk_.dim, chunk_.columns, &chunk_.prefetch}.into(rows_, chunk_.probes,
                                                                            state_, true);
      // What the chunk's own tokens give
      chunk_.solve(errors);
      for (Index t = 0; t < count; ++t) {
        add_weighted_rows(chunk_.query_overlaps[to_size(t)].data(), 1, chunk_.updates, {0, t + 1},
                          chunk_.columns, outs.row(t));
      }
      write_tokens(outs, results_.out, place, chunk_.scale());
      chunk_.advance(state_, state_);
    }
    write_tokens(state_, results_.last_state, state_of(call_, at));
  }

 private:
  /// Up to here, steps cost less than copying the state in and out, or transposing it.
  Index most_steps() const {
    if (lies_along_columns()) return 3;
    return lies_along_channels() ? chunk_tokens : 0;
  }

  bool lies_along_columns() const {
    return call_.first_state.strides.dim == 1 && results_.last_state.strides.dim == 1 &&
           call_.v_dim() % vector_lanes == 0;
  }

  bool lies_along_channels() const {
    return call_.first_state.strides.seq == 1 && results_.last_state.strides.seq == 1 &&
           call_.dim() % vector_lanes == 0 && call_.v_dim() % 4 == 0;
  }

  void decode(const DeltaHead& at) {
    const Place place = DeltaChunk::values_of(at, at.sequence.tokens);
    const Matrix outs = rows_.from(place.tokens.size());
    chunk_.read(at, place.tokens, true);
    read_tokens(call_.v, place, rows_);
    const Index Axes::* const pitch = lies_along_columns() ? &Axes::seq : &Axes::dim;
    const auto start_of = [&](const Tensor& state) {
      return reinterpret_cast<float*>(
          state.address(at.sequence.number, 0, at.head, at.columns.begin));
    };
    for (Index t = 0; t < place.tokens.size(); ++t) {
      const DeltaChunk::Token token = chunk_.token_at(t);
      float* const probe = chunk_.probes.data;
      for (Index c = 0; c < chunk_.dim; c += vector_lanes)
        store(hn::Neg(hn::Mul(load(token.decay + c), load(token.k + c))), probe + c);
      const Tensor& before = t == 0 ? call_.first_state : results_.last_state;
      (lies_along_columns() ? step_along_columns : step_along_channels)(
          {token, probe, rows_.row(t), chunk_.beta[to_size(t)], outs.row(t), start_of(before),
           start_of(results_.last_state), before.strides.*pitch,
           results_.last_state.strides.*pitch},
          chunk_.dim, chunk_.columns);
    }
    write_tokens(outs, results_.out, place, chunk_.scale());
  }

  const DeltaCall& call_;
  const DeltaResults& results_;
  DeltaChunk chunk_;
  Matrix state_;
  Matrix rows_;  ///< z for all of a chunk's tokens, and then o.
};

inline void delta_forward_on(Target /*target*/, const DeltaCall& call,
                             const DeltaResults& results) {
  run_forward_tasks<DeltaForward>(call, results);
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_DELTA_RULE_FORWARD_INL_H
#include "flashway/delta_rule/forward-inl.h"
#endif
#endif
