// Compiles the SIMD code for each instruction set that matters, and picks one at run time.
//
// Highway's own foreach_target.h is meant for a .cc file: it runs once a file, builds every target,
// and leaves its include guards flipped. This header runs the same protocol over a short list, and
// then hands Highway back as it found it.
#pragma once

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error \
    "flashway's kernels need infinities and exact rounding, which -ffast-math removes. Link flashway::compiled, which builds them with flags of their own."
#endif
#ifdef HIGHWAY_HWY_FOREACH_TARGET_H_
#error \
    "This file runs Highway's foreach_target.h, so header-only flashway cannot add its targets. Link flashway::compiled, or call flashway from another file."
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "flashway/cpu/kv/whole_vector_reader.h"
#include "flashway/cpu/matmul/concept.h"
#include "flashway/cpu/simd/page_kernels.h"
#include "flashway/cpu/simd/targets.h"

#if HWY_MAJOR == 1 && HWY_MINOR < 2
#error "flashway needs Highway 1.2 or later."
#endif

#define FLASHWAY_PER_TARGET "flashway/cpu/per_target-inl.h"
#define FLASHWAY_ENTER_TARGET "flashway/cpu/next_target-inl.h"
#include "flashway/cpu/each_target-inl.h"

// Highway's guards flip with each target. After an odd number of them, the next Highway header that
// the user includes would be skipped, so pass through one more target that nothing uses.
#ifdef HWY_TARGET_TOGGLE
#undef HWY_TARGET
#define HWY_TARGET HWY_SCALAR
#include "flashway/cpu/next_target-inl.h"
#endif

namespace flashway::detail {
namespace FLASHWAY_BUILD {

/// Calls `pick` with the Target of the best instruction set that this build has and this CPU runs.
template <class Pick>
auto on_best_target(const Pick& pick) {
  // A build for one target asks nothing, and so needs no more of Highway than its headers.
#if (HWY_TARGETS & (HWY_TARGETS - 1)) != 0
  [[maybe_unused]] const std::int64_t usable = usable_targets();
#endif
#if FLASHWAY_ADDS(HWY_AVX3_ZEN4)
  // Highway names this target for AMD alone, but Sapphire Rapids has all of its instructions.
  if ((usable & (HWY_AVX3_ZEN4 | HWY_AVX3_SPR)) != 0) return pick(N_AVX3_ZEN4::Target());
#endif
#if FLASHWAY_ADDS(HWY_AVX3)
  if ((usable & HWY_AVX3) != 0) return pick(N_AVX3::Target());
#endif
#if FLASHWAY_ADDS(HWY_AVX2)
  if ((usable & HWY_AVX2) != 0) return pick(N_AVX2::Target());
#endif
#if FLASHWAY_ADDS(HWY_NEON_BF16)
  if ((usable & HWY_NEON_BF16) != 0) return pick(N_NEON_BF16::Target());
#endif
  return pick(baseline::Target());
}

}  // namespace FLASHWAY_BUILD

using FLASHWAY_BUILD::on_best_target;

}  // namespace flashway::detail

#include "flashway/cpu/end_targets-inl.h"
