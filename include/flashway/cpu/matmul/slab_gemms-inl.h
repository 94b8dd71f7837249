// Forward's two matmuls on a slab, where it lies. They are the micro-kernel with its roles
// swapped: a query's numbers are broadcast, and the slab's words run along the lanes.
#ifndef FLASHWAY_MATMUL_SLAB_GEMMS_INL_H
#define FLASHWAY_MATMUL_SLAB_GEMMS_INL_H

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "flashway/cpu/simd/gemm-inl.h"
#include "flashway/cpu/simd/integers-inl.h"
#include "flashway/cpu/simd/page_kernels.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/tile_gemms-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/detail/page_layout.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

template <class Cell, int VectorCount, int Most>
HWY_INLINE void tile_of_rows(Index rows, const Gemm& gemm, Index row, Index column) {
  if constexpr (Most > 1) {
    if (rows < Most) return tile_of_rows<Cell, VectorCount, Most - 1>(rows, gemm, row, column);
  }
  register_tile<Cell, Most, VectorCount>(gemm, row, column);
}

/// Takes a group of heads in as few passes as the registers allow, of nearly equal size. Meanwhile
/// it prefetches the next slab, at an even pace.
template <class Cell, int VectorCount = tile_vectors, int MostRows = Cell::most_rows>
void slab_gemm(const SlabTile& at, Gemm gemm) {
  if constexpr (VectorCount < 4) {  // One or two rows need more vectors, to have enough sums.
    if (gemm.rows <= 2) return slab_gemm<Cell, 4, 2>(at, gemm);
  }
  constexpr Index strip = VectorCount * vector_lanes;
  constexpr Index narrow_strip = std::min(strip, widest_vector);
  const Index passes = ceil_div(gemm.rows, MostRows);
  const Index strips = gemm.columns / strip + gemm.columns % strip / narrow_strip;
  const Index pace = ceil_div(at.layout.word_bytes(), passes * strips * gemm.steps);
  gemm.ahead = reinterpret_cast<std::uintptr_t>(at.next_slab);
  gemm.ahead_step = to_size(std::min<Index>(pace, strip * Index{sizeof(typename Cell::Word)}));
  for (Index column = 0; column < gemm.columns;) {
    const bool is_whole = gemm.columns - column >= strip;
    for (Index pass = 0, row = 0; pass < passes; ++pass) {
      const Index rows = ceil_div(gemm.rows - row, passes - pass);
      is_whole ? tile_of_rows<Cell, VectorCount, MostRows>(rows, gemm, row, column)
               : tile_of_rows<Cell, narrow_strip / vector_lanes, MostRows>(rows, gemm, row, column);
      gemm.ahead += to_size(gemm.steps) * gemm.ahead_step;
      row += rows;
    }
    column += is_whole ? strip : narrow_strip;
  }
  for (Index byte = at.layout.word_bytes(); byte < at.layout.bytes(); byte += cache_line) {
    prefetch_line(reinterpret_cast<std::uintptr_t>(at.next_slab) + to_size(byte));
  }
}

/// Rounds `count` rows of one vector of lanes to zero + number / scale, and joins them into cells.
/// `cells` may be `numbers`.
template <class Cell>
HWY_INLINE void quantise_to_cells(const float* numbers, Index count, Vector scale, float zero,
                                  float* cells) {
  const Vector factor = hn::IfThenElseZero(hn::Gt(scale, hn::Zero(df)), hn::Div(splat(1), scale));
  for (Index first = 0; first < count;
       first += Cell::per_word, cells += Cell::parts * panel_lanes) {
    hn::Vec<decltype(di)> joined[Cell::parts];
    HWY_UNROLL(8)
    for (int i = 0; i < Cell::per_word; ++i, numbers += panel_lanes) {
      const auto level = hn::NearestInt(hn::MulAdd(load(numbers), factor, splat(zero)));
      const auto shifted = hn::ShiftLeftSame(level, i / Cell::parts * (32 / int{Cell::size}));
      joined[i % Cell::parts] = i < Cell::parts ? level : hn::Or(joined[i % Cell::parts], shifted);
    }
    HWY_UNROLL(2)
    for (int part = 0; part < Cell::parts; ++part)
      store(hn::BitCast(df, joined[part]), cells + part * panel_lanes);
  }
}

/// The integer that stands for 0 in a query. The sum of a dot product has to fit 32 bits.
template <class Cell>
float query_zero_point(Index width) {
  return std::floor(std::min(Cell::top, 0x1p24f / static_cast<float>(width)) / 2);
}

template <class Cell>
void quantise_queries(float* panel, Index width, Index lanes, LaneScales& scales) {
  const float zero = query_zero_point<Cell>(width);
  for (Index lane = 0; lane < lanes; lane += vector_lanes) {
    Vector largest = hn::Zero(df);
    Vector poison = hn::Zero(df);  // NaN if a channel is not finite.
    for (Index channel = 0; channel < width; ++channel) {
      const Vector number = load(panel + channel * panel_lanes + lane);
      largest = hn::Max(largest, hn::Abs(number));
      poison = hn::MulAdd(number, hn::Zero(df), poison);
    }
    const Vector scale = scale_for(largest, zero);
    quantise_to_cells<Cell>(panel + lane, width, scale, zero, panel + lane);
    store(hn::Add(scale, poison), scales.scale.data() + lane);
  }
}

template <class Cell>
void slab_dot(const SlabTile& at, Matrix queries, const LaneScales& scales, float scale,
              float* scores) {
  const Range tokens{at.tokens.begin / widest_vector * widest_vector,
                     round_up(at.tokens.end, widest_vector)};
  const Index width = at.layout.width();
  slab_gemm<Cell>(at, {.rows = at.lanes.size(),
                       .columns = tokens.size(),
                       .steps = Cell::is_integer ? width / Cell::per_word
                                                 : ceil_div(at.layout.dim, Cell::per_word),
                       .a = queries.row(at.lanes.begin),
                       .a_row = queries.pitch,
                       .a_step = 1,
                       .b = reinterpret_cast<const typename Cell::Word*>(at.slab) + tokens.begin,
                       .b_pitch = page_tokens,
                       .c = {scores + at.lanes.begin * page_tokens + tokens.begin, page_tokens},
                       .prefetch = nullptr,
                       .accumulate = false,
                       .scale = Cell::is_integer ? 1 : scale});
  if constexpr (Cell::is_integer) {
    // Σ (a - zero) b = Σ a b - zero Σ b
    const TokenScales& keys = at.layout.scales(at.slab);
    const Vector zero = splat(query_zero_point<Cell>(width));
    for (Index lane = at.lanes.begin; lane < at.lanes.end; ++lane) {
      const Vector factor = splat(scale * scales.scale[to_size(lane)]);
      for (Index token = tokens.begin; token < tokens.end; token += vector_lanes) {
        float* const score = scores + lane * page_tokens + token;
        const Vector sum = hn::NegMulAdd(zero, load(keys.offset.data() + token), load(score));
        store(hn::Mul(hn::Mul(sum, load(keys.scale.data() + token)), factor), score);
      }
    }
  }
}

/// Folds each value's scale into one vector of weights. `of_token(n)` gives number n of its lanes'
/// TokenScales. Returns the largest products, and the weighted sum of the values' means.
template <class OfToken>
HWY_INLINE void fold_scales(Range tokens, const float* weights, const OfToken& of_token,
                            float* products, Vector& largest, Vector& means) {
  // Two accumulators of each kind take turns, so that no step waits for the last.
  Vector most[2] = {hn::Zero(df), hn::Zero(df)};
  Vector sum[2] = {hn::Zero(df), hn::Zero(df)};
  for (Index token = tokens.begin; token < tokens.end;
       ++token, weights += panel_lanes, products += panel_lanes) {
    const Vector scaled = hn::Mul(load(weights), of_token(token));
    sum[0] =
        std::exchange(sum[1], hn::MulAdd(load(weights), of_token(page_tokens + token), sum[0]));
    most[0] = std::exchange(most[1], hn::Max(most[0], scaled));
    store(scaled, products);
  }
  largest = hn::Max(most[0], most[1]);
  means = hn::Add(sum[0], sum[1]);
}

/// Turns `count` rows of one vector of lanes into cells, in place. Returns their scale.
template <class Cell>
HWY_INLINE Vector round_weights(float* column, Index count, Vector largest) {
  if constexpr (Cell::size == 2) {  // At 15 bits, no weight that matters is lost.
    const Vector scale = scale_for(largest, Cell::top);
    quantise_to_cells<Cell>(column, count, scale, 0, column);
    return scale;
  }
  const Vector scale = WeightCodes::step_for(largest);
  WeightCodes codes(scale);
  float* cells = column;
  for (Index first = 0; first < count; first += Cell::per_word) {
    HWY_UNROLL(2)
    for (int part = 0; part < Cell::parts; ++part, cells += panel_lanes)
      store(codes.next_cell(column + (first + part) * panel_lanes, Cell::parts * panel_lanes),
            cells);
  }
  return scale;
}

template <class Cell>
void quantise_weights(const PerLane<const TokenScales*>& values, Index lanes, Range tokens,
                      const float* weights, QuantisedWeights& to) {
  const Range whole{tokens.begin / Cell::per_word * Cell::per_word,
                    round_up(tokens.end, Cell::per_word)};
  for (Index lane = 0; lane < lanes; lane += vector_lanes) {
    const auto row = [&](Index token) {
      return to.cells + (token - whole.begin) * panel_lanes + lane;
    };
    for (Index token = whole.begin; token < tokens.begin; ++token) store(hn::Zero(df), row(token));
    for (Index token = tokens.end; token < whole.end; ++token) store(hn::Zero(df), row(token));

    const Index count = std::min(vector_lanes, lanes - lane);
    const TokenScales* const* const own = values.data() + lane;
    Vector largest;
    Vector means;
    if (own[0] == own[count - 1]) {
      const auto* const numbers = reinterpret_cast<const float*>(own[0]);
      fold_scales(
          tokens, weights + lane, [&](Index n) HWY_ATTR { return splat(numbers[n]); },
          row(tokens.begin), largest, means);
    } else {  // Several KV heads share the vector.
      constexpr Index width = 2 * page_tokens;
      alignas(64) float rows[vector_lanes * width];
      alignas(64) float columns[width * vector_lanes];
      for (Index i = 0; i < count; ++i) {
        for (Index n = 0; n < width; n += vector_lanes) {
          store(load(reinterpret_cast<const float*>(own[i]) + n), rows + i * width + n);
        }
      }
      transpose({rows, width}, count, width, {columns, vector_lanes});
      fold_scales(
          tokens, weights + lane,
          [&](Index n) HWY_ATTR { return load(columns + n * vector_lanes); }, row(tokens.begin),
          largest, means);
    }
    store(round_weights<Cell>(to.cells + lane, whole.size(), largest),
          to.scales.scale.data() + lane);
    store(means, to.means.data() + lane);
  }
}

template <class Cell>
void slab_sum(const SlabTile& at, const float* weights, const float* rescale, Matrix out,
              const SumScratch& room) {
  const Range words{at.tokens.begin / Cell::per_word, ceil_div(at.tokens.end, Cell::per_word)};
  const Index width = at.layout.width();
  const auto* values = reinterpret_cast<const typename Cell::Word*>(at.slab);
  const auto& [scales, means, cells] = room.rounded;
  if (const Index floats = at.layout.word_bytes() / 4;
      !Cell::is_integer && at.layout.not_finite(at.slab) != 0 &&
      copy_if_not_finite<Cell>({reinterpret_cast<float*>(at.slab), floats}, 1, floats,
                               {room.slab, floats})) {
    values = reinterpret_cast<const typename Cell::Word*>(room.slab);
  }
  slab_gemm<Cell>(at, {.rows = at.lanes.size(),
                       .columns = width,
                       .steps = words.size(),
                       .a = (Cell::is_integer ? cells : weights) + at.lanes.begin,
                       .a_row = 1,
                       .a_step = panel_lanes,
                       .b = values + words.begin * width,
                       .b_pitch = width,
                       .c = room.sums,
                       .prefetch = nullptr,
                       .accumulate = false});
  for (Index lane = at.lanes.begin; lane < at.lanes.end; ++lane) {
    const float* const sum = room.sums.row(lane - at.lanes.begin);
    float* const total = out.row(lane);
    const Vector factor = splat(rescale[lane]);
    for (Index i = 0; i < width; i += vector_lanes) {
      Vector term = load(sum + i);
      if constexpr (Cell::is_integer) {
        term = hn::Mul(term, splat(scales.scale[to_size(lane)]));
        term = hn::MulAdd(load(room.transformed_ones + i), splat(means[to_size(lane)]), term);
      }
      store(hn::MulAdd(load(total + i), factor, term), total + i);
    }
  }
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_SLAB_GEMMS_INL_H
#include "flashway/cpu/matmul/slab_gemms-inl.h"
#endif
#endif
