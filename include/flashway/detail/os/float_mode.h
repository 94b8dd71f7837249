// Gives a thread the default floating-point mode for the length of a call.
#pragma once

#include <atomic>
#include <cfenv>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace flashway::detail {

enum class Subnormals { kept, may_be_flushed };

#ifdef __x86_64__

/// The mode of the vector unit, which does all float and double arithmetic but a few library calls.
class SseMode {
 public:
  /// Flushing lets subnormal results be 0, which spares x86 CPUs their slow path.
  explicit SseMode(Subnormals subnormals = Subnormals::kept) {
    set(subnormals == Subnormals::kept ? 0x1f80 : 0x9f80);
  }
  SseMode(const SseMode&) = delete;
  SseMode& operator=(const SseMode&) = delete;
  ~SseMode() { set(saved_); }

 private:
  static void set(unsigned mode) {
    std::atomic_signal_fence(std::memory_order_seq_cst);  // No load or store moves across.
    _mm_setcsr(mode);
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }

  unsigned saved_ = _mm_getcsr();
};

#endif

/// While it lives, the thread rounds to nearest, keeps subnormals and traps nothing. Then it gets
/// its own mode and flags back.
class WholeFloatMode {
 public:
  explicit WholeFloatMode(Subnormals /*subnormals*/ = Subnormals::kept) {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  WholeFloatMode(const WholeFloatMode&) = delete;
  WholeFloatMode& operator=(const WholeFloatMode&) = delete;
  ~WholeFloatMode() { std::fesetenv(&saved_); }

 private:
#if defined(__x86_64__) && defined(_WIN32)
  SseMode vector_unit_;  ///< MinGW's default environment leaves this unit as it was.
#endif
  std::fenv_t saved_{};
};

#if defined(__x86_64__) && !defined(_WIN32)
/// The same for the kernels, without the x87 unit, which takes 300 ns to save. Only MinGW's exp and
/// log use that, and the compiler's scalar conversions to f16.
using FloatMode = SseMode;
#else
using FloatMode = WholeFloatMode;
#endif

}  // namespace flashway::detail
