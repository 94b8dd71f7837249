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

template <class Cell, Element T>
inline constexpr ElementRoutines element_routines{&read_rows<T>, &pack<Cell, T>, &write_rows<T>};

template <class Cell>
inline constexpr Routines routines{
    .per_cell = Cell::size,
    .elements = {element_routines<Cell, float>, element_routines<Cell, bf16>,
                 element_routines<Cell, f16>},
    .transpose = &transpose,
    .add_rows = &add_rows,
    .dot_rows = &dot_rows,
    .dot = &dot<Cell>,
    .sum_over_keys = &sum_over_keys<Cell>,
    .sum_over_lanes = &sum_over_lanes<Cell>,
    .add_mean_of_keys = &add_mean_of_keys<Cell>,
    .hide_by_bias = &hide_by_bias,
    .apply_options = &apply_options,
    .draw_dropout = &draw_dropout,
    .raise_max = &raise_max,
    .weigh = &weigh<Cell>,
    .softmax_gradient = &softmax_gradient<Cell>,
};

inline constexpr std::array<DecodeRoutines, 3> decode_routines{{
    {&decode_dot<float>, &decode_sum<float>},
    {&decode_dot<bf16>, &decode_sum<bf16>},
    {&decode_dot<f16>, &decode_sum<f16>},
}};

/// A template, so that a target compiles only the routines that it can use.
template <bool HasPairs = HWY_NATIVE_DOT_BF16 != 0 || HWY_TARGET == emulates_bf16_product>
Engine engine() {
  const Routines* for_bf16 = &routines<FloatCell>;
  if constexpr (HasPairs) {
    if (uses_bf16_product(HWY_NATIVE_DOT_BF16 != 0)) for_bf16 = &routines<PairCell>;
  }
  return {.target = hwy::TargetName(HWY_TARGET),
          .floats = &routines<FloatCell>,
          .bf16_pairs = for_bf16,
          .decode = &decode_routines};
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
