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

// The kernels keep vectors in arrays, which scalable vectors do not allow: SVE machines use NEON.
#if HWY_ARCH_ARM_A64 && (HWY_STATIC_TARGET & HWY_ALL_SVE)
#define FLASHWAY_BASELINE HWY_NEON_WITHOUT_AES
#elif HWY_HAVE_SCALABLE || HWY_STATIC_TARGET == HWY_SCALAR
#error "flashway needs fixed-width vectors of at least 128 bits, such as SSE2 or NEON."
#else
#define FLASHWAY_BASELINE HWY_STATIC_TARGET
#endif

// Files with different -march flags compile different code, which must not share symbols.
#if HWY_STATIC_TARGET == HWY_SSE2 || HWY_STATIC_TARGET == HWY_NEON_WITHOUT_AES
#define FLASHWAY_BUILD portable
#elif HWY_STATIC_TARGET == HWY_AVX2
#define FLASHWAY_BUILD from_avx2
#elif HWY_STATIC_TARGET < HWY_AVX2
#define FLASHWAY_BUILD from_avx512
#else
#define FLASHWAY_BUILD from_other
#endif

// Lower bits are better targets.
#define FLASHWAY_ADDS(target) ((HWY_TARGETS & (target)) != 0 && (target) < FLASHWAY_BASELINE)

// The target whose code the matmuls that use no bf16 instruction share.
#define FLASHWAY_WITHOUT_BF16 HWY_NAMESPACE

#if FLASHWAY_BASELINE != HWY_STATIC_TARGET
#undef HWY_TARGET
#define HWY_TARGET FLASHWAY_BASELINE
#include "flashway/cpu/next_target-inl.h"
#endif
#include "flashway/cpu/per_target-inl.h"
namespace flashway::detail::FLASHWAY_BUILD {
namespace baseline = HWY_NAMESPACE;
}  // namespace flashway::detail::FLASHWAY_BUILD

#if FLASHWAY_ADDS(HWY_AVX2)
#undef HWY_TARGET
#define HWY_TARGET HWY_AVX2
#include "flashway/cpu/next_target-inl.h"
#include "flashway/cpu/per_target-inl.h"
#endif

#if FLASHWAY_ADDS(HWY_AVX3)
#undef HWY_TARGET
#define HWY_TARGET HWY_AVX3
#include "flashway/cpu/next_target-inl.h"
#include "flashway/cpu/per_target-inl.h"
#endif

#if FLASHWAY_ADDS(HWY_AVX3_ZEN4)
#if FLASHWAY_ADDS(HWY_AVX3)
#undef FLASHWAY_WITHOUT_BF16
#define FLASHWAY_WITHOUT_BF16 N_AVX3
#endif
#undef HWY_TARGET
#define HWY_TARGET HWY_AVX3_ZEN4
#include "flashway/cpu/next_target-inl.h"
#include "flashway/cpu/per_target-inl.h"
#endif

#if FLASHWAY_ADDS(HWY_NEON_BF16)
#undef HWY_TARGET
#define HWY_TARGET HWY_NEON_BF16
#include "flashway/cpu/next_target-inl.h"
#include "flashway/cpu/per_target-inl.h"
#endif

// Highway's guards flip with each target. After an odd number of them, the next Highway header that
// the user includes would be skipped, so pass through one more target that nothing uses.
#ifdef HWY_TARGET_TOGGLE
#undef HWY_TARGET
#define HWY_TARGET HWY_SCALAR
#include "flashway/cpu/next_target-inl.h"
#endif

#undef HWY_TARGET
#define HWY_TARGET HWY_STATIC_TARGET
#undef HWY_SET_MACROS_PER_TARGET
#include <hwy/ops/set_macros-inl.h>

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

#undef FLASHWAY_ADDS
#undef FLASHWAY_BASELINE
#undef FLASHWAY_BUILD
#undef FLASHWAY_WITHOUT_BF16
