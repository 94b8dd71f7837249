// Resolves Lengths, Pages and Positions into one sequence at a time.
#pragma once

#include "flashway/detail/call.h"

namespace flashway::detail {

struct Sequence {
  Index number = 0;
  Index batch = 0;   ///< Along the tensors' batch axis.
  Tokens queries{};  ///< Unlike a tile's, these two may be empty.
  Tokens keys{};
};

inline Index pages_per_row(const Call& call) { return call.pages_per_row.value_or(0); }

/// The length of the key axis, as masks and the bias see it: with pages, that of unpaged tensors.
inline Index key_axis(const Call& call) {
  if (!call.paged()) return call.k.shape.seq;
  if (call.lengths.packed) return call.lengths.kv.begins[call.sequences()];
  return pages_per_row(call) * call.k.shape.seq;
}

inline Range token_range(const TokenBounds& bounds, bool packed, Index number, Index axis) {
  if (packed && bounds.ends.empty()) return {bounds.begins[number], bounds.begins[number + 1]};
  return {bounds.begins.empty() ? 0 : bounds.begins[number],
          bounds.ends.empty() ? axis : bounds.ends[number]};
}

inline Sequence sequence_at(const Call& call, Index number) {
  const bool packed = call.lengths.packed;
  const Range q = token_range(call.lengths.q, packed, number, call.q.shape.seq);
  const Range kv = token_range(call.lengths.kv, packed, number, key_axis(call));
  const PositionsState& positions = Access::state(call.options.positions);
  const bool bottom_right = positions.kind == PositionsState::Kind::bottom_right;
  const Index first_key = positions.kv[number];
  const Index first_query = bottom_right ? first_key + kv.size() - q.size() : positions.q[number];
  return {number,
          packed ? 0 : number,
          {q.begin, first_query, q.size()},
          {kv.begin, first_key, kv.size()}};
}

/// A key's slot in its row of pages. Packed sequences each start at their own first page.
inline Index page_slot(const Call& call, const Sequence& sequence, Index key_index) {
  return call.lengths.packed ? key_index - sequence.keys.index : key_index;
}

/// Where a column of a sequence's row lies in the page table.
inline Index page_entry(const Call& call, const Sequence& sequence, Index column) {
  return sequence.number * pages_per_row(call) + column;
}

inline Index page_at(const Call& call, const Sequence& sequence, Index column) {
  return call.page_table[page_entry(call, sequence, column)];
}

inline bool is_page(const Call& call, Index page) { return 0 <= page && page < call.k.shape.batch; }

inline MaskExtent extent_of(const Call& call) {
  return {call.q.shape.batch, call.sequences(), call.heads(), call.q.shape.seq, key_axis(call)};
}

inline PairAxes pairs_of(const MaskExtent& extent) {
  return {extent.batch, extent.heads, extent.queries, extent.keys};
}

}  // namespace flashway::detail
