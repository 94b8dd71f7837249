// Chooses the instruction sets, or *targets*, to compile for, and has Highway define its operations
// for each.
//
// Highway's own foreach_target.h is meant for a .cc file: it runs once a file, builds every target,
// and leaves its include guards flipped. This header runs the same protocol over a short list, and
// then hands Highway back as it found it. begin.h says how an -inl.h file uses the result.
#pragma once

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error \
    "flashway's kernels need infinities and exact rounding, which -ffast-math removes. Link flashway::compiled, which builds them with flags of their own."
#endif
#ifdef HIGHWAY_HWY_FOREACH_TARGET_H_
#error \
    "This file runs Highway's foreach_target.h, so header-only flashway cannot add its targets. Link flashway::compiled, or call flashway from another file."
#endif

#include <hwy/highway.h>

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

// Lower bits are better targets. One target serves all of AVX-512, and one all of NEON: their few
// later instructions are written as assembly, and chosen at run time.
#define FLASHWAY_ADDS(target) ((HWY_TARGETS & (target)) != 0 && (target) < FLASHWAY_BASELINE)

#if FLASHWAY_BASELINE != HWY_STATIC_TARGET
#define FLASHWAY_TARGET FLASHWAY_BASELINE
#include "flashway/cpu/simd/target/define_operations.h"
#endif
namespace flashway::detail::FLASHWAY_BUILD {
namespace HWY_NAMESPACE {}
namespace baseline = HWY_NAMESPACE;
}  // namespace flashway::detail::FLASHWAY_BUILD

#if FLASHWAY_ADDS(HWY_AVX2)
#define FLASHWAY_TARGET HWY_AVX2
#include "flashway/cpu/simd/target/define_operations.h"
#endif
#if FLASHWAY_ADDS(HWY_AVX3)
#define FLASHWAY_TARGET HWY_AVX3
#include "flashway/cpu/simd/target/define_operations.h"
#endif

// Highway's guards flip with each target. After an odd number of them, the next Highway header that
// the user includes would be skipped, so pass through one more target that nothing uses.
#ifdef HWY_TARGET_TOGGLE
#define FLASHWAY_TARGET HWY_SCALAR
#include "flashway/cpu/simd/target/define_operations.h"
#endif

#include "flashway/cpu/simd/target/set_macros.h"
