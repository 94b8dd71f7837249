// Reads which keys one query sees, for gathering.
#pragma once

#include <numeric>

#include "flashway/cpu/schedule/plan.h"

namespace flashway::detail {

/// Whether to look for hidden keys in the bias itself. A bias for each head is much to read, and
/// would keep the heads from sharing the keys that a mask gives them.
inline bool bias_scatters(const Call& call) {
  return call.bias.shape.keys > 1 && !call.bias_before && !call.additive_mask &&
         (call.bias.shape.heads == 1 || !call.mask_traits.scatters);
}

/// How many heads in a row read the same KV head and see the same keys.
inline Index heads_sharing_keys(const Call& call) {
  if (bias_scatters(call) && call.bias.shape.heads > 1) return 1;
  return std::gcd(call.group(), call.heads_alike());
}

/// For a tile of one query and at most `row_keys` keys. Bits past the last key are 0.
inline void read_visible_row(const Plan& plan, const MaskTile& tile, RowBits& row) {
  const std::size_t words = words_of(tile.keys);
  plan.mask.fill_row(tile, row);
  row[words - 1] &= low_bits((tile.keys.count - 1) % word_bits + 1);
  if (!bias_scatters(plan.call)) return;
  const PairTensor& bias = plan.call.bias;
  std::byte* const start = bias.address(tile.batch, tile.head, tile.queries.index, tile.keys.index);
  RowBits shown;
  plan.simd.of(bias.type).scan_additive_mask({&start, 1, tile.keys.count, bias.strides.keys},
                                             plan.call.hiding_bias(), shown.data());
  for (std::size_t i = 0; i < words; ++i) row[i] &= shown[i];
}

}  // namespace flashway::detail
