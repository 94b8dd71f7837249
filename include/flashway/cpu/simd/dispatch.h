// Picks an instruction set at run time.
#pragma once

#include <cstdint>

#include "flashway/cpu/simd/targets.h"
#include "flashway/cpu/simd/vector-inl.h"

namespace flashway::detail {
namespace FLASHWAY_BUILD {

/// Calls `pick` with the Target of the best instruction set that this build has and this CPU runs.
template <class Pick>
auto on_best_target(const Pick& pick) {
#if FLASHWAY_ADDS(HWY_AVX3)
  if ((usable_targets() & (HWY_AVX3 | with_avx512_bf16)) != 0) return pick(N_AVX3::Target());
#endif
#if FLASHWAY_ADDS(HWY_AVX2)
  if ((usable_targets() & HWY_AVX2) != 0) return pick(N_AVX2::Target());
#endif
  return pick(baseline::Target());
}

}  // namespace FLASHWAY_BUILD

using FLASHWAY_BUILD::on_best_target;

}  // namespace flashway::detail
