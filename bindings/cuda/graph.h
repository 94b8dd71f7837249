// One of cuDNN's attention graphs. Only graph.cc includes the frontend, which is slow to compile.
#pragma once

#include <array>
#include <compare>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "array.h"

struct cudnnContext;

// graph.cc hides the frontend's symbols, which may clash with those of another version in PyTorch.
#pragma GCC visibility push(default)
namespace flashway::detail::cudnn {

/// A graph's tensors. Their ids in cuDNN are these numbers plus 1.
enum Port : std::size_t {
  q,
  k,
  v,
  out,
  stats,
  bias,
  d_out,
  d_q,
  d_k,
  d_v,
  d_bias,
  q_lengths,
  kv_lengths,
  k_table,
  v_table,
  q_offsets,
  k_offsets,
  v_offsets,
  out_offsets,
  port_count
};

/// On cuDNN's axes, [batch, heads, tokens, dim].
struct GraphTensor {
  Type type;
  Four sizes, strides;
  std::optional<Port> offsets{};  ///< For packed sequences: the element at which each starts.

  auto operator<=>(const GraphTensor&) const = default;
};

/// As cuDNN defines it: query i sees key j if -left < j - i - shift <= right. The shift is 0, or a
/// sequence's keys less its queries.
struct Band {
  bool is_bottom_right = false;
  std::optional<Index> left{}, right{};

  auto operator<=>(const Band&) const = default;
};

/// All that a graph depends on. Lengths, offsets and masks are only its data.
struct GraphSpec {
  std::array<std::optional<GraphTensor>, port_count> tensors{};
  Band band{};
  float scale = 1, soft_cap = 0;
  Index packed_queries = 0, packed_keys = 0;  ///< The tokens of packed tensors.
  Index paged_keys = 0;                       ///< The most that a sequence has in pages.

  auto operator<=>(const GraphSpec&) const = default;
};

using Buffers = std::array<void*, port_count>;

/// A GPU that need not be there, for which a graph can be checked but not run.
struct DescribedGpu {
  int sm;
  std::string properties;  ///< cuDNN's JSON.
};

class Graph {
 public:
  /// Throws Error if cuDNN does not support it.
  Graph(const GraphSpec& spec, const std::variant<cudnnContext*, DescribedGpu>& gpu);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  Index workspace_bytes() const;
  void execute(cudnnContext* handle, const Buffers& buffers, void* workspace) const;

  /// The frontend's own JSON of the graph, and the nodes of its score modifiers, which that leaves
  /// out. It is empty unless the GPU is a described one.
  const std::string& json() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace flashway::detail::cudnn
#pragma GCC visibility pop
