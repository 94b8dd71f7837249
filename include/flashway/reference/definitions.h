// Defines what entry.h declares.
#pragma once

#include "flashway/reference/checker.h"
#include "flashway/reference/entry.h"

namespace flashway::detail {

FLASHWAY_REFERENCE_ENTRY void run_reference(const Call& call, const Extras& extras,
                                            const ErasedMask& mask) {
  const WholeFloatMode mode;
  validate_pages(call, mask);
  const NaiveResults exact = NaiveAttention(call, extras, mask).run();
  for_each_result(call, extras, exact, [&](const char* /*name*/, const auto& tensor, auto result) {
    write_all(exact.*result, tensor);
  });
}

FLASHWAY_REFERENCE_ENTRY reference::Report check_results(const Call& call, const Extras& extras,
                                                         const ErasedMask& mask) {
  const WholeFloatMode mode;
  validate_pages(call, mask);
  Checker checker(call, extras, mask);
  reference::Report report;
  for_each_result(
      call, extras, checker.exact(), [&](const char* name, const auto& tensor, auto result) {
        report.tensors.push_back(checker.check(name, read_all(tensor), tensor.type, result));
      });
  return report;
}

FLASHWAY_REFERENCE_ENTRY reference::Difference compare_tensors(const Tensor& got,
                                                               const Tensor& want) {
  const WholeFloatMode mode;
  require(got.shape == want.shape, "compare was given the shapes ", got.shape, " and ", want.shape,
          "; expected the same");
  check_layout("compare's first view", got.data, got.shape, got.strides, size_of(got.type));
  check_layout("compare's second view", want.data, want.shape, want.strides, size_of(want.type));
  const Doubles first = read_all(got);
  const Doubles second = read_all(want);
  return worst_of("tensor", first.sizes, [&](std::size_t flat) {
    return Comparison(first.values[flat], second.values[flat], 0, got.type, /*is_lse=*/false);
  });
}

}  // namespace flashway::detail
