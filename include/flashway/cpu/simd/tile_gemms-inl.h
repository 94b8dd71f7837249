// Attention's three shapes of matmul on one tile.
#ifndef FLASHWAY_SIMD_TILE_GEMMS_INL_H
#define FLASHWAY_SIMD_TILE_GEMMS_INL_H

#include <bit>
#include <cstdint>
#include <utility>

#include "flashway/cpu/simd/gemm-inl.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

// NOLINTBEGIN(readability-non-const-parameter): the GEMM writes them.
/// scores[key][lane] = scale · Σ keys[key][channel] · panel[channel][lane]. If there are
/// `row_maxima`, it raises each lane's to cover its scores.
template <class Cell>
void dot(const Tile& tile, Matrix keys, Index channels, const float* panel, float scale,
         float* scores, float* row_maxima) {
  run_gemm<Cell>({.rows = tile.keys,
                  .columns = tile.lanes,
                  .steps = ceil_div(channels, Cell::size),
                  .a = keys.data,
                  .a_row = keys.pitch,
                  .a_step = 1,
                  .b = panel,
                  .b_pitch = panel_lanes,
                  .c = {scores, panel_lanes},
                  .prefetch = tile.prefetch,
                  .accumulate = false,
                  .scale = scale,
                  .row_maxima = row_maxima});
}
// NOLINTEND(readability-non-const-parameter)

// A hidden pair has weight 0, but 0 · NaN is NaN. So where a partial tile has terms that are not
// finite, the matmul runs on a copy with zeros in their place, and they are then added one by one
// for the visible pairs. All other results keep their bits.

/// If any of the cells holds a NaN or an infinity, copies them all with zeros for those.
template <class Cell>
bool copy_if_not_finite(Matrix cells, Index rows, Index width, Matrix copy) {
  const hn::Repartition<typename Cell::Bits, Floats> tag;
  const auto exponent_bits = hn::Set(tag, Cell::exponent_bits);
  auto largest = hn::Zero(tag);
  for (Index row = 0; row < rows; ++row) {
    for (Index i = 0; i < width; i += vector_lanes) {
      largest = hn::Max(
          largest, hn::And(hn::BitCast(tag, load_unaligned(cells.row(row) + i)), exponent_bits));
    }
  }
  if (hn::AllFalse(tag, hn::Eq(largest, exponent_bits))) return false;

  for (Index row = 0; row < rows; ++row) {
    for (Index i = 0; i < width; i += vector_lanes) {
      const auto bits = hn::BitCast(tag, load_unaligned(cells.row(row) + i));
      const auto finite =
          hn::IfThenZeroElse(hn::Eq(hn::And(bits, exponent_bits), exponent_bits), bits);
      store(hn::BitCast(df, finite), copy.row(row) + i);
    }
  }
  return true;
}

/// Number `index` along the paired axis, whose cells are `step` apart.
template <class Cell>
float number_at(const float* cells, Index step, Index index) {
  return Cell::number_at(cells + index / Cell::size * step, index % Cell::size);
}

/// Adds one key's values that are not finite, for the lanes in `seers`. `value(channel)` and
/// `weight(lane)` read the operands, and `output(lane, channel)` is the sum to add to.
template <class Value, class Weight, class Output>
void add_non_finite_values(std::uint64_t seers, Index channels, const Value& value,
                           const Weight& weight, const Output& output) {
  for (Index channel = 0; channel < channels; ++channel) {
    const float term = value(channel);
    for (std::uint64_t bits = hwy::ScalarIsFinite(term) ? 0 : seers; bits != 0; bits &= bits - 1) {
      const Index lane = std::countr_zero(bits);
      output(lane, channel) += term * weight(lane);
    }
  }
}

/// The same for one lane's row, and the keys that it sees. `weight(key)` reads the other operand.
template <class Value, class Weight>
void add_non_finite_row(const Tile& tile, Index lane, Index channels, const Value& value,
                        const Weight& weight, Matrix out) {
  for (Index channel = 0; channel < channels; ++channel) {
    const float term = value(channel);
    for (Index key = 0; !hwy::ScalarIsFinite(term) && key < tile.keys; ++key) {
      if ((tile.lanes_seeing(key) >> lane & 1) != 0) out.row(key)[channel] += term * weight(key);
    }
  }
}

/// The rest of a sum over the keys, whose terms `value(key, channel)` reads.
template <class Cell, class Value>
void add_non_finite_keys(const Tile& tile, const float* weights, Index channels,
                         const PanelSums& sums, const Value& value) {
  for (Index key = 0; key < tile.keys; ++key) {
    add_non_finite_values(
        tile.visible[key], channels, [&](Index channel) { return value(key, channel); },
        [&](Index lane) { return number_at<Cell>(weights + lane, panel_lanes, key); },
        [&](Index lane, Index channel) -> float& { return sums(lane, channel); });
  }
}

/// The rest of a sum over the lanes.
template <class Cell>
void add_non_finite_lanes(const Tile& tile, const float* weights, Matrix terms, Index channels,
                          Matrix out) {
  for (Index lane = 0; lane < tile.lanes; ++lane) {
    add_non_finite_row(
        tile, lane, channels,
        [&](Index channel) { return number_at<Cell>(terms.data + channel, terms.pitch, lane); },
        [&](Index key) { return number_at<Cell>(weights + key * panel_lanes, 1, lane); }, out);
  }
}

/// sums(lane, channel) = rescale[lane] · itself + Σ terms[key][channel] · weights[key][lane], with
/// the same bits in either layout. `rescale` may be null, and sums by rows take none. `spare` has
/// room for a copy of `terms`.
template <class Cell>
void sum_over_keys(const Tile& tile, const float* weights, Matrix terms, Index channels,
                   const float* rescale, const PanelSums& sums, Matrix spare) {
  const Index steps = ceil_div(tile.keys, Cell::size);
  const bool isolate =
      tile.visible != nullptr && copy_if_not_finite<Cell>(terms, steps, channels, spare);
  const Matrix finite = isolate ? spare : terms;
  const bool by_rows = sums.by_rows;
  run_gemm<Cell>({.rows = by_rows ? tile.lanes : channels,
                  .columns = by_rows ? channels : tile.lanes,
                  .steps = steps,
                  .a = by_rows ? weights : finite.data,
                  .a_row = 1,
                  .a_step = by_rows ? panel_lanes : finite.pitch,
                  .b = by_rows ? finite.data : weights,
                  .b_pitch = by_rows ? finite.pitch : panel_lanes,
                  .c = sums.numbers,
                  .prefetch = tile.prefetch,
                  .rescale = rescale});
  if (!isolate) return;
  add_non_finite_keys<Cell>(tile, weights, channels, sums, [&](Index key, Index channel) {
    return number_at<Cell>(terms.data + channel, terms.pitch, key);
  });
}

/// out[key][channel] += Σ weights[key][lane] · terms[lane][channel]
template <class Cell>
void sum_over_lanes(const Tile& tile, const float* weights, Matrix terms, Index channels,
                    Matrix out, Matrix spare) {
  const Index steps = ceil_div(tile.lanes, Cell::size);
  const bool isolate =
      tile.visible != nullptr && copy_if_not_finite<Cell>(terms, steps, channels, spare);
  const Matrix finite = isolate ? spare : terms;
  run_gemm<Cell>({.rows = tile.keys,
                  .columns = channels,
                  .steps = steps,
                  .a = weights,
                  .a_row = panel_lanes,
                  .a_step = 1,
                  .b = finite.data,
                  .b_pitch = finite.pitch,
                  .c = out,
                  .prefetch = tile.prefetch});
  if (isolate) add_non_finite_lanes<Cell>(tile, weights, terms, channels, out);
}

/// The mean of `terms` over the tile's keys.
template <class Cell>
void mean_of_keys(const Tile& tile, Matrix terms, Index channels, float* mean) {
  const Index steps = ceil_div(tile.keys, Cell::size);
  for (Index i = 0; i < channels; i += vector_lanes) {
    Vector sum = hn::Zero(df);
    for (Index step = 0; step < steps; ++step) {
      sum = Cell::add_numbers(load_unaligned(terms.row(step) + i), sum);
    }
    store(hn::Mul(sum, splat(1.0f / static_cast<float>(tile.keys))), mean + i);
  }
}

/// sums(lane, channel) += weights[lane] · mean[channel]
inline void add_outer_product(const Tile& tile, const float* weights, const float* mean,
                              Index channels, const PanelSums& sums) {
  const auto [down, across] = sums.by_rows ? std::pair(weights, mean) : std::pair(mean, weights);
  const auto [rows, columns] =
      sums.by_rows ? std::pair(tile.lanes, channels) : std::pair(channels, tile.lanes);
  for (Index row = 0; row < rows; ++row) {
    const Vector factor = splat(down[row]);
    float* const to = sums.numbers.row(row);
    for (Index i = 0; i < columns; i += vector_lanes) {
      store(hn::MulAdd(factor, load(across + i), load(to + i)), to + i);
    }
  }
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_TILE_GEMMS_INL_H
#include "flashway/cpu/simd/tile_gemms-inl.h"
#endif
#endif
