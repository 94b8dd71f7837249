#include "steps.h"

#include <atomic>

#include "additive_mask.h"
#include "pairs.h"

namespace flashway::python {
namespace {

std::atomic<Index> calls = 0;
std::atomic<std::chrono::steady_clock::rep> busy_ticks = 0;
std::atomic<std::chrono::steady_clock::rep> last_end = 0;

LowestBias lowest_bias_of(const Request& request) {
  const detail::Call& call = request.call;
  if (call.finite_bias_hides) return LowestBias::hides;
  const bool bias_alone_hides = !request.is_masked && !call.lengths.given();
  return bias_alone_hides && call.options.bias_order == BiasOrder::after_cap
             ? LowestBias::hides_beside_zero
             : LowestBias::is_added;
}

/// For a call that has passed validation.
void turn_bias_into_mask(Request& request) {
  detail::Call& call = request.call;
  if (!call.bias.given() || call.bias_before || detail::is_empty(call.bias.shape)) return;
  Executor* const threads = call.options.executor;
  const BiasAsMask found =
      as_mask(call.bias, lowest_bias_of(request), threads ? *threads : default_executor());
  if (!found.bias_is_needed) call.bias = {};
  if (!found.mask) return;
  request.mask = request.mask & *found.mask;
  call.mask_traits = request.mask.traits();
}

void forward(Request& request, CallReader& reader) {
  detail::Call& call = request.call;
  call.out = request.next_tensor(reader);
  if (reader.has_arrays()) call.lse = reader.array().span<float>();
  const MaskExtent extent = detail::validate_forward(call);
  turn_bias_into_mask(request);
  detail::run_forward(call, detail::erase_mask(request.mask, extent));
}

void backward(Request& request, Wanted wanted, CallReader& reader) {
  detail::Call& call = request.call;
  using enum codes::Wanted;
  call.blocks = request.backward_blocks;
  call.out = request.next_tensor(reader);
  request.read_lse(reader);
  detail::GradientCall d;
  d.out = request.next_tensor(reader);
  if (wanted.has(d_lse)) d.lse = reader.floats();
  if (wanted.has(d_q)) d.q = request.next_tensor(reader);
  if (wanted.has(d_k)) d.k = request.next_tensor(reader);
  if (wanted.has(d_v)) d.v = request.next_tensor(reader);
  if (wanted.has(d_bias)) d.bias = reader.array().pairs();
  if (wanted.has(d_sinks)) d.sinks = reader.array().span<float>();
  const MaskExtent extent = detail::validate_backward(call, d);
  if (!wanted.has(d_bias)) turn_bias_into_mask(request);
  detail::run_backward(call, d, detail::erase_mask(request.mask, extent));
}

void weights(Request& request, CallReader& reader) {
  request.read_lse(reader);
  const detail::PairTensor result = reader.array().pairs();
  const MaskExtent extent = detail::validate_weights(request.call, result);
  turn_bias_into_mask(request);
  detail::run_weights(request.call, result, detail::erase_mask(request.mask, extent));
}

void pairs(const Request& request, CallReader& reader) {
  const MaskExtent extent = detail::validate_inputs(request.call);
  const Ints first_query = reader.ints();
  require(first_query.size() == 1, "expected one number for the first query of a chunk");
  const Array& alibi = reader.array();
  PairWriter(request.call, first_query[0], alibi, reader.array())
      .write(detail::erase_mask(request.mask, extent));
}

}  // namespace

void run_step(Step step, Wanted wanted, CallReader& reader, Executor* threads) {
  std::optional<KernelCall> counted;
  if (step == Step::forward || step == Step::backward || step == Step::weights) counted.emplace();
  Request request(reader);
  request.call.options.executor = threads;
  switch (step) {
    case Step::forward:
      return forward(request, reader);
    case Step::backward:
      return backward(request, wanted, reader);
    case Step::weights:
      return weights(request, reader);
    case Step::pairs:
      return pairs(request, reader);
    case Step::reference:
      return run_reference(request, wanted, reader);
    case Step::check:
      const MaskExtent extent = detail::validate_inputs(request.call);
      return detail::validate_pages(request.call, detail::erase_mask(request.mask, extent));
  }
}

KernelCall::~KernelCall() {
  if (std::uncaught_exceptions() > exceptions_) return;
  const auto end = std::chrono::steady_clock::now().time_since_epoch().count();
  const auto begin = std::max(start_.time_since_epoch().count(), last_end.exchange(end));
  busy_ticks += std::max(end, begin) - begin;
  ++calls;
}

Index KernelCall::count() { return calls; }

double KernelCall::seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::duration(busy_ticks)).count();
}

}  // namespace flashway::python
