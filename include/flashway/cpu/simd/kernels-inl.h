// One instruction set's table of kernels.
#ifndef FLASHWAY_SIMD_KERNELS_INL_H
#define FLASHWAY_SIMD_KERNELS_INL_H

#include "flashway/cpu/simd/cell-inl.h"
#include "flashway/cpu/simd/logits-inl.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/softmax-inl.h"
#include "flashway/cpu/simd/tensor_rows-inl.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

template <Element T>
inline constexpr ElementKernels element_kernels{&read_rows<T>, &all_at_most<T>,
                                                &scan_additive_mask<T>, &write_rows<T>};

inline const char* name_of(Target /*target*/) {
  if (HWY_ARCH_ARM_A64) return has_bf16_instructions() ? "NEON_BF16" : "NEON";
  const bool is_past_its_name = HWY_NATIVE_DOT_BF16 == 0 && has_bf16_instructions();
  return hwy::TargetName(is_past_its_name ? HWY_AVX3_ZEN4 : HWY_TARGET);
}

inline const Kernels& kernels_of(Target /*target*/) {
  static constexpr Kernels kernels{
      .vector_lanes = vector_lanes,
      .elements = {element_kernels<float>, element_kernels<bf16>, element_kernels<f16>},
      .transpose = &transpose,
      .add_rows = &add_rows,
      .scale_rows = &scale_rows,
      .spread_diagonals = &spread_diagonals,
      .multiply_tile = &multiply_tile,
      .any_at_most = &any_at_most,
      .hide_by_bias = &hide_by_bias,
      .apply_options = &apply_options,
      .draw_dropout = &draw_dropout,
      .raise_max = &raise_max,
      .exp_and_sum = &exp_and_sum_as<FloatCell>,
      .finish_softmax = &finish_softmax,
  };
  return kernels;
}

inline const PairKernels& pair_kernels_of(Target /*target*/) {
  static constexpr PairKernels kernels{&add_to_tensor, &add_diagonals, &normalise};
  return kernels;
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_KERNELS_INL_H
#include "flashway/cpu/simd/kernels-inl.h"
#endif
#endif
