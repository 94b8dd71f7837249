// The small kernels around cuDNN's. Each has a count(), and is called once for each number below
// it, in any order.
//
// They make results right whatever cuDNN does with padding, with a row that sees no key, or with a
// NaN that a mask hides. cuDNN gets only finite numbers, and the rows whose results it cannot know
// are written here.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <variant>

#include "pairs.h"

namespace flashway::detail::cudnn {

/// Channels that one thread copies. cuDNN needs a head size that is a multiple of it.
inline constexpr Index chunk = 8;

constexpr Four chunks_of(Four sizes) {
  sizes[3] = ceil_div(sizes[3], chunk);
  return sizes;
}

/// A row is *poisoned* if it depends on a NaN or an infinity. All that depends on it becomes NaN.
enum class RowState : std::uint8_t { live, empty, poisoned };

/// A query's lse for which exp(logit - lse) is 0.
inline constexpr float lse_of_no_weight = 1e30f;

/// What the helpers find out about a call, all zero at first.
struct Findings {
  Four query_sizes, key_sizes;  ///< [batch, tokens, heads, 1]
  std::uint8_t* bad_queries;    ///< For each of those: whether it had a number that is not finite.
  std::uint8_t* bad_keys;
  std::uint8_t* any_bad;       ///< Whether any token or any term of the bias had.
  std::uint8_t* any_poisoned;  ///< Whether any row is.
  RowState* states;            ///< Shaped like lse.

  FLASHWAY_ON_BOTH std::uint8_t& is_bad(Side side, Index batch, Index token, Index head) const {
    const Four& sizes = side == Side::keys ? key_sizes : query_sizes;
    return (side == Side::keys ? bad_keys
                               : bad_queries)[(batch * sizes[1] + token) * sizes[2] + head];
  }
};

/// What all helpers of a call share.
struct Problem {
  Index batch, heads, queries, group;
  Pieces pieces;
  Terms terms;
  Findings found;
  const float* sinks;  ///< [heads, n], or with a `sink_stride` of 0, [n].
  Index sink_count, sink_stride;
  Array stats;  ///< cuDNN's lse, which leaves the sinks out in forward.
  bool stats_are_by_piece;

  FLASHWAY_ON_BOTH Index row(Index b, Index head, Index query) const {
    return (b * heads + head) * queries + query;
  }

  FLASHWAY_ON_BOTH RowState state(Index b, Index head, Index query) const {
    return found.states[row(b, head, query)];
  }

  /// For a query that has keys.
  FLASHWAY_ON_BOTH Four place_in_stats(Index b, Index head, Index query) const {
    if (!stats_are_by_piece) return {b, head, query, 0};
    const Piece* const piece = pieces.find(Side::queries, b, query);
    return {piece - pieces.all, head, query - piece->queries.begin, 0};
  }

  /// log(exp(lse) + Σ exp(sink))
  FLASHWAY_ON_BOTH float with_sinks(Index head, float lse) const {
    for (Index number = 0; number < sink_count; ++number) {
      const float sink = sinks[head * sink_stride + number];
      if (sink != hidden) lse = std::max(sink, lse) + log1pf(expf(-fabsf(lse - sink)));
    }
    return lse;
  }
};

struct Fill {
  float* to;
  Index words;
  float value;

  constexpr Index count() const { return words; }
  FLASHWAY_ON_BOTH void operator()(Index number) const { to[number] = value; }
};

struct Copy {
  Array from, to;

  constexpr Index count() const { return product(chunks_of(to.sizes)); }
  FLASHWAY_ON_BOTH void operator()(Index number) const {
    const auto [first, second, third, part] = unravel(number, chunks_of(to.sizes));
    for (Index i = part * chunk; i < std::min(to.sizes[3], (part + 1) * chunk); ++i)
      to.store({first, second, third, i}, from.load({first, second, third, i}));
  }
};

/// Copies [batch, tokens, heads, dim] for cuDNN. Unused tokens, the padding of the head size, and
/// numbers that are not finite become 0, and the last are noted.
struct StageTokens {
  Problem p;
  Side side;
  Array from, to;
  const std::int32_t* pages;  ///< Null unless `from` is a pool. An entry below 0 names no page.

  constexpr Index count() const { return product(chunks_of(to.sizes)); }
  FLASHWAY_ON_BOTH void operator()(Index number) const {
    const auto [b, token, head, part] = unravel(number, chunks_of(to.sizes));
    const Piece* const piece = p.pieces.find(side, b, token);
    Index row = piece != nullptr ? b : -1, place = token;
    if (piece != nullptr && pages != nullptr) {
      const Index slot = piece->first_slot + token - piece->keys.begin;
      row = pages[slot / from.sizes[1]];
      place = slot % from.sizes[1];
    }
    for (Index i = part * chunk; i < (part + 1) * chunk; ++i) {
      const float value = row >= 0 && i < from.sizes[3] ? from.load({row, place, head, i}) : 0;
      if (!std::isfinite(value)) p.found.is_bad(side, b, token, head) = *p.found.any_bad = 1;
      to.store({b, token, head, i}, std::isfinite(value) ? value : 0);
    }
  }
};

/// Writes cuDNN's bias, whose numbers are finite or hide their pair.
struct StageBias {
  Problem p;
  Array to;
  bool hides_by_pieces;  ///< Or else cuDNN's own band and lengths do.

  constexpr Index count() const { return product(to.sizes); }
  FLASHWAY_ON_BOTH void operator()(Index number) const {
    const auto [b, head, query, key] = unravel(number, to.sizes);
    const bool is_seen = !hides_by_pieces || p.pieces.keys_of(b, query).overlaps({key, key + 1});
    const float term = is_seen ? p.terms.of(b, head, query, key) : hidden;
    if (!(term < INFINITY)) *p.found.any_bad = 1;
    to.store({b, head, query, key}, term < INFINITY ? term : 0);
  }
};

/// Finds each row's state. In backward, it also writes the `lse` of the live ones into cuDNN's.
struct FindStates {
  Problem p;
  const float* lse;  ///< Null in forward.

  constexpr Index count() const { return p.batch * p.heads * p.queries; }
  FLASHWAY_ON_BOTH void operator()(Index number) const {
    const auto [unused, b, head, query] = unravel(number, {1, p.batch, p.heads, p.queries});
    RowState state = by_keys(b, head, query);
    if (state == RowState::live && (p.found.is_bad(Side::queries, b, query, head) != 0 ||
                                    (lse != nullptr && !std::isfinite(lse[number]))))
      state = RowState::poisoned;
    p.found.states[number] = state;
    if (state == RowState::poisoned) *p.found.any_poisoned = 1;
    if (state == RowState::live && lse != nullptr)
      p.stats.store(p.place_in_stats(b, head, query), lse[number]);
  }

 private:
  /// Unless some number is not finite, it stops at the first visible key.
  FLASHWAY_ON_BOTH RowState by_keys(Index b, Index head, Index query) const {
    RowState state = RowState::empty;
    const Range keys = p.pieces.keys_of(b, query);
    for (Index key = keys.begin; key < keys.end; ++key) {
      const float term = p.terms.of(b, head, query, key);
      if (term == hidden) continue;
      if (*p.found.any_bad == 0) return RowState::live;
      if (!std::isfinite(term) || p.found.is_bad(Side::keys, b, key, head / p.group) != 0)
        return RowState::poisoned;
      state = RowState::live;
    }
    return state;
  }
};

/// Writes the caller's O or dQ from cuDNN's, which may be the same memory. Forward also joins the
/// sinks to the softmax here, as `merge` would, and writes `lse` if that is not null.
struct WriteQueries {
  Problem p;
  Array from, to;
  bool is_forward;
  float* lse;

  constexpr Index count() const { return product(chunks_of(to.sizes)); }
  FLASHWAY_ON_BOTH void operator()(Index number) const {
    const auto [b, query, head, part] = unravel(number, chunks_of(to.sizes));
    const RowState state = p.state(b, head, query);
    const bool is_live = state == RowState::live;
    float factor = state == RowState::poisoned ? NAN : is_live ? 1.0f : 0.0f;
    if (is_forward) {
      const float of_keys = is_live ? p.stats.load(p.place_in_stats(b, head, query))
                            : state == RowState::empty ? hidden
                                                       : NAN;
      const float of_all = p.with_sinks(head, of_keys);
      if (is_live && p.sink_count > 0) factor = expf(of_keys - of_all);
      if (lse != nullptr && part == 0) lse[p.row(b, head, query)] = of_all;
    }
    if (factor == 1 && from.data == to.data) return;
    for (Index i = part * chunk; i < std::min(to.sizes[3], (part + 1) * chunk); ++i)
      to.store({b, query, head, i}, is_live ? factor * from.load({b, query, head, i}) : factor);
  }
};

/// Writes the caller's dK or dV from cuDNN's, which may be the same memory.
struct WriteKeys {
  Problem p;
  Array from, to;

  constexpr Index count() const { return product(chunks_of(to.sizes)); }
  FLASHWAY_ON_BOTH void operator()(Index number) const {
    const auto [b, key, kv_head, part] = unravel(number, chunks_of(to.sizes));
    const Range queries = p.pieces.queries_of(b, key);
    const bool is_poisoned = *p.found.any_poisoned != 0 && meets_poison(b, key, kv_head, queries);
    const bool is_live = queries.size() > 0 && !is_poisoned;
    if (is_live && from.data == to.data) return;
    for (Index i = part * chunk; i < std::min(to.sizes[3], (part + 1) * chunk); ++i) {
      const Four at{b, key, kv_head, i};
      to.store(at, is_live ? from.load(at) : is_poisoned ? NAN : 0.0f);
    }
  }

 private:
  FLASHWAY_ON_BOTH bool meets_poison(Index b, Index key, Index kv_head, Range queries) const {
    for (Index head = kv_head * p.group; head < (kv_head + 1) * p.group; ++head) {
      for (Index query = queries.begin; query < queries.end; ++query) {
        if (p.state(b, head, query) == RowState::poisoned &&
            p.terms.of(b, head, query, key) != hidden)
          return true;
      }
    }
    return false;
  }
};

/// Sums cuDNN's dBias, for the visible pairs, over the axes along which the caller's broadcasts.
struct WriteBiasGradient {
  Problem p;
  Array from, to;

  constexpr Index count() const { return product(to.sizes); }
  FLASHWAY_ON_BOTH void operator()(Index number) const {
    const Four at = unravel(number, to.sizes);
    const auto along = [&](std::size_t axis, Index all) {
      return to.sizes[axis] > 1 ? Range{at[axis], at[axis] + 1} : Range{0, all};
    };
    const Range rows = along(0, p.batch), heads = along(1, p.heads), queries = along(2, p.queries);
    float sum = 0;
    for (Index b = rows.begin; b < rows.end; ++b) {
      for (Index query = queries.begin; query < queries.end; ++query) {
        Range keys = p.pieces.keys_of(b, query);
        if (to.sizes[3] > 1) keys = {std::max(keys.begin, at[3]), std::min(keys.end, at[3] + 1)};
        for (Index head = heads.begin; head < heads.end; ++head)
          sum += of_row(b, head, query, keys);
      }
    }
    to.store(at, sum * p.terms.factor);
  }

 private:
  FLASHWAY_ON_BOTH float of_row(Index b, Index head, Index query, Range keys) const {
    // Along an axis of size 1, cuDNN has summed already.
    const bool counts = b < from.sizes[0] && head < from.sizes[1];
    const bool is_poisoned = p.state(b, head, query) == RowState::poisoned;
    float sum = 0;
    for (Index key = keys.begin; (counts || is_poisoned) && key < keys.end; ++key) {
      if (p.terms.of(b, head, query, key) != hidden)
        sum += is_poisoned ? NAN : from.load({b, head, query, key});
    }
    return sum;
  }
};

/// dSink = -Σ exp(sink - lse) · Δ over the rows. This sums a run of rows, for all of a head's
/// sinks.
struct SumSinkRuns {
  static constexpr Index run = 16;

  Problem p;
  Array out, d_out;
  const float* lse;
  float* sums;  ///< [heads, runs]

  constexpr Index runs() const { return ceil_div(p.batch * p.queries, run); }
  constexpr Index count() const { return p.heads * runs(); }
  FLASHWAY_ON_BOTH void operator()(Index number) const {
    const Index head = number / runs(), first = number % runs() * run;
    float sum = 0;
    for (Index row = first; row < std::min(first + run, p.batch * p.queries); ++row) {
      const Index b = row / p.queries, query = row % p.queries;
      if (p.state(b, head, query) == RowState::empty) continue;
      float delta = p.state(b, head, query) == RowState::live ? 0.0f : NAN;
      for (Index i = 0; i < out.sizes[3]; ++i)
        delta += out.load({b, query, head, i}) * d_out.load({b, query, head, i});
      sum -= expf(p.with_sinks(head, hidden) - lse[p.row(b, head, query)]) * delta;
    }
    sums[number] = sum;
  }
};

/// Shares those sums out among the sinks.
struct WriteSinkGradient {
  SumSinkRuns of;
  float* to;
  Index sinks;

  constexpr Index count() const { return sinks; }
  FLASHWAY_ON_BOTH void operator()(Index number) const {
    const Problem& p = of.p;
    const Index own_head = number / p.sink_count;
    const Range heads = p.sink_stride > 0 ? Range{own_head, own_head + 1} : Range{0, p.heads};
    double sum = 0;
    for (Index i = heads.begin * of.runs(); i < heads.end * of.runs(); ++i) sum += of.sums[i];
    const float sink = p.sinks[number];
    to[number] =
        sink == hidden ? 0 : expf(sink - p.with_sinks(own_head, hidden)) * static_cast<float>(sum);
  }
};

using Helper = std::variant<Fill, Copy, StageTokens, StageBias, FindStates, WriteQueries, WriteKeys,
                            WriteBiasGradient, SumSinkRuns, WriteSinkGradient>;

}  // namespace flashway::detail::cudnn
