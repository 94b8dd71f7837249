// The settings of a layer, on the CPU and on a GPU alike.
#pragma once

#include <optional>

#include "flashway/arguments.h"
#include "flashway/blocks.h"
#include "flashway/mask/any_mask.h"

namespace flashway {

/// What a DotProductAttention is told once.
struct LayerConfig {
  Index heads = 0;
  Index kv_heads = 0;  ///< 0 means as many as `heads`.
  Index dim = 0;
  Index v_dim = 0;  ///< 0 means the same as `dim`.
  /// Leave out the workspace, as the layer has its own. Without a seed, it gets one of its own too.
  Options options{};
  BlockSizes forward_blocks{};
  BlockSizes backward_blocks{};
};

/// What may change from step to step. The layer copies all of it for backward.
struct LayerStep {
  Index batch = 1;  ///< The matrices' rows are this many sequences of equal length.
  AnyMask mask{};
  Bias bias{};
  Sinks sinks{};
  Lengths lengths{};
  std::optional<Positions> positions{};  ///< In place of the configured ones.
  bool bias_gradient = true;  ///< Turn it off for a bias that is not learned, to save that work.
};

}  // namespace flashway
