// The kinds of matmul that need no scales: floats, which serve every call, and pairs of bf16.
#ifndef FLASHWAY_MATMUL_PANEL_INL_H
#define FLASHWAY_MATMUL_PANEL_INL_H

#include "flashway/cpu/matmul/panel_backward-inl.h"
#include "flashway/cpu/matmul/panel_forward-inl.h"
#include "flashway/cpu/schedule/task.h"
#include "flashway/cpu/simd/bf16_cell-inl.h"
#include "flashway/cpu/simd/cell-inl.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// A kind of matmul on packed panels, which needs nothing but a cell type like FloatCell.
template <class Cell>
struct PanelMatmul {
  using Forward = PanelForward<Cell>;
  using Backward = PanelBackward<Cell>;
  static constexpr Arithmetic arithmetic = Arithmetic::all(Cell::rounding);

  static MatmulTraits traits(const Call& /*call*/) {
    return {.arithmetic = arithmetic, .numbers_per_cell = Cell::size};
  }
};

struct FloatMatmul : PanelMatmul<FloatCell> {
  static constexpr bool is_built = true;
  static constexpr Reach least_reach = Reach::floats;
};

struct Bf16Matmul : PanelMatmul<Bf16Cell> {
  static constexpr bool is_built = Bf16Cell::is_built;
  static constexpr Reach least_reach = Reach::bf16;
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_PANEL_INL_H
#include "flashway/cpu/matmul/panel-inl.h"
#endif
#endif
