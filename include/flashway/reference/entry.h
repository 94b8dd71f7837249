// The functions behind reference.h.
#pragma once

#include "flashway/detail/entry.h"
#include "flashway/reference/compare.h"

// flashway's own tests build them once, as they take long to compile.
#ifdef FLASHWAY_COMPILED_REFERENCE
#define FLASHWAY_REFERENCE_ENTRY
#else
#define FLASHWAY_REFERENCE_ENTRY inline
#endif

namespace flashway::detail {

/// What the reference computes besides the output and lse.
struct Extras {
  const GradientCall* d = nullptr;
  const PairTensor* weights = nullptr;
};

/// Writes forward's results, or else the extras. These two take a valid call.
FLASHWAY_REFERENCE_ENTRY void run_reference(const Call& call, const Extras& extras,
                                            const ErasedMask& mask);
FLASHWAY_REFERENCE_ENTRY reference::Report check_results(const Call& call, const Extras& extras,
                                                         const ErasedMask& mask);

FLASHWAY_REFERENCE_ENTRY reference::Difference compare_tensors(const Tensor& got,
                                                               const Tensor& want);

}  // namespace flashway::detail
