// Where each sequence lies in the tensors, and which positions its tokens have.
#pragma once

#include <optional>

#include "flashway/span.h"

namespace flashway {
namespace detail {

/// The used tokens along one seq axis. An empty list stands for "from 0" or "to the end".
struct TokenBounds {
  Ints begins{};
  Ints ends{};
};

struct LengthsState {
  TokenBounds q{};
  TokenBounds kv{};
  bool packed = false;  ///< Then `begins` has one more entry than there are sequences.

  bool given() const {
    return packed || !q.begins.empty() || !q.ends.empty() || !kv.begins.empty() || !kv.ends.empty();
  }
};

struct PositionsState {
  enum class Kind { unstated, offset, bottom_right };
  Kind kind = Kind::unstated;
  PerRow q{};
  PerRow kv{};
};

}  // namespace detail

/// Which tokens are used. By default each batch row is one sequence that fills it.
class Lengths {
 public:
  Lengths() = default;

  /// Row b uses its first `q[b]` queries and `kv[b]` keys. An empty list means all of them.
  static Lengths padded(Ints q, Ints kv) { return Lengths({.q = {.ends = q}, .kv = {.ends = kv}}); }

  /// Row b uses the tokens from `begin[b]` up to `end[b]`. An empty list means 0, or the end.
  static Lengths ranges(Ints q_begin, Ints q_end, Ints kv_begin, Ints kv_end) {
    return Lengths({.q = {q_begin, q_end}, .kv = {kv_begin, kv_end}});
  }

  /// Sequence s is the tokens from `starts[s]` up to `starts[s + 1]` in a batch of 1.
  static Lengths packed(Ints q_starts, Ints kv_starts) {
    return Lengths({.q = {.begins = q_starts}, .kv = {.begins = kv_starts}, .packed = true});
  }

 private:
  friend detail::Access;
  explicit Lengths(const detail::LengthsState& state) : state_(state) {}
  detail::LengthsState state_;
};

/// Makes K and V pools of pages, [pages, page size, heads, dim]. Forward only.
struct Pages {
  /// [sequences, pages per row]. Entries may repeat. Those past a row's length, and those whose
  /// keys the mask hides from all queries, may hold anything.
  Ints table{};
  /// The table's width, which must be stated with it. The table may have spare rows.
  std::optional<Index> per_row{};
};

/// The positions of each sequence's first query and first key.
class Positions {
 public:
  /// Not stated. A sequence with more keys than queries, or fewer, is then refused if the mask or
  /// ALiBi reads query positions. Dropout counts as for top_left().
  Positions() = default;

  /// The first query lines up with the first key.
  static Positions top_left() { return offset(0); }

  /// The last query lines up with the last key, as in decoding against a cache.
  /// The first key is at position `kv`.
  static Positions bottom_right(PerRow kv = {}) { return Positions({Kind::bottom_right, {}, kv}); }

  /// The first query is at position `q` and the first key at `kv`, each within ±2^60.
  static Positions offset(PerRow q, PerRow kv = {}) { return Positions({Kind::offset, q, kv}); }

 private:
  friend detail::Access;
  using Kind = detail::PositionsState::Kind;
  explicit Positions(const detail::PositionsState& state) : state_(state) {}
  detail::PositionsState state_;
};

}  // namespace flashway
