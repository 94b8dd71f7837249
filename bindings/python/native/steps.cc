#include "steps.h"

#include <atomic>

#include "additive_mask.h"

namespace flashway::python {
namespace {

std::atomic<Index> calls = 0;

/// For a call that has passed validation.
void turn_bias_into_mask(Request& request) {
  detail::Call& call = request.call;
  if (!call.bias.given() || call.bias_before || detail::is_empty(call.bias.shape)) return;
  Executor* const threads = call.options.executor;
  const std::optional<AnyMask> mask = as_mask(call.bias, threads ? *threads : default_executor());
  if (!mask) return;
  call.bias = {};
  request.mask = request.mask & *mask;
  call.mask_traits = request.mask.traits();
}

void forward(Request& request, Program& program) {
  detail::Call& call = request.call;
  call.out = request.next_tensor(program);
  if (program.has_arrays()) call.lse = program.array().span<float>();
  const MaskExtent extent = detail::validate_forward(call);
  turn_bias_into_mask(request);
  detail::run_forward(call, detail::make_oracle(request.mask, extent));
}

void backward(Request& request, Wanted wanted, Program& program) {
  detail::Call& call = request.call;
  call.blocks = request.backward_blocks;
  call.out = request.next_tensor(program);
  request.read_lse(program);
  detail::GradientCall d;
  d.out = request.next_tensor(program);
  if (wanted.lse()) d.lse = program.floats();
  if (wanted.q()) d.q = request.next_tensor(program);
  if (wanted.k()) d.k = request.next_tensor(program);
  if (wanted.v()) d.v = request.next_tensor(program);
  if (wanted.bias()) d.bias = program.array().pairs();
  if (wanted.sinks()) d.sinks = program.array().span<float>();
  const MaskExtent extent = detail::validate_backward(call, d);
  if (!wanted.bias()) turn_bias_into_mask(request);
  detail::run_backward(call, d, detail::make_oracle(request.mask, extent));
}

void weights(Request& request, Program& program) {
  request.read_lse(program);
  const detail::PairTensor result = program.array().pairs();
  const MaskExtent extent = detail::validate_weights(request.call, result);
  turn_bias_into_mask(request);
  detail::run_weights(request.call, result, detail::make_oracle(request.mask, extent));
}

}  // namespace

void run_step(Step step, Wanted wanted, Program& program, Executor* threads) {
  Request request(program);
  request.call.options.executor = threads;
  if (step == Step::reference) return run_reference(request, wanted, program);
  if (step == Step::check) {
    const MaskExtent extent = detail::validate_inputs(request.call);
    return detail::validate_pages(request.call, detail::make_oracle(request.mask, extent));
  }
  if (step == Step::forward) forward(request, program);
  if (step == Step::backward) backward(request, wanted, program);
  if (step == Step::weights) weights(request, program);
  count_kernel_call();
}

Index kernel_calls() { return calls; }
void count_kernel_call() { calls.fetch_add(1, std::memory_order_relaxed); }

}  // namespace flashway::python
