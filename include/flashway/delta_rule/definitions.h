// Defines what call.h declares: for each header-only user, or once in flashway::compiled.
#pragma once

#include "flashway/cpu/simd/dispatch.h"
#include "flashway/delta_rule/backward-inl.h"
#include "flashway/delta_rule/forward-inl.h"
#include "flashway/delta_rule/tasks.h"
#include "flashway/delta_rule/validate.h"

namespace flashway::detail {

FLASHWAY_ENTRY void run_delta_forward(const DeltaCall& call, const DeltaResults& results) {
  validate(call, results);
  on_best_target([&](auto target) { delta_forward_on(target, call, results); });
  zero_unused_rows(call, results.out);
}

FLASHWAY_ENTRY void run_delta_backward(const DeltaCall& call, const DeltaGradients& d) {
  validate(call, d);
  on_best_target([&](auto target) { delta_backward_on(target, call, d); });
  for (const Tensor& gradient : {d.q, d.k, d.v, d.g, d.beta}) zero_unused_rows(call, gradient);
}

}  // namespace flashway::detail
