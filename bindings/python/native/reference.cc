// The reference, with its results left in double.
#include <algorithm>

#include "flashway/reference/naive.h"
#include "steps.h"

namespace flashway::python {

void run_reference(const Request& request, Wanted wanted, CallReader& reader) {
  using enum codes::Wanted;
  const detail::WholeFloatMode mode;
  const detail::Call& call = request.call;
  const auto mask = detail::erase_mask(request.mask, detail::validate_inputs(call));
  detail::validate_pages(call, mask);
  if (wanted.has(only_weights)) {
    const Array& result = reader.array();
    detail::PairTensor shape;
    shape.shape = result.pair_view<double>().shape();
    std::ranges::copy(detail::NaiveAttention(call, {.weights = &shape}, mask).run().weights.values,
                      result.span<double>().begin());
    return;
  }
  const bool backward = wanted.bits != 0;
  detail::GradientCall d;
  if (backward) d.out = request.next_tensor(reader);
  if (wanted.has(d_lse)) d.lse = reader.floats();

  const detail::NaiveResults exact =
      detail::NaiveAttention(call, {.d = backward ? &d : nullptr}, mask).run();
  const auto write_if = [&](bool asked, const detail::Doubles& result) {
    if (asked) std::ranges::copy(result.values, reader.array().span<double>().begin());
  };
  write_if(!backward, exact.out);
  write_if(!backward, exact.lse);
  write_if(wanted.has(d_q), exact.d_q);
  write_if(wanted.has(d_k), exact.d_k);
  write_if(wanted.has(d_v), exact.d_v);
  write_if(wanted.has(d_bias), exact.d_bias);
  write_if(wanted.has(d_sinks), exact.d_sinks);
}

}  // namespace flashway::python
