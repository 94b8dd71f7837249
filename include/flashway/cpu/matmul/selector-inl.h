// Chooses the kind of matmul for a call. A new kind is one more include, and one more row below.
#ifndef FLASHWAY_MATMUL_SELECTOR_INL_H
#define FLASHWAY_MATMUL_SELECTOR_INL_H

#include "flashway/cpu/matmul/bf16-inl.h"
#include "flashway/cpu/matmul/concept.h"
#include "flashway/cpu/matmul/decode-inl.h"
#include "flashway/cpu/matmul/float-inl.h"
#include "flashway/cpu/matmul/int16-inl.h"
#include "flashway/cpu/matmul/int8-inl.h"
#include "flashway/cpu/schedule/task.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

template <class... Kinds>
struct KindList {};

/// The first kind that serves a call gets it. `KV` is the Element of K and V, CachedKeys, or void
/// for a caller's tensors of any types.
template <class KV>
using MatmulKinds = KindList<DecodeMatmul<KV>,  // A few queries against K and V in place
                             Int8Matmul,        // Precision::int8
                             Int16Matmul,       // Precision::int16, or for lack of int8 and bf16
                             Bf16Matmul,        // bf16 tensors, or Precision::bf16
                             FloatMatmul>;

/// Calls visit(Kind{}) for the first kind that serves the call, and has a backward if that is
/// asked.
template <bool ForBackward, Reach Reaches, class Visit, MatmulKind First, class... Rest>
auto with_first_serving(KindList<First, Rest...> /*kinds*/, const Call& call, bool decodes,
                        const Visit& visit) {
  if constexpr (sizeof...(Rest) == 0) {
    return visit(First{});
  } else {
    if constexpr (First::is_built && First::least_reach <= Reaches &&
                  (!ForBackward || HasBackward<First>)) {
      if (First::serves(call, decodes)) return visit(First{});
    }
    return with_first_serving<ForBackward, Reaches>(KindList<Rest...>{}, call, decodes, visit);
  }
}

template <class KV, bool ForBackward>
MatmulTraits matmul_traits(Target /*target*/, const Call& call, bool decodes) {
  return with_first_serving<ForBackward, Reach::all>(MatmulKinds<KV>{}, call, decodes,
                                                     [&](auto kind) { return kind.traits(call); });
}

template <class KV, Reach Reaches>
ForwardChoice choose_forward(Target /*target*/, const Call& call, bool decodes) {
  return with_first_serving<false, Reaches>(
      MatmulKinds<KV>{}, call, decodes, [&]<class Kind>(Kind) {
        return ForwardChoice{Kind::traits(call),
                             &make_matmul<ForwardMatmul, typename Kind::Forward>};
      });
}

template <Reach Reaches>
BackwardChoice choose_backward(Target /*target*/, const Call& call) {
  return with_first_serving<true, Reaches>(MatmulKinds<void>{}, call, false, [&]<class Kind>(Kind) {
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
