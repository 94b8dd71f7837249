// Asks a mask once, and keeps its answers.
#pragma once

#include "flashway/attention.h"
#include "flashway/mask/dense_mask.h"
#include "flashway/mask/detail/by_index.h"

namespace flashway {
namespace detail {

template <Mask M>
BlockBits stored_bits(const Call& call, const M& mask) {
  const MaskExtent extent = validate_inputs(call);
  const auto erased = erase_mask(mask, extent);
  return {pairs_of(extent), MaskByIndex(call, erased)};
}

/// A call that has only sizes.
inline Call call_of_shape(const PairAxes& shape) {
  static constexpr float unread = 0;
  const auto tokens = [&](Index seq, Index heads) {
    return erase(&unread, ElementType::f32, Axes{shape.batch, seq, heads, 1}, Axes{});
  };
  Call call{};
  call.q = tokens(shape.queries, shape.heads);
  call.k = call.v = tokens(shape.keys, 1);
  return call;
}

}  // namespace detail

/// What `mask` shows to a call of this shape, with these lengths and positions. The result goes by
/// the tokens' indices, borrows nothing, and has bits only where 64 × 64 pairs are partly visible.
/// If the shape has a batch of 1, the mask is evaluated for row 0, and the result broadcasts to any
/// batch. The same holds for the heads.
template <Mask M>
DenseMask stored(const M& mask, const PairAxes& shape, const Lengths& lengths = {},
                 const Positions& positions = {}) {
  detail::Call call = detail::call_of_shape(shape);
  call.lengths = detail::Access::state(lengths);
  call.options.positions = positions;
  call.mask_traits = detail::traits_of(mask);
  return DenseMask(detail::stored_bits(call, mask));
}

}  // namespace flashway
