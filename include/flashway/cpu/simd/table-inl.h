// All routines of one instruction set. dispatch.h includes this file once for each, and nothing
// else includes it or its parts, so none of them has an include guard.

// Each part uses the ones before it.
// clang-format off
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/cpu/simd/math-inl.h"
#include "flashway/cpu/simd/pack-inl.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/micro_kernel-inl.h"
#include "flashway/cpu/simd/products-inl.h"
#include "flashway/cpu/simd/logits-inl.h"
#include "flashway/cpu/simd/softmax-inl.h"
#include "flashway/cpu/simd/decode-inl.h"
// clang-format on

namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

template <class Word, Element T>
constexpr ElementRoutines element_routines() {
  if constexpr (Word::size == 1) {
    return {&read_rows<T>, &read_rows<T>, &read_rows<T>, &write_rows<T>};
  } else {
    return {&read_rows<T>, &pack_channel_pairs<T>, &pack_row_pairs<T>, &write_rows<T>};
  }
}

template <class Word>
inline constexpr Routines routines{
    .per_word = Word::size,
    .elements = {element_routines<Word, float>(), element_routines<Word, bf16>(),
                 element_routines<Word, f16>()},
    .transpose = &transpose,
    .add_rows = &add_rows,
    .dot_rows = &dot_rows,
    .dot = &dot<Word>,
    .sum_over_keys = &sum_over_keys<Word>,
    .sum_over_lanes = &sum_over_lanes<Word>,
    .add_mean_of_keys = &add_mean_of_keys<Word>,
    .hide_by_bias = &hide_by_bias,
    .apply_options = &apply_options,
    .draw_dropout = &draw_dropout,
    .softmax = &softmax<Word>,
    .softmax_gradient = &softmax_gradient<Word>,
};

template <Element KV>
Engine engine() {
  const Routines* for_bf16 = &routines<FloatWord>;
  if constexpr (HWY_NATIVE_DOT_BF16 != 0 || HWY_TARGET == emulates_bf16_product) {
    if (uses_bf16_product(HWY_NATIVE_DOT_BF16 != 0)) for_bf16 = &routines<PairWord>;
  }
  return {.target = hwy::TargetName(HWY_TARGET),
          .floats = &routines<FloatWord>,
          .bf16_pairs = for_bf16,
          .decode = {&decode_dot<KV>, &decode_sum<KV>}};
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
