// The reference, with its results left in double.
#include <algorithm>

#include "flashway/reference/naive.h"
#include "steps.h"

namespace flashway::python {

void run_reference(const Request& request, Wanted wanted, Program& program) {
  const detail::WholeFloatMode mode;
  const detail::Call& call = request.call;
  const auto mask = detail::make_oracle(request.mask, detail::validate_inputs(call));
  detail::validate_pages(call, mask);
  if (wanted.weights()) {
    const Array& result = program.array();
    detail::PairTensor shape;
    shape.shape = result.pair_view<double>().shape();
    std::ranges::copy(detail::NaiveAttention(call, {.weights = &shape}, mask).run().weights.values,
                      result.span<double>().begin());
    return;
  }
  const bool backward = wanted.bits != 0;
  detail::GradientCall d;
  if (backward) d.out = request.next_tensor(program);
  if (wanted.lse()) d.lse = program.floats();

  const detail::NaiveResults exact =
      detail::NaiveAttention(call, {.d = backward ? &d : nullptr}, mask).run();
  const auto write_if = [&](bool asked, const detail::Doubles& result) {
    if (asked) std::ranges::copy(result.values, program.array().span<double>().begin());
  };
  write_if(!backward, exact.out);
  write_if(!backward, exact.lse);
  write_if(wanted.q(), exact.d_q);
  write_if(wanted.k(), exact.d_k);
  write_if(wanted.v(), exact.d_v);
  write_if(wanted.bias(), exact.d_bias);
  write_if(wanted.sinks(), exact.d_sinks);
}

}  // namespace flashway::python
