// Puts a call's sequences and mask into cuDNN's terms: lengths, a band, and for the rest a bias.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "arguments.h"
#include "graph.h"
#include "pairs.h"

namespace flashway::detail::cudnn {

/// What cuDNN takes as its batch.
enum class Form {
  dense,   ///< The tensors' rows, whole.
  padded,  ///< The tensors' rows, each with a length.
  packed,  ///< The pieces, each with a start and a length.
};

struct Plan {
  std::vector<Piece> pieces;
  Form form = Form::dense;
  Band band{};
  /// The tokens of each row that cuDNN is given, from the first on.
  Index queries = 0, keys = 0;
  /// cuDNN's batch, and the most queries and keys in one of its sequences.
  Index sequences = 0, longest_queries = 0, longest_keys = 0;

  std::optional<Four> bias_sizes{};  ///< Of cuDNN's bias, if it needs one.
  bool bias_hides_by_pieces = false;
  std::vector<std::uint64_t> bits{};  ///< See Terms.
  Four bit_sizes{};

  bool hides_pairs() const { return form != Form::dense || band != Band{} || bias_sizes; }
};

/// For a call that has passed its checks.
Plan make_plan(const HostArguments& arguments, const ErasedMask& mask, bool needs_bias_gradient);

}  // namespace flashway::detail::cudnn
