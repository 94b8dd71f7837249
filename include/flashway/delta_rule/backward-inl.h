// The delta rule, backward.
//
// It goes through the chunks from the last to the first, and each needs the state before it. Those
// are computed again, one *segment* of chunks at a time, from a checkpoint at each segment's start.
#ifndef FLASHWAY_DELTA_RULE_BACKWARD_INL_H
#define FLASHWAY_DELTA_RULE_BACKWARD_INL_H

#include <algorithm>
#include <array>

#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/delta_rule/call.h"
#include "flashway/delta_rule/chunk-inl.h"
#include "flashway/delta_rule/chunk_gradients-inl.h"
#include "flashway/delta_rule/rows-inl.h"
#include "flashway/delta_rule/tasks.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// One thread's part of a backward call.
class DeltaBackward {
 public:
  DeltaBackward(const DeltaCall& call, const DeltaGradients& d, Arena& arena)
      : call_(call), d_(d), chunk_(call, arena), gradients_(chunk_, arena) {
    const Index longest = longest_sequence(call);
    const Index chunks = std::max<Index>(1, ceil_div(longest, chunk_tokens));
    checkpoints_ = take_states(arena, call, ceil_div(chunks, segment_chunks));
    states_ = take_states(arena, call, std::min(chunks, segment_chunks));
    errors_ = arena.matrices(std::min(chunks, segment_chunks), chunk_tokens, call.v_dim());
    d_state_ = take_states(arena, call, 1)[0];
    if (call.group() > 1) group_sums_ = arena.dense_matrices(2, longest, call.dim());
  }

  /// The heads of a group have to come in order.
  void run(const DeltaHead& at) {
    const Index segments = ceil_div(at.chunks(), segment_chunks);
    read_state(call_.first_state, state_of(call_, at), checkpoints_[0]);
    for (Index number = 0; number < (segments - 1) * segment_chunks; ++number) {
      const Matrix after = checkpoints_[number / segment_chunks + 1];
      const Matrix before =
          number % segment_chunks == 0 ? checkpoints_[number / segment_chunks] : after;
      find_errors(at, number, before, errors_[0]);
      chunk_.advance(before, after);
    }

    read_state(d_.last_state, state_of(call_, at), d_state_);
    for (Index segment = segments - 1; segment >= 0; --segment) {
      const Index first = segment * segment_chunks;
      const Index count = std::min(segment_chunks, at.chunks() - first);
      const auto state_before = [&](Index i) {
        return i == 0 ? checkpoints_[segment] : states_[i];
      };
      for (Index i = 0; i < count; ++i) {
        find_errors(at, first + i, state_before(i), errors_[i]);
        if (i + 1 < count) chunk_.advance(state_before(i), state_before(i + 1));
      }
      for (Index i = count - 1; i >= 0; --i)
        differentiate(at, first + i, state_before(i), errors_[i]);
    }
    write_tokens(d_state_, d_.first_state, state_of(call_, at));
  }

 private:
  /// At heads of 128, a segment's states take 2 MiB.
  static constexpr Index segment_chunks = 32;

  /// Forward without its outputs.
  void find_errors(const DeltaHead& at, Index number, Matrix state, Matrix errors) {
    chunk_.read(at, at.chunk(number), false);
    read_tokens(call_.v, DeltaChunk::values_of(at, at.chunk(number)), errors);
    chunk_.expect(at, at.chunk(number + 1), false);
    prefetch_tokens(call_.v, DeltaChunk::values_of(at, at.chunk(number + 1)), chunk_.prefetch);
    chunk_.decay_tokens<false>();
    Product{chunk_.count, chunk_.dim, chunk_.columns, &chunk_.prefetch}.into(errors, chunk_.probes,
                                                                             state, true);
    chunk_.solve(errors);
  }

  void differentiate(const DeltaHead& at, Index number, Matrix state, Matrix errors) {
    const Range tokens = at.chunk(number);
    const Index count = tokens.size();
    const Matrix d_outs = gradients_.d_rows.from(count);
    chunk_.read(at, tokens, true);
    read_tokens(d_.out, DeltaChunk::values_of(at, tokens), d_outs);
    scale_rows(d_outs, count, chunk_.columns, chunk_.scale());
    if (number > 0) expect(at, at.chunk(number - 1));
    chunk_.decay_tokens<true>();
    gradients_.find(state, errors, d_state_);

    write_tokens(gradients_.d_rows, d_.v, DeltaChunk::values_of(at, tokens));
    write_tokens(gradients_.d_beta, d_.beta, DeltaChunk::gates_of(at, tokens, d_.beta));
    for (Index t = 0; t < count && d_.g.shape.dim == 1; ++t) {
      float* const row = gradients_.d_g.row(t);
      Vector sum = hn::Zero(df);
      for (Index c = 0; c < chunk_.dim; c += vector_lanes) sum = hn::Add(sum, load(row + c));
      *row = hn::ReduceSum(df, sum);
    }
    write_tokens(gradients_.d_g, d_.g, DeltaChunk::gates_of(at, tokens, d_.g));
    finish(at, tokens, gradients_.d_q, chunk_.q, chunk_.q_factors, group_sums_[0], d_.q);
    finish(at, tokens, gradients_.d_k, chunk_.k, chunk_.k_factors, group_sums_[1], d_.k);
  }

  void expect(const DeltaHead& at, Range tokens) {
    chunk_.expect(at, tokens, true);
    for (const Tensor* tensor : {&d_.out, &d_.v})
      prefetch_tokens(*tensor, DeltaChunk::values_of(at, tokens), chunk_.prefetch);
    for (const Tensor* tensor : {&d_.q, &d_.k})
      prefetch_tokens(*tensor, chunk_.keys_of(at, tokens), chunk_.prefetch);
    prefetch_tokens(d_.g, DeltaChunk::gates_of(at, tokens, d_.g), chunk_.prefetch);
  }

  /// Adds dQ or dK up over the group. Its last head takes the sum back through the normalisation.
  void finish(const DeltaHead& at, Range tokens, Matrix gradient, Matrix normalised,
              const std::array<float, chunk_tokens>& factors, Matrix group_sums,
              const Tensor& to) const {
    const Index dim = chunk_.dim;
    const Index turn = at.head % call_.group();
    const Matrix sums = group_sums.from(tokens.begin - at.sequence.tokens.begin);
    if (turn > 0) add_rows(sums, nullptr, tokens.size(), dim, gradient);
    for (Index t = 0; t < tokens.size(); ++t) {
      float* const row = gradient.row(t);
      if (turn + 1 < call_.group()) {
        set_scaled(row, 1, dim, sums.row(t));
      } else if (call_.options.normalise) {
        // y = f · x gives dx = f · (dy − y (y · dy)).
        const float along = -dot_product(row, normalised.row(t), dim);
        add_rows(normalised.from(t), &along, 1, dim, gradient.from(t));
        set_scaled(row, factors[to_size(t)], dim, row);
      }
    }
    if (turn + 1 == call_.group()) write_tokens(gradient, to, chunk_.keys_of(at, tokens));
  }

  const DeltaCall& call_;
  const DeltaGradients& d_;
  DeltaChunk chunk_;
  ChunkGradients gradients_;
  Matrices checkpoints_{}, states_{}, errors_{};
  Matrix d_state_{};
  Matrices group_sums_{};  ///< dQ and dK of a whole sequence, so far.
};

inline void delta_backward_on(Target /*target*/, const DeltaCall& call, const DeltaGradients& d) {
  run_backward_tasks<DeltaBackward>(call, d);
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_DELTA_RULE_BACKWARD_INL_H
#include "flashway/delta_rule/backward-inl.h"
#endif
#endif
