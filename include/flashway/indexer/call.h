// A call of the indexer with its element types erased, and the functions behind it.
#pragma once

#include <cstdint>

#include "flashway/detail/entry.h"
#include "flashway/indexer/arguments.h"

namespace flashway::detail {

struct IndexerCall {
  Tensor q{}, k{}, weights{};
  LengthsState lengths{};
  IndexerOptions options{};
  MaskTraits mask_traits{};
  /// Optional, [a divisor of the batch, 1, queries or 1, keys]: -∞ hides its pair, and any other
  /// value is added to the score. Batch row b reads the row b mod their number, as in ggml.
  PairTensor additive_mask{};
  /// For keys in a format of the caller's own: writes one key as floats, from any thread. The
  /// strides of k then count bytes, and its type is not read.
  void (*widen_key)(const void* key, float* numbers, Index dim) = nullptr;

  Index heads() const { return q.shape.heads; }
  Index dim() const { return q.shape.dim; }

  /// The bytes that a stride of 1 stands for in k.
  Index key_unit() const { return widen_key != nullptr ? 1 : size_of(k.type); }
  std::byte* key_at(Index batch, Index key) const {
    return k.data + (batch * k.strides.batch + key * k.strides.seq) * key_unit();
  }

  /// Attention with one head over the same pairs, which gives Lengths, Positions and the mask the
  /// meaning that they have there.
  Call pairs() const {
    Call call{};
    call.q.shape = {q.shape.batch, q.shape.seq, 1, dim()};
    call.k.shape = k.shape;
    call.lengths = lengths;
    call.options.positions = options.positions;
    call.mask_traits = mask_traits;
    return call;
  }
};

template <class T, class K, class W, Mask M>
IndexerCall describe(const IndexerInputs<T, K, W>& in, const M& mask,
                     const IndexerOptions& options) {
  static_assert(Storable<K>, "flashway: k must be float, bf16, f16 or a block format");
  return {erase(in.q), erase_stored(in.k), erase(in.weights), Access::state(in.lengths),
          options,     traits_of(mask)};
}

/// These take a call that validate() has passed.
FLASHWAY_ENTRY void run_top_keys(const IndexerCall& call, const PairView<std::int32_t>& lists,
                                 const ErasedMask& mask);
FLASHWAY_ENTRY void run_key_scores(const IndexerCall& call, const PairView<float>& scores,
                                   const ErasedMask& mask);

}  // namespace flashway::detail
