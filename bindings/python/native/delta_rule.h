// Runs a serialised call of the gated delta rule.
#pragma once

#include "call_reader.h"
#include "flashway/delta_rule.h"

namespace flashway::python {

inline void run_delta_rule(CallReader& reader, Executor* threads) {
  using enum codes::DeltaRuleBit;
  const auto has = [bits = reader.number()](codes::DeltaRuleBit bit) {
    return (bits & static_cast<Index>(bit)) != 0;
  };
  const auto tokens = [&](bool is_given = true) {
    return is_given ? reader.array().tensor(false) : detail::Tensor();
  };
  const auto gates = [&](bool is_given) {
    if (!is_given) return detail::Tensor();
    Array array = reader.array();
    if (array.rank == 3) {
      std::ranges::rotate(array.shape, array.shape.begin() + 1);
      std::ranges::rotate(array.strides, array.strides.begin() + 1);
    }
    return array.tensor(false);
  };
  const auto state = [&](bool is_given) {
    if (!is_given) return detail::Tensor();
    Array array = reader.array();
    if (has(v_first)) {
      std::swap(array.shape[2], array.shape[3]);
      std::swap(array.strides[2], array.strides[3]);
    }
    return array.tensor(true);
  };

  // The members of a braced list are evaluated in order.
  const detail::DeltaCall call{tokens(),
                               tokens(),
                               tokens(),
                               gates(has(g)),
                               gates(has(beta)),
                               state(has(first_state)),
                               {{.begins = has(starts) ? reader.ints() : Ints()}, has(starts)},
                               {static_cast<float>(reader.reals.scale), has(normalise), threads}};
  if (!has(backward)) return detail::run_delta_forward(call, {tokens(), state(has(last_state))});
  detail::run_delta_backward(call, {tokens(), state(has(last_state)), tokens(), tokens(), tokens(),
                                    gates(has(g)), gates(has(beta)), state(has(first_state))});
}

}  // namespace flashway::python
