// Refuses a bad call of the indexer before anything is written.
#pragma once

#include <cstdint>

#include "flashway/detail/sequence_checks.h"
#include "flashway/detail/tensor_checks.h"
#include "flashway/indexer/call.h"

namespace flashway::detail {

inline void check_tensors(const IndexerCall& call) {
  require(!is_block_format(call.q.type) && !is_block_format(call.weights.type) &&
              !is_block_format(call.additive_mask.type),
          "of the indexer's tensors, only k may have a block format");
  check_input("q", call.q);
  check_layout("k", call.k.data, call.k.shape, call.k.strides, call.key_unit());
  const Axes& q = call.q.shape;
  const Axes& k = call.k.shape;
  require(1 <= q.dim && q.dim <= max_head_dim, "q has head size ", q.dim, "; expected 1 to ",
          max_head_dim);
  require(1 <= q.heads && q.heads <= max_seq, "q has ", q.heads, " heads; expected 1 to ", max_seq);
  require(q.seq <= max_seq && k.seq <= max_seq, "q has ", q.seq, " tokens and k has ", k.seq,
          "; expected at most ", max_seq);
  const Axes one_head{q.batch, k.seq, 1, q.dim};
  require(k == one_head, "k has shape ", k, "; expected ", one_head);
  if (call.widen_key == nullptr) check_whole_blocks("k", call.k);
  check_input("weights", call.weights, {q.batch, q.seq, q.heads, 1});
}

inline void check_additive_mask(const IndexerCall& call) {
  const PairAxes& shape = call.additive_mask.shape;
  const Axes& q = call.q.shape;
  require((shape.batch > 0 ? q.batch % shape.batch : q.batch) == 0 && shape.heads == 1 &&
              (shape.queries == 1 || shape.queries == q.seq) && shape.keys == call.k.shape.seq,
          "the additive mask has shape ", shape, "; expected a batch that divides ", q.batch,
          ", 1 head, 1 or ", q.seq, " queries and ", call.k.shape.seq, " keys");
  check_input("the additive mask", call.additive_mask);
}

/// Throws Error for bad inputs, and returns what the call's mask has to fit.
inline MaskExtent validate_inputs(const IndexerCall& call) {
  check_tensors(call);
  if (call.additive_mask.given()) check_additive_mask(call);
  const Call pairs = call.pairs();
  check_list_sizes(pairs);
  check_sequences(pairs);
  return extent_of(pairs);
}

/// `result` has `width` elements for each query.
template <class T>
MaskExtent validate_indexer(const IndexerCall& call, const char* name, const PairView<T>& result,
                            Index width) {
  const MaskExtent extent = validate_inputs(call);
  static_assert(sizeof(T) == sizeof(float), "the checks read only the size of the type");
  const PairTensor words = erase(result.data(), ElementType::f32, result.shape(), result.strides());
  check_output(name, words, {call.q.shape.batch, 1, call.q.shape.seq, width});
  check_apart({{name, words}}, {{"q", call.q},
                                {"k", call.widen_key == nullptr ? call.k : Tensor()},
                                {"weights", call.weights},
                                {"the additive mask", call.additive_mask}});
  return extent;
}

/// The same for the inputs and a result.
inline MaskExtent validate(const IndexerCall& call, const PairView<std::int32_t>& lists) {
  return validate_indexer(call, "the tensor of lists", lists, lists.shape().keys);
}

inline MaskExtent validate(const IndexerCall& call, const PairView<float>& scores) {
  return validate_indexer(call, "the tensor of scores", scores, call.k.shape.seq);
}

}  // namespace flashway::detail
