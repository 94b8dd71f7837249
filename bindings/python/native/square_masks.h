// Masks that travel as two int32 arrays, which describe squares of 64 × 64 pairs.
//
// A square's state is 0 if it is hidden, 1 if it is full, and n if its pairs are row n - 2 of the
// second array. Such a row has two 32-bit words for each key, with a bit for each query.
// The first array has a row for each band of 64 queries: [batch, heads, bands, n]. In a grid, a row
// has the state of every square. In runs, it has (first square, end, state) for each run of squares
// that is not hidden, in order, and then zeros; so a narrow band of a long sequence stays small.
#pragma once

#include <algorithm>
#include <vector>

#include "call_reader.h"

namespace flashway::python {

inline constexpr std::int32_t hidden_square = 0;
inline constexpr std::int32_t full_square = 1;
inline constexpr std::int32_t first_partial_square = 2;
inline constexpr Index numbers_per_run = 3;

/// The two arrays of a mask in runs. Its partial squares are those of `bits`.
struct SquareRuns {
  std::vector<std::int32_t> runs;
  Index width = 0;

  explicit SquareRuns(const detail::BlockBits& bits) {
    const PairAxes& shape = bits.shape();
    const Index bands =
        shape.batch * shape.heads * detail::ceil_div(shape.queries, detail::word_bits);
    if (detail::is_empty(shape)) return;
    for (Index band = 0; band < bands; ++band) {
      width = std::max(width, numbers_per_run * std::ssize(bits.runs_of(band)));
    }
    runs.resize(detail::to_size(bands * width));
    for (Index band = 0; band < bands; ++band) {
      std::int32_t* next = runs.data() + band * width;
      for (const auto& run : bits.runs_of(band)) {
        *next++ = static_cast<std::int32_t>(run.keys.begin / detail::word_bits);
        *next++ = static_cast<std::int32_t>(detail::ceil_div(run.keys.end, detail::word_bits));
        *next++ = run.is_full() ? full_square
                                : first_partial_square + static_cast<std::int32_t>(run.square);
      }
    }
  }
};

/// Answers for whole squares of one band, which is all that BlockBits asks.
struct SquareReader {
  PairView<const std::int32_t> states;
  PairView<const std::int32_t> squares;
  bool in_runs;

  Visibility classify(const MaskTile& tile) const {
    const Range asked = squares_of(tile);
    if (in_runs) {
      const Index run = first_run_after(tile, asked.begin);
      if (run == run_count() || number(tile, run, 2) == hidden_square) return Visibility::hidden;
      const Range found{number(tile, run, 0), number(tile, run, 1)};
      const bool covers = found.begin <= asked.begin && found.end >= asked.end;
      return detail::visibility(found.begin >= asked.end,
                                covers && number(tile, run, 2) == full_square);
    }
    bool none = true;
    bool all = true;
    for (Index square = asked.begin; square < asked.end && (none || all); ++square) {
      none &= entry(tile, square) == hidden_square;
      all &= entry(tile, square) == full_square;
    }
    return detail::visibility(none, all);
  }

  void fill(const MaskTile& tile, KeyBits bits) const {
    const Index square = squares_of(tile).begin;
    const Index state =
        in_runs ? number(tile, first_run_after(tile, square), 2) : entry(tile, square);
    const Index row = state - first_partial_square;
    require(0 <= row && row < squares.shape().queries,
            "a stored mask names a square that it lacks");
    const auto half = [&](Index at) {
      return std::uint64_t{static_cast<std::uint32_t>(*squares.address(0, 0, row, at))};
    };
    for (Index key = 0; std::uint64_t& word : bits) {
      word = half(2 * key) | half(2 * key + 1) << 32;
      ++key;
    }
  }

 private:
  static Range squares_of(const MaskTile& tile) {
    return {tile.keys.index / detail::word_bits,
            detail::ceil_div(tile.keys.index + tile.keys.count, detail::word_bits)};
  }

  Index entry(const MaskTile& tile, Index place) const {
    return *states.address(tile.batch, tile.head, tile.queries.index / detail::word_bits, place);
  }

  Index run_count() const { return states.shape().keys / numbers_per_run; }

  Index number(const MaskTile& tile, Index run, Index which) const {
    return entry(tile, run * numbers_per_run + which);
  }

  /// The first run that ends after this square, or that is unused.
  Index first_run_after(const MaskTile& tile, Index square) const {
    Range runs{0, run_count()};
    while (runs.size() > 0) {
      const Index middle = runs.begin + runs.size() / 2;
      const bool lies_before =
          number(tile, middle, 2) != hidden_square && number(tile, middle, 1) <= square;
      runs = lies_before ? Range{middle + 1, runs.end} : Range{runs.begin, middle};
    }
    return runs.begin;
  }
};

inline DenseMask read_square_mask(CallReader& reader, bool in_runs) {
  const Index queries = reader.number();
  const Index keys = reader.number();
  const Array& states = reader.array();
  const Array& squares = reader.array();
  require(states.type == Type::int32 && squares.type == Type::int32 &&
              states.shape[2] == detail::ceil_div(queries, detail::word_bits) &&
              (in_runs || states.shape[3] == detail::ceil_div(keys, detail::word_bits)) &&
              squares.shape[3] == 2 * detail::word_bits,
          "a stored mask's arrays are not those that flashway.stored made");
  return DenseMask(detail::BlockBits(
      {states.shape[0], states.shape[1], queries, keys},
      SquareReader{states.pair_view<std::int32_t>(), squares.pair_view<std::int32_t>(), in_runs}));
}

}  // namespace flashway::python
