// The matmuls on pairs of bf16, for CPUs whose bf16 instruction is faster than float.
#ifndef FLASHWAY_MATMUL_BF16_INL_H
#define FLASHWAY_MATMUL_BF16_INL_H

#include "flashway/cpu/matmul/float-inl.h"
#include "flashway/cpu/simd/bf16_cell-inl.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

struct Bf16Matmul : PanelMatmul<Bf16Cell> {
  static constexpr bool is_built = Bf16Cell::is_built;
  static constexpr Reach least_reach = Reach::bf16;
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_BF16_INL_H
#include "flashway/cpu/matmul/bf16-inl.h"
#endif
#endif
