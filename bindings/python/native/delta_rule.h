// Runs the gated delta rule.
#pragma once

#include "array_reader.h"
#include "flashway/delta_rule.h"
#include "steps.h"
#include "torch_threads.h"

namespace flashway::python {

/// The tensors are q, k, v, g, beta, the first state and the starts. For forward, the output and
/// the last state follow; for backward, their gradients and then those of the six inputs. Any may
/// be None.
inline void delta_rule(const std::vector<PyObject*>& tensors, double scale, bool normalise,
                       bool v_first) {
  const KernelCall counted;
  const auto tokens = [&](std::size_t place, bool is_state = false) {
    if (tensors.at(place) == Py_None) return detail::Tensor();
    Array array = read_tensor(tensors[place]);
    for (auto* axes : {&array.shape, &array.strides}) {
      // A gate with one number for each head gets its last axis here.
      if (array.rank == 3) std::ranges::rotate(*axes, axes->begin() + 1);
      if (is_state && v_first) std::swap((*axes)[2], (*axes)[3]);
    }
    return array.tensor(is_state);
  };
  const auto state = [&](std::size_t place) { return tokens(place, true); };
  const bool is_packed = tensors.at(6) != Py_None;
  const auto starts = is_packed ? read_tensor(tensors[6]).copied<Index>() : std::vector<Index>();
  const detail::DeltaCall call{tokens(0),
                               tokens(1),
                               tokens(2),
                               tokens(3),
                               tokens(4),
                               state(5),
                               {{.begins = starts}, is_packed},
                               {static_cast<float>(scale), normalise, &torch_threads}};
  if (tensors.size() == 9) {
    const detail::DeltaResults results{tokens(7), state(8)};
    return without_gil([&] { detail::run_delta_forward(call, results); });
  }
  const detail::DeltaGradients d{tokens(7),  state(8),   tokens(9),  tokens(10),
                                 tokens(11), tokens(12), tokens(13), state(14)};
  without_gil([&] { detail::run_delta_backward(call, d); });
}

}  // namespace flashway::python
