// Includes FLASHWAY_PER_TARGET for each instruction set that matters, and FLASHWAY_ENTER_TARGET
// after each change of HWY_TARGET. It leaves its macros defined, until end_targets-inl.h.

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

// NEON needs no attribute where the file's flags have SVE. Highway 1.4 would give it "+nosve" under
// g++ 12 and 13, and nothing that is compiled with those flags could then be inlined into it.
#if FLASHWAY_BASELINE != HWY_STATIC_TARGET
#undef HWY_TARGET
#define HWY_TARGET FLASHWAY_BASELINE
#pragma push_macro("HWY_DISABLE_ATTR")
#undef HWY_DISABLE_ATTR
#define HWY_DISABLE_ATTR
#include FLASHWAY_ENTER_TARGET
#pragma pop_macro("HWY_DISABLE_ATTR")
#endif
#include FLASHWAY_PER_TARGET
namespace flashway::detail::FLASHWAY_BUILD {
namespace baseline = HWY_NAMESPACE;
}  // namespace flashway::detail::FLASHWAY_BUILD

#if FLASHWAY_ADDS(HWY_AVX2)
#undef HWY_TARGET
#define HWY_TARGET HWY_AVX2
#include FLASHWAY_ENTER_TARGET
#include FLASHWAY_PER_TARGET
#endif

#if FLASHWAY_ADDS(HWY_AVX3)
#undef HWY_TARGET
#define HWY_TARGET HWY_AVX3
#include FLASHWAY_ENTER_TARGET
#include FLASHWAY_PER_TARGET
#endif

#if FLASHWAY_ADDS(HWY_AVX3_ZEN4)
#if FLASHWAY_ADDS(HWY_AVX3)
#undef FLASHWAY_WITHOUT_BF16
#define FLASHWAY_WITHOUT_BF16 N_AVX3
#endif
#undef HWY_TARGET
#define HWY_TARGET HWY_AVX3_ZEN4
#include FLASHWAY_ENTER_TARGET
#include FLASHWAY_PER_TARGET
#endif

#if FLASHWAY_ADDS(HWY_NEON_BF16)
#undef HWY_TARGET
#define HWY_TARGET HWY_NEON_BF16
#include FLASHWAY_ENTER_TARGET
#include FLASHWAY_PER_TARGET
#endif
