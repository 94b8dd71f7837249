// Chooses the kind of matmul for a call. A new kind is one more include, and one more row below.
#ifndef FLASHWAY_MATMUL_SELECTOR_INL_H
#define FLASHWAY_MATMUL_SELECTOR_INL_H

#include "flashway/cpu/matmul/amx-inl.h"
#include "flashway/cpu/matmul/arithmetic-inl.h"
#include "flashway/cpu/matmul/concept.h"
#include "flashway/cpu/matmul/decode-inl.h"
#include "flashway/cpu/matmul/int16-inl.h"
#include "flashway/cpu/matmul/int8-inl.h"
#include "flashway/cpu/matmul/panel-inl.h"
#include "flashway/cpu/schedule/task.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

template <class... Kinds>
struct KindList {};

/// The first kind that has a call's arithmetic gets it, and the last takes the rest.
using MatmulKinds = KindList<Int8Matmul, Int16Matmul, AmxMatmul, Bf16Matmul, FloatMatmul>;

/// Calls visit(Kind{}) for the first kind that has this arithmetic, and a backward if that is
/// asked.
template <bool ForBackward, Reach Reaches, class Visit, MatmulKind First, class... Rest>
auto with_first_serving(KindList<First, Rest...> /*kinds*/, Arithmetic wanted, const Visit& visit) {
  if constexpr (sizeof...(Rest) == 0) {
    return visit(First{});
  } else {
    if constexpr (First::is_built && First::least_reach <= Reaches &&
                  (!ForBackward || HasBackward<First>)) {
      if (First::arithmetic == wanted) return visit(First{});
    }
    return with_first_serving<ForBackward, Reaches>(KindList<Rest...>{}, wanted, visit);
  }
}

inline Arithmetic arithmetic_on(Target /*target*/, const Call& call, Stage stage) {
  return arithmetic_of(call, stage);
}

template <Reach Reaches>
ForwardChoice choose_forward(Target /*target*/, const Call& call, Stage stage = Stage::forward) {
  const Arithmetic wanted = arithmetic_of(call, stage);
  return with_first_serving<false, Reaches>(MatmulKinds{}, wanted, [&]<class Kind>(Kind) {
    return ForwardChoice{Kind::traits(call), &make_matmul<ForwardMatmul, typename Kind::Forward>};
  });
}

/// `KV` is the Element of K and V, or void for tensors of any types.
template <class KV>
ForwardChoice choose_decoding(Target /*target*/, const Call& call) {
  return {{arithmetic_of(call, Stage::decoding)}, &make_matmul<ForwardMatmul, DecodeForward<KV>>};
}

template <Reach Reaches>
BackwardChoice choose_backward(Target /*target*/, const Call& call) {
  const Arithmetic wanted = arithmetic_of(call, Stage::backward);
  return with_first_serving<true, Reaches>(MatmulKinds{}, wanted, [&]<class Kind>(Kind) {
    return BackwardChoice{
        Kind::traits(call),
        &make_matmul<BackwardMatmul, typename Kind::Backward, const GradientCall&>};
  });
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_SELECTOR_INL_H
#include "flashway/cpu/matmul/selector-inl.h"
#endif
#endif
