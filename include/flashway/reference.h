// Naive attention in double precision, to test against. It needs memory for a whole score matrix.
#pragma once

#include <type_traits>

#include "flashway/attention.h"
#include "flashway/reference/compare.h"

namespace flashway::reference {

/// flashway::forward(), computed in double and rounded at the end. It has no blocks and no threads.
template <class T = float, class KV = T, Mask M = Full>
void forward(const Inputs<T, KV>& in, const Outputs<T>& result, const M& mask = {},
             const Options& options = {}) {
  const detail::Call call = detail::describe(in, result, mask, options, {});
  const auto oracle = detail::make_oracle(mask, detail::validate_forward(call));
  const auto exact = detail::NaiveAttention<double>(call, nullptr, oracle).run();
  detail::write_all(exact.out, call.out);
  detail::write_all(exact.lse, detail::as_tensor(call.lse, exact.lse.sizes));
}

/// flashway::backward(), computed in double from the inputs alone: `result` is only checked.
template <class T = float, Mask M>
void backward(const Inputs<T>& in, const Outputs<const std::type_identity_t<T>>& result,
              const Gradients<T>& gradients, const M& mask, const Options& options = {}) {
  const detail::Call call = detail::describe(in, result, mask, options, {});
  const detail::GradientCall d = detail::describe(gradients);
  const auto oracle = detail::make_oracle(mask, detail::validate_backward(call, d));
  const auto exact = detail::NaiveAttention<double>(call, &d, oracle).run();
  detail::write_all(exact.d_q, d.q);
  detail::write_all(exact.d_k, d.k);
  detail::write_all(exact.d_v, d.v);
  detail::write_all(exact.d_bias, d.bias);
  detail::write_all(exact.d_sinks, detail::as_tensor(d.sinks, exact.d_sinks.sizes));
}

/// The largest difference between two tensors of one shape, and where it is.
template <class Got, class Want>
Difference compare(const View<Got>& got, const View<Want>& want) {
  detail::require(got.shape() == want.shape(), "compare was given the shapes ", got.shape(),
                  " and ", want.shape(), "; expected the same");
  detail::check_layout("compare's first view", got.data(), got.shape(), got.strides(), sizeof(Got));
  detail::check_layout("compare's second view", want.data(), want.shape(), want.strides(),
                       sizeof(Want));
  const detail::Tensor first = detail::erase(got);
  return detail::difference("tensor", detail::read_all(first),
                            detail::read_all(detail::erase(want)), first.type);
}

/// Checks what some forward wrote to `result`. The tolerance is twice the error of naive attention
/// in the narrowest type in use (three times with a soft cap), plus a few epsilons of that type.
template <class T = float, class KV = T, Mask M = Full>
Report check_forward(const Inputs<T, KV>& in, const Outputs<const std::type_identity_t<T>>& result,
                     const M& mask = {}, const Options& options = {}) {
  const detail::Call call = detail::describe(in, result, mask, options, {});
  const auto oracle = detail::make_oracle(mask, detail::validate_forward(call));
  detail::Checker checker(call, nullptr, oracle);
  checker.check("out", call.out, &detail::NaiveResults::out);
  checker.check("lse", detail::as_tensor(call.lse, checker.exact().lse.sizes),
                &detail::NaiveResults::lse);
  return checker.report();
}

/// Checks what some backward wrote to `gradients`, with three times the error of naive attention.
template <class T = float, Mask M>
Report check_backward(const Inputs<T>& in, const Outputs<const std::type_identity_t<T>>& result,
                      const Gradients<T>& gradients, const M& mask, const Options& options = {}) {
  const detail::Call call = detail::describe(in, result, mask, options, {});
  const detail::GradientCall d = detail::describe(gradients);
  const auto oracle = detail::make_oracle(mask, detail::validate_backward(call, d));
  detail::Checker checker(call, &d, oracle);
  checker.check("dQ", d.q, &detail::NaiveResults::d_q);
  checker.check("dK", d.k, &detail::NaiveResults::d_k);
  checker.check("dV", d.v, &detail::NaiveResults::d_v);
  checker.check("dBias", d.bias, &detail::NaiveResults::d_bias);
  checker.check("dSinks", detail::as_tensor(d.sinks, checker.exact().d_sinks.sizes),
                &detail::NaiveResults::d_sinks);
  return checker.report();
}

}  // namespace flashway::reference
