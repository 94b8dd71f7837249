// Decides which of the caller's tensors cuDNN gets as they lie, and describes the graph on them.
#pragma once

#include <cstdint>
#include <vector>

#include "plan.h"

namespace flashway::detail::cudnn {

/// One of Q, K, V, O and their gradients, as [batch, tokens, heads, dim].
struct Operand {
  Port port;
  Side side;
  bool is_result;
  Array given;     ///< The caller's. Its data is null for a gradient that is not asked for.
  Array seen;      ///< What cuDNN reads or writes.
  bool is_staged;  ///< If so, `seen` is contiguous, and has no memory yet.
};

struct Operands {
  std::vector<Operand> all;
  bool are_paged = false;  ///< Whether cuDNN reads the caller's pages itself.
  GraphSpec spec{};
  std::shared_ptr<const Graph> graph{};
};

/// Tries the head sizes that hold the call's, from the smallest up. Throws Error if cuDNN has none.
Operands choose_operands(GraphCache& graphs, const Call& call, const GradientCall* d,
                         const Plan& plan, Values values);

/// The data of a graph's tensors of integers.
std::vector<std::int32_t> lengths_of(const Plan& plan, Side side);
std::vector<std::int64_t> offsets_of(const Plan& plan, const Operand& operand);
std::vector<std::int32_t> page_table_of(const Call& call, const Plan& plan);

}  // namespace flashway::detail::cudnn
