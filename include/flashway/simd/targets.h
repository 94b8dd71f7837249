// Which instruction sets this CPU can run.
#pragma once

#include <hwy/targets.h>

#include <atomic>
#include <cstdint>

namespace flashway::detail {

/// Highway's bits of the targets that calls may use. Tests and benchmarks narrow it.
inline std::atomic<std::int64_t> allowed_targets = ~std::int64_t{0};

inline std::int64_t usable_targets() {
  // Asked once: CPUID takes microseconds in a virtual machine.
  static const std::int64_t supported = [] {
    const std::int64_t targets = hwy::SupportedTargets();
    // Asking resets the program's own dispatch, and Highway expects the caller to set it again.
    hwy::GetChosenTarget().Update(targets);
    return targets;
  }();
  return supported & allowed_targets.load(std::memory_order_relaxed);
}

}  // namespace flashway::detail
