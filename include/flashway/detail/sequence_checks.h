// The checks of Lengths, Pages and Positions, which attention and the indexer share.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "flashway/detail/sequences.h"

namespace flashway::detail {

inline void check_page_table(const Call& call) {
  require(call.pages_per_row.has_value(),
          "Pages has a table but no per_row; expected the table's width, which is never guessed");
  const Index width = pages_per_row(call);
  const Index entries = call.page_table.size();
  require(width == 0 ? entries == 0
                     : width > 0 && entries % width == 0 && entries / width >= call.sequences(),
          "Pages::per_row is ", width, ", and the table has ", entries,
          " entries; expected whole rows, at least one for each of ", call.sequences(),
          " sequences");
  const Index row = checked_product({width, call.k.shape.seq}, "a row of pages");
  require(call.k.shape.seq >= 1 && row <= max_seq && key_axis(call) <= max_seq, "pages of ",
          call.k.shape.seq, " slots make a key axis of ", key_axis(call),
          "; expected 1 slot or more, and at most ", max_seq, " keys");
}

inline void check_list_sizes(const Call& call) {
  const LengthsState& lengths = call.lengths;
  const Index batch = call.q.shape.batch;
  if (lengths.packed) {
    require(batch == 1, "Lengths::packed needs a batch of 1, but q has ", batch, " rows");
    require(!lengths.q.begins.empty() &&
                (lengths.kv.begins.size() == lengths.q.begins.size() || call.cache != nullptr),
            "Lengths::packed has ", lengths.q.begins.size(), " query starts and ",
            lengths.kv.begins.size(), " key starts; expected one more than the sequences in each");
  } else {
    for (const Ints list : {lengths.q.begins, lengths.q.ends, lengths.kv.begins, lengths.kv.ends}) {
      require(list.empty() || list.size() == batch, "a list of Lengths has ", list.size(),
              " entries; expected ", batch, ", one for each batch row, or none");
    }
  }
  const Index sequences = call.sequences();
  if (call.paged()) check_page_table(call);
  const PositionsState& positions = Access::state(call.options.positions);
  check_values("the query offset of Positions", positions.q, sequences, -max_position,
               max_position);
  check_values("the key offset of Positions", positions.kv, sequences, -max_position, max_position);
}

/// The columns of the page table that hold a sequence's keys.
inline Range columns_of(const Call& call, const Sequence& sequence) {
  if (sequence.keys.count == 0) return {};
  const Index first = page_slot(call, sequence, sequence.keys.index);
  return {first / call.k.shape.seq, ceil_div(first + sequence.keys.count, call.k.shape.seq)};
}

inline void check_sequences(const Call& call) {
  const LengthsState& lengths = call.lengths;
  const auto check_range = [&](const char* side, const TokenBounds& bounds, Index number,
                               Index axis) {
    const Range range = token_range(bounds, lengths.packed, number, axis);
    require(0 <= range.begin && range.begin <= range.end && range.end <= axis, "Lengths gives ",
            "sequence ", number, " the ", side, " from ", range.begin, " to ", range.end,
            "; expected a range within 0 to ", axis);
  };
  const bool needs_positions =
      Access::state(call.options.positions).kind == PositionsState::Kind::unstated &&
      (call.mask_traits.reads_query_positions || !call.options.alibi_slopes.empty() ||
       call.bias_before || call.options.score != nullptr);
  // Without lists all sequences are alike, and there may be any number of them.
  const bool alike = !call.paged() && !lengths.given();
  const Index distinct = alike ? std::min<Index>(call.sequences(), 1) : call.sequences();
  for (Index number = 0; number < distinct; ++number) {
    check_range("queries", lengths.q, number, call.q.shape.seq);
    check_range("keys", lengths.kv, number, key_axis(call));
    const Sequence sequence = sequence_at(call, number);
    if (call.paged()) {
      const Index pages = columns_of(call, sequence).end;
      require(pages <= pages_per_row(call), "sequence ", number, " needs ", pages,
              " pages, but the page table has ", pages_per_row(call), " for each");
      require(pages == 0 || call.k.shape.batch > 0, "sequence ", number,
              " has keys, but the pool has no pages");
    }
    const Index queries = sequence.queries.count;
    const Index keys = sequence.keys.count;
    require(!needs_positions || queries == keys || queries == 0 || keys == 0, "sequence ", number,
            " has ", queries, " queries and ", keys,
            " keys, so the mask, ALiBi, a relative bias or a score function needs ",
            "Options::positions: Positions::bottom_right() if the queries are the last tokens, ",
            "or Positions::top_left() if they are the first");
  }
}

}  // namespace flashway::detail
