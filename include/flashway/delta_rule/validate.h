// Refuses a bad call of the delta rule before anything is written.
#pragma once

#include <cmath>
#include <utility>

#include "flashway/delta_rule/call.h"
#include "flashway/detail/tensor_checks.h"

namespace flashway::detail {

inline void check_lengths(const DeltaCall& call) {
  const auto& [bounds, packed] = call.lengths;
  const Axes& shape = call.v.shape;
  if (packed) {
    require(shape.batch == 1, "packed sequences need a batch of 1, but v has ", shape.batch,
            " rows");
    require(!bounds.begins.empty() && bounds.ends.empty(),
            "packed sequences need one more start than there are of them, and no ends");
  } else {
    for (const Ints list : {bounds.begins, bounds.ends}) {
      require(list.empty() || list.size() == shape.batch, "a list of Lengths has ", list.size(),
              " entries; expected ", shape.batch, ", one for each batch row, or none");
    }
  }
  if (bounds.begins.empty() && bounds.ends.empty()) return;
  for (Index number = 0; number < call.sequences(); ++number) {
    const auto [begin, end] = call.sequence(number).tokens;
    require(0 <= begin && begin <= end && end <= shape.seq, "Lengths gives sequence ", number,
            " the tokens from ", begin, " to ", end, "; expected a range within 0 to ", shape.seq);
  }
}

inline void check_inputs(const DeltaCall& call) {
  const FloatMode mode;
  check_input("v", call.v);
  const Axes& k = call.k.shape;
  const Axes& v = call.v.shape;
  for (const auto& [name, dim] : {std::pair{"k", k.dim}, std::pair{"v", v.dim}}) {
    require(1 <= dim && dim <= max_head_dim, name, " has head size ", dim, "; expected 1 to ",
            max_head_dim);
  }
  require(v.seq <= max_seq, "v has ", v.seq, " tokens; expected at most ", max_seq);
  require(k.heads >= 1 && v.heads >= 1 && v.heads % k.heads == 0, "v has ", v.heads,
          " heads and k has ", k.heads, "; expected 1 or more, and k's to divide v's");
  check_input("k", call.k, {v.batch, v.seq, k.heads, k.dim});
  check_input("q", call.q, k);
  check_type("k", call.k.type, call.q.type, false);
  check_type("v", call.v.type, call.q.type, false);
  if (call.g.given())
    check_input("g", call.g, {v.batch, v.seq, v.heads, call.g.shape.dim == 1 ? 1 : k.dim});
  if (call.beta.given()) check_input("beta", call.beta, {v.batch, v.seq, v.heads, 1});
  check_lengths(call);
  checked_product({call.sequences(), v.heads, k.dim, v.dim}, "the size of the states");
  if (call.first_state.given()) {
    check_input("the first state", call.first_state, call.state_shape());
    check_type("the first state", call.first_state.type, ElementType::f32, false);
  }
  require(std::isfinite(call.options.scale.value_or(1)), "scale is ",
          call.options.scale.value_or(1), "; expected a finite number");
}

FLASHWAY_ENTRY void validate(const DeltaCall& call, const DeltaResults& results) {
  check_inputs(call);
  const auto& [out, last] = results;
  check_output("out", out, call.v.shape);
  check_type("out", out.type, call.q.type, false);
  if (last.given()) {
    check_output("the last state", last, call.state_shape());
    check_type("the last state", last.type, ElementType::f32, false);
  }
  const bool is_in_place =
      last.data == call.first_state.data && last.strides == call.first_state.strides;
  check_apart({{"out", out}, {"the last state", last}},
              {{"q", call.q},
               {"k", call.k},
               {"v", call.v},
               {"g", call.g},
               {"beta", call.beta},
               {"the first state", is_in_place ? Tensor() : call.first_state}});
}

FLASHWAY_ENTRY void validate(const DeltaCall& call, const DeltaGradients& d) {
  check_inputs(call);
  check_input("the gradient of out", d.out, call.v.shape);
  check_type("the gradient of out", d.out.type, call.q.type, false);
  if (d.last_state.given()) {
    check_input("the gradient of the last state", d.last_state, call.state_shape());
    check_type("the gradient of the last state", d.last_state.type, ElementType::f32, false);
  }
  const auto check = [](const char* name, const Tensor& gradient, const Tensor& input) {
    if (!gradient.given()) return Memory(name, gradient);
    require(input.given(), name, " is asked for, but that input was left out");
    check_output(name, gradient, input.shape);
    check_type(name, gradient.type, input.type, false);
    return Memory(name, gradient);
  };
  check_apart({check("the gradient of q", d.q, call.q), check("the gradient of k", d.k, call.k),
               check("the gradient of v", d.v, call.v), check("the gradient of g", d.g, call.g),
               check("the gradient of beta", d.beta, call.beta),
               check("the gradient of the first state", d.first_state, call.first_state)},
              {{"q", call.q},
               {"k", call.k},
               {"v", call.v},
               {"g", call.g},
               {"beta", call.beta},
               {"the first state", call.first_state},
               {"the gradient of out", d.out},
               {"the gradient of the last state", d.last_state}});
}

}  // namespace flashway::detail
