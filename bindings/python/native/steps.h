// What a program can be run for.
#pragma once

#include "request.h"

namespace flashway::python {

/// As in _native.py.
enum class Step { forward, backward, check, reference, weights };

/// Which of backward's optional arrays follow the gradient of the output, in this order.
struct Wanted {
  Index bits = 0;

  bool lse() const { return (bits & 1) != 0; }
  bool q() const { return (bits & 2) != 0; }
  bool k() const { return (bits & 4) != 0; }
  bool v() const { return (bits & 8) != 0; }
  bool bias() const { return (bits & 16) != 0; }
  bool sinks() const { return (bits & 32) != 0; }
  /// From the reference, in place of all those.
  bool weights() const { return bits == 64; }
};

/// `threads` may be null, for flashway's own pool.
void run_step(Step step, Wanted wanted, Program& program, Executor* threads);

/// The steps that have run on the kernels.
Index kernel_calls();
void count_kernel_call();

/// Its results are contiguous doubles, [batch, seq, heads, dim] in either layout.
void run_reference(const Request& request, Wanted wanted, Program& program);

}  // namespace flashway::python
