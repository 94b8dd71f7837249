#include "steps.h"

#include <atomic>

#include "indexer.h"
#include "pairs.h"

namespace flashway::python {
namespace {

std::atomic<Index> calls = 0;
std::atomic<std::chrono::steady_clock::rep> busy_ticks = 0;
std::atomic<std::chrono::steady_clock::rep> last_end = 0;

/// Frameworks pass their masks as a bias of 0 and of -inf or the lowest number.
void take_bias_as_mask(Request& request) {
  detail::Call& call = request.call;
  if (!call.bias.given() || call.bias_before) return;
  const bool bias_alone_hides = !request.is_masked && !call.lengths.given();
  call.additive_mask = detail::AdditiveMaskRule{
      .lowest_hides_beside_zero = !call.finite_bias_hides && bias_alone_hides &&
                                  call.options.bias_order == BiasOrder::after_cap,
      .leaves_true_biases = true};
}

void forward(Request& request, CallReader& reader) {
  detail::Call& call = request.call;
  request.read_results(reader);
  const MaskExtent extent = detail::validate_forward(call);
  take_bias_as_mask(request);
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
  if (!wanted.has(d_bias)) take_bias_as_mask(request);
  detail::run_backward(call, d, detail::erase_mask(request.mask, extent));
}

void weights(Request& request, CallReader& reader) {
  request.read_lse(reader);
  const detail::PairTensor result = reader.array().pairs();
  const MaskExtent extent = detail::validate_weights(request.call, result);
  take_bias_as_mask(request);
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
  if (step == Step::forward || step == Step::backward || step == Step::weights ||
      step == Step::top_keys || step == Step::key_scores)
    counted.emplace();
  Request request(reader);
  request.call.options.executor = threads;
  const ThreadScratch scratch(request.call.options);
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
    case Step::top_keys:
    case Step::key_scores:
    case Step::check_indexer:
    case Step::reference_top_keys:
    case Step::reference_key_scores:
      return run_indexer(step, request, reader);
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
