// The C interface's gated delta rule.
#include "flashway/delta_rule.h"

#include "arguments.h"
#include "status.h"

namespace flashway::c {
namespace {

detail::Tensor state_of(const char* name, flashway_tensor state) {
  std::swap(state.shape[1], state.shape[2]);
  std::swap(state.strides[1], state.strides[2]);
  return tensor_of(name, state);
}

void refuse_other_options(const flashway_options& o) {
  const char* const call = "the delta rule";
  refuse_options_of_attention(o, call);
  refuse_option(o.mask != nullptr, "a mask", call);
  refuse_option(o.positions != 0 || o.q_offset != 0 || o.kv_offset != 0 ||
                    o.q_offsets.data != nullptr || o.kv_offsets.data != nullptr,
                "positions", call);
}

detail::DeltaCall delta_call_of(const flashway_delta_rule_inputs* given, Settings& settings) {
  const flashway_delta_rule_inputs in = read_struct("inputs", given);
  refuse_other_options(settings.given);
  const Options options = settings.options();
  return {
      tensor_of("q", in.q),
      tensor_of("k", in.k),
      tensor_of("v", in.v),
      tensor_of("g", in.g),
      tensor_of("beta", in.beta),
      state_of("first_state", in.first_state),
      {{optional_ints_of("begins", in.begins), optional_ints_of("ends", in.ends)}, in.packed != 0},
      {options.scale, in.normalise != 0, options.executor, options.workspace}};
}

}  // namespace
}  // namespace flashway::c

namespace c = flashway::c;

flashway_status flashway_delta_rule_forward(const flashway_delta_rule_inputs* inputs,
                                            const flashway_delta_rule_outputs* outputs,
                                            const flashway_options* options) {
  return c::guarded([&] {
    c::Settings settings(options);
    const flashway_delta_rule_outputs result = c::read_struct("outputs", outputs);
    flashway::detail::run_delta_forward(
        c::delta_call_of(inputs, settings),
        {c::tensor_of("out", result.out), c::state_of("last_state", result.last_state)});
  });
}

flashway_status flashway_delta_rule_backward(const flashway_delta_rule_inputs* inputs,
                                             const flashway_delta_rule_gradients* gradients,
                                             const flashway_options* options) {
  return c::guarded([&] {
    c::Settings settings(options);
    const flashway_delta_rule_gradients d = c::read_struct("gradients", gradients);
    flashway::detail::run_delta_backward(
        c::delta_call_of(inputs, settings),
        {c::tensor_of("the gradient of out", d.out),
         c::state_of("the gradient of last_state", d.last_state),
         c::tensor_of("the gradient of q", d.q), c::tensor_of("the gradient of k", d.k),
         c::tensor_of("the gradient of v", d.v), c::tensor_of("the gradient of g", d.g),
         c::tensor_of("the gradient of beta", d.beta),
         c::state_of("the gradient of first_state", d.first_state)});
  });
}
