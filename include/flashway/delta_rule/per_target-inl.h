// The delta rule's code for one instruction set. definitions.h includes it once for each.

// Each part uses the ones before it.
// clang-format off
#include "flashway/delta_rule/rows-inl.h"
#include "flashway/delta_rule/chunk-inl.h"
#include "flashway/delta_rule/step-inl.h"
#include "flashway/delta_rule/forward-inl.h"
#include "flashway/delta_rule/chunk_gradients-inl.h"
#include "flashway/delta_rule/backward-inl.h"
// clang-format on

namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

inline void delta_forward_on(Target /*target*/, const DeltaCall& call,
                             const DeltaResults& results) {
  run_forward_tasks<without_bf16::DeltaForward>(call, results);
}

inline void delta_backward_on(Target /*target*/, const DeltaCall& call, const DeltaGradients& d) {
  run_backward_tasks<without_bf16::DeltaBackward>(call, d);
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
