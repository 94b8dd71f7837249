// One token of decoding, on a state where the caller keeps it. Each part of the state comes from
// memory once: it is read for the error, and is still beside the core when it is updated.
#ifndef FLASHWAY_DELTA_RULE_STEP_INL_H
#define FLASHWAY_DELTA_RULE_STEP_INL_H

#include <cstddef>

#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/delta_rule/chunk-inl.h"
#include "flashway/delta_rule/rows-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

struct DeltaStep {
  DeltaChunk::Token token;
  const float* probe;  ///< −decay · k
  const float* v;
  float beta;
  float* out;
  const float* before;  ///< These two may be the same.
  float* after;
  Index before_pitch, after_pitch;
};

/// For a state that lies as [channel of k][column], in whole vectors of columns.
inline HWY_FLATTEN void step_along_columns(const DeltaStep& given, Index dim, Index columns) {
  const DeltaStep step = given;  // A local copy, which the stores cannot alias.
  for_each_strip(columns, [&]<std::size_t Count>(Vector(&updates)[Count], Index first) HWY_ATTR {
    Vector outs[Count];
    HWY_UNROLL(4)
    for (std::size_t v = 0; v < Count; ++v) updates[v] = outs[v] = hn::Zero(df);
    const float* before = step.before + first;
    for (Index c = 0; c < dim; ++c, before += step.before_pitch) {
      HWY_UNROLL(4)
      for (std::size_t v = 0; v < Count; ++v)
        updates[v] =
            hn::MulAdd(splat(step.probe[c]), load_unaligned(before + v * vector_lanes), updates[v]);
    }
    HWY_UNROLL(4)
    for (std::size_t v = 0; v < Count; ++v)
      updates[v] =
          hn::Mul(hn::Add(load(step.v + first + v * vector_lanes), updates[v]), splat(step.beta));
    before = step.before + first;
    float* after = step.after + first;
    for (Index c = 0; c < dim; ++c, before += step.before_pitch, after += step.after_pitch) {
      const Vector decay = splat(step.token.decay[c]);
      const Vector key = splat(step.token.k[c]);
      const Vector query = splat(step.token.q[c]);
      HWY_UNROLL(4)
      for (std::size_t v = 0; v < Count; ++v) {
        const Vector state =
            hn::MulAdd(key, updates[v], hn::Mul(decay, load_unaligned(before + v * vector_lanes)));
        hn::StoreU(state, df, after + v * vector_lanes);
        outs[v] = hn::MulAdd(query, state, outs[v]);
      }
    }
    HWY_UNROLL(4)
    for (std::size_t v = 0; v < Count; ++v) store(outs[v], step.out + first + v * vector_lanes);
  });
}

/// For a state that lies as [column][channel of k], in whole vectors of channels and in fours of
/// columns.
inline void step_along_channels(const DeltaStep& given, Index dim, Index columns) {
  const DeltaStep step = given;
  for (Index first = 0; first < columns; first += 4) {
    const float* const before = step.before + first * step.before_pitch;
    float* const after = step.after + first * step.after_pitch;
    Vector sums[4], updates[4];
    HWY_UNROLL(4)
    for (Vector& sum : sums) sum = hn::Zero(df);
    for (Index c = 0; c < dim; c += vector_lanes) {
      HWY_UNROLL(4)
      for (int j = 0; j < 4; ++j)
        sums[j] = hn::MulAdd(load(step.probe + c),
                             load_unaligned(before + j * step.before_pitch + c), sums[j]);
    }
    float recalled[4];
    store_four_sums(sums, recalled);
    HWY_UNROLL(4)
    for (int j = 0; j < 4; ++j) {
      updates[j] = splat((step.v[first + j] + recalled[j]) * step.beta);
      sums[j] = hn::Zero(df);
    }
    for (Index c = 0; c < dim; c += vector_lanes) {
      const Vector decay = load(step.token.decay + c);
      const Vector key = load(step.token.k + c);
      const Vector query = load(step.token.q + c);
      HWY_UNROLL(4)
      for (int j = 0; j < 4; ++j) {
        const Vector state = hn::MulAdd(
            key, updates[j], hn::Mul(decay, load_unaligned(before + j * step.before_pitch + c)));
        hn::StoreU(state, df, after + j * step.after_pitch + c);
        sums[j] = hn::MulAdd(query, state, sums[j]);
      }
    }
    store_four_sums(sums, step.out + first);
  }
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_DELTA_RULE_STEP_INL_H
#include "flashway/delta_rule/step-inl.h"
#endif
#endif
