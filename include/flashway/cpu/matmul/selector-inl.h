// Chooses the kind of matmul for a call. A new kind is one more include, and one more row below.

// Each part uses the ones before it.
// clang-format off
#include "flashway/cpu/matmul/panel_results-inl.h"
#include "flashway/cpu/matmul/panel_forward-inl.h"
#include "flashway/cpu/matmul/panel_backward-inl.h"
#include "flashway/cpu/matmul/float-inl.h"
#include "flashway/cpu/matmul/bf16-inl.h"
#include "flashway/cpu/matmul/int8_centres-inl.h"
#include "flashway/cpu/matmul/int8-inl.h"
#include "flashway/cpu/matmul/int16_tokens-inl.h"
#include "flashway/cpu/matmul/int16_gemms-inl.h"
#include "flashway/cpu/matmul/int16-inl.h"
#include "flashway/cpu/matmul/decode_gemms-inl.h"
#include "flashway/cpu/matmul/decode-inl.h"
#include "flashway/cpu/matmul/slab_cells-inl.h"
#include "flashway/cpu/matmul/slab_gemms-inl.h"
#include "flashway/cpu/matmul/paged-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

template <class... Kinds>
struct KindList {};

/// The first kind that serves a call gets it. `KV` is the Element of K and V, CachedKeys, or void
/// for a caller's tensors of any types.
template <class KV>
using MatmulKinds = KindList<PagedMatmul<KV>,   // A PagedCache's slabs, where they lie
                             DecodeMatmul<KV>,  // A few queries against K and V in place
                             Int8Matmul,        // Precision::int8
                             Int16Matmul,       // Precision::int16, or for lack of a coarser kind
                             Bf16Matmul,        // bf16 tensors, or Precision::bf16
                             FloatMatmul>;

/// Calls visit(Kind{}) for the first kind that serves the call, and has a backward if that is
/// asked.
template <bool ForBackward, class Visit, MatmulKind First, class... Rest>
auto with_first_serving(KindList<First, Rest...> /*kinds*/, const Call& call, bool decodes,
                        const Visit& visit) {
  if constexpr (sizeof...(Rest) == 0) {
    return visit(First{});
  } else {
    if constexpr (First::is_built && (!ForBackward || HasBackward<First>)) {
      if (First::serves(call, decodes)) return visit(First{});
    }
    return with_first_serving<ForBackward>(KindList<Rest...>{}, call, decodes, visit);
  }
}

template <class KV, bool ForBackward>
MatmulTraits matmul_traits(Target /*target*/, const Call& call, bool decodes) {
  return with_first_serving<ForBackward>(MatmulKinds<KV>{}, call, decodes,
                                         [&](auto kind) { return kind.traits(call); });
}

template <class KV>
ForwardChoice choose_forward(Target /*target*/, const Call& call, bool decodes) {
  return with_first_serving<false>(MatmulKinds<KV>{}, call, decodes, [&]<class Kind>(Kind) {
    return ForwardChoice{Kind::traits(call), &make_matmul<ForwardMatmul, typename Kind::Forward>};
  });
}

template <class KV>
BackwardChoice choose_backward(Target /*target*/, const Call& call) {
  return with_first_serving<true>(MatmulKinds<KV>{}, call, false, [&]<class Kind>(Kind) {
    return BackwardChoice{
        Kind::traits(call),
        &make_matmul<BackwardMatmul, typename Kind::Backward, const GradientCall&>};
  });
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
