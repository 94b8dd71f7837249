// GGML_OP_GATED_DELTA_NET as calls of the delta rule. It uses only ggml's public header.
#pragma once

#include <ggml.h>

#include <algorithm>

#include "flashway/delta_rule.h"
#include "setting.h"
#include "tensors.h"

namespace flashway::ggml {

/// The result is the outputs, and then the states after each of the last K tokens, latest first.
/// Throws Error for an operation that it does not serve.
inline void gated_delta_net(const ggml_tensor& op, const Setting& /*setting*/, Executor& threads,
                            Workspace& workspace) {
  enum Operand { q, k, v, g, beta, state, sources };
  refuse_what_is_new(op, sources, 1);
  const auto tokens_of = [&](Operand source) {
    return tensor_of<Axes>(*op.src[source], {3, 2, 1, 0});
  };
  const detail::DeltaCall whole{.q = tokens_of(q),
                                .k = tokens_of(k),
                                .v = tokens_of(v),
                                .g = tokens_of(g),
                                .beta = tokens_of(beta),
                                .first_state = tensor_of<Axes>(*op.src[state], {3, 0, 2, 1}),
                                .lengths = {},
                                .options = {.executor = &threads, .workspace = &workspace},
                                .key_heads_take_turns = true};
  const auto [batch, tokens, heads, dim] = whole.v.shape;
  const Index outputs = batch * tokens * heads * dim;
  const Index state_size = batch * heads * dim * dim;
  require(op.type == GGML_TYPE_F32 && ggml_is_contiguous(&op) &&
              ggml_is_contiguous(op.src[state]) && whole.dim() == dim && op.op_params[0] >= 1 &&
              ggml_nelements(&op) == outputs + op.op_params[0] * state_size,
          "the delta rule's result has another layout in this ggml");

  // One call goes up to the earliest of those states, and each later token has a call of its own.
  auto* const numbers = static_cast<float*>(op.data);
  detail::Tensor before = whole.first_state;
  Index first = 0;
  for (Index later = std::clamp<Index>(tokens, 1, op.op_params[0]) - 1; later >= 0; --later) {
    detail::DeltaCall call = whole;
    detail::DeltaResults results{detail::erase(bshd(numbers, batch, tokens, heads, dim)), before};
    results.last_state.data = reinterpret_cast<std::byte*>(numbers + outputs + later * state_size);
    call.first_state = std::exchange(before, results.last_state);
    for (detail::Tensor* tensor : {&call.q, &call.k, &call.v, &call.g, &call.beta, &results.out})
      narrow(*tensor, &Axes::seq, first, tokens - later - first);
    detail::run_delta_forward(call, results);
    first = tokens - later;
  }
}

}  // namespace flashway::ggml
