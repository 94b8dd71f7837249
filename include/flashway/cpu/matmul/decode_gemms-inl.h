// The micro-kernels of decoding: a few rows against K or V where it lies, with the channels along
// the lanes.
#ifndef FLASHWAY_MATMUL_DECODE_GEMMS_INL_H
#define FLASHWAY_MATMUL_DECODE_GEMMS_INL_H

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "flashway/block_formats.h"
#include "flashway/cpu/kv/whole_vector_reader.h"
#include "flashway/cpu/simd/bf16_cell-inl.h"
#include "flashway/cpu/simd/blocks-inl.h"
#include "flashway/cpu/simd/gemm-inl.h"
#include "flashway/cpu/simd/integers-inl.h"
#include "flashway/cpu/simd/prefetch_queue.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

// A pass takes its rows against 4 keys, or 4 vectors of channels. 6 × 4 sums fit 32 registers. 16
// fit 3 × 4, or 4 × 2, which still beats two passes for that common group.
inline constexpr int decode_rows = vector_registers == 16 ? 4 : 6;
/// The second matmul broadcasts its rows one at a time, so there 6 × 2 sums fit 16 registers.
template <class T>
inline constexpr int decode_sum_rows = BlockFormat<T> ? decode_rows : 6;

/// One of the passes that a group of many rows takes over the same keys.
struct DecodePass {
  Index first_row;
  Index number;
  Index count;

  /// The passes take turns to prefetch, which keeps the requests even over all of them.
  bool prefetches(Index step) const { return count == 1 || step % count == number; }
};

/// Calls visit(its rows, DecodePass) for the fewest passes of at most `most` rows.
template <class Visit>
HWY_INLINE void for_each_pass(Index rows, Index most, const Visit& visit) {
  for (DecodePass pass{0, 0, ceil_div(rows, most)}; pass.number < pass.count; ++pass.number) {
    const Index taken = next_pass(rows - pass.first_row, most);
    visit(taken, pass);
    pass.first_row += taken;
  }
}

/// The scales of blocks take registers too.
template <class T>
constexpr int decode_width(int rows) {
  return rows * 4 + (BlockFormat<T> ? 4 : 0) <= vector_registers * 3 / 4 ? 4 : 2;
}

using FourFloats = hn::FixedTag<float, 4>;

template <class Tag>
HWY_INLINE hn::Vec<FourFloats> fold_to_four_lanes(Tag tag, hn::Vec<Tag> sums) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return sums;
  } else {
    const hn::Half<decltype(tag)> half;
    return fold_to_four_lanes(half, hn::Add(hn::LowerHalf(half, sums), hn::UpperHalf(half, sums)));
  }
}

/// The sum of the lanes of each of four vectors.
HWY_INLINE hn::Vec<FourFloats> sum_each(const Vector* v) {
  const hn::Repartition<std::uint64_t, Floats> pairs;
  const auto first = hn::BitCast(
      pairs, hn::Add(hn::InterleaveLower(df, v[0], v[1]), hn::InterleaveUpper(df, v[0], v[1])));
  const auto second = hn::BitCast(
      pairs, hn::Add(hn::InterleaveLower(df, v[2], v[3]), hn::InterleaveUpper(df, v[2], v[3])));
  return fold_to_four_lanes(df,
                            hn::Add(hn::BitCast(df, hn::InterleaveLower(pairs, first, second)),
                                    hn::BitCast(df, hn::InterleaveUpper(pairs, first, second))));
}

/// One head of one key, from the element or block on that holds `channel`.
template <Storable T>
HWY_INLINE const T* row_of(const CacheRows& cache, Index key, Index head, Index channel = 0) {
  return reinterpret_cast<const T*>(cache.starts[key] + head * cache.head_bytes) +
         to_size(channel) / numbers_in<T>;
}

/// Prefetches as many lines as so many numbers of the cache take up.
template <Storable T, Index Numbers>
HWY_INLINE void keep_pace(PrefetchQueue& queue) {
  queue.step<ceil_div(Numbers * Index{sizeof(T)}, numbers_in<T> * cache_line)>();
}

/// Plain elements, with the interface of BlockNumbers.
template <class Cell, Element T>
struct PlainNumbers {
  const T* elements;

  HWY_INLINE Vector from(Index first) const {
    if constexpr (Cell::size == 1) return widen(elements + first);
    return hn::BitCast(
        df, hn::LoadU(Bf16Cell::Halves(), reinterpret_cast<const bf16*>(elements + first)));
  }
};

template <class Cell, Storable T>
HWY_INLINE auto numbers_at(const T* address) {
  if constexpr (BlockFormat<T>) {
    return BlockNumbers<T>(address);
  } else {
    return PlainNumbers<Cell, T>{address};
  }
}

/// sums[r · Width + k] += a(r) · b(k). Each operand is loaded at its first use, so that only the
/// shorter list has to stay in registers.
template <class Cell, int RowCount, int Width, class A, class B>
HWY_INLINE void add_products(const A& a, const B& b, Vector* sums) {
  constexpr bool keeps_a = RowCount < Width;
  Vector rows[RowCount];
  Vector columns[Width];
  HWY_UNROLL(24)
  for (int n = 0; n < RowCount * Width; ++n) {
    const int r = keeps_a ? n % RowCount : n / Width;
    const int k = keeps_a ? n / RowCount : n % Width;
    if (r == 0) columns[k] = b(k);
    if (k == 0) rows[r] = keeps_a ? a(r) : opaque(a(r));
    sums[r * Width + k] = Cell::multiply_add(rows[r], columns[k], sums[r * Width + k]);
  }
}

/// scores[k][r] = scale · the sum of the lanes of sums[r · Width + k], of which there is room for a
/// multiple of four.
template <int RowCount, int Width>
HWY_INLINE void store_scores(const Vector* sums, float scale, float* scores) {
  HWY_UNROLL(6)
  for (int n = 0; n < RowCount * Width; n += 4) {
    if constexpr (RowCount == 4) {  // One key's scores are then a vector.
      const Vector* const key = sums + n / 4;
      const Vector rows[] = {key[0], key[Width], key[Index{2} * Width], key[Index{3} * Width]};
      hn::StoreU(hn::Mul(sum_each(rows), hn::Set(FourFloats(), scale)), FourFloats(),
                 scores + n / 4 * panel_lanes);
    } else {
      alignas(16) float four[4];
      hn::Store(hn::Mul(sum_each(sums + n), hn::Set(FourFloats(), scale)), FourFloats(), four);
      HWY_UNROLL(4)
      for (int j = n; j < n + 4; ++j) {
        if (j < RowCount * Width) scores[j % Width * panel_lanes + j / Width] = four[j - n];
      }
    }
  }
}

/// For each KV head, the scores of `RowCount` of its queries.
template <class Cell, Storable T, int RowCount>
HWY_NOINLINE void dot_rows_of_group(const Tile& tile, CacheRows cache, DecodePass pass,
                                    Matrix queries, float scale, float* scores,
                                    PrefetchQueue& shared_queue) {
  constexpr int width = decode_width<T>(RowCount);
  constexpr Index step = std::max(Cell::size * vector_lanes, numbers_in<T>);
  PrefetchQueue queue = shared_queue;  // A local copy, which the stores cannot alias.
  const Index keys = tile.keys;
  const Index group = tile.lanes / cache.heads;
  // Keys outermost: in a token-major cache the heads of a key are adjacent.
  for (Index key = 0; key < keys; key += width) {
    const bool prefetches = pass.prefetches(key / width);
    for (Index head = 0; head < cache.heads; ++head) {
      const Index lane = head * group + pass.first_row;
      Vector sums[round_up(Index{RowCount} * width, 4)];
      const T* rows[width];
      HWY_UNROLL(24)
      for (Vector& sum : sums) sum = hn::Zero(df);
      // Past the tile's end the last key repeats, into scores that nothing reads.
      HWY_UNROLL(4)
      for (int k = 0; k < width; ++k) rows[k] = row_of<T>(cache, std::min(key + k, keys - 1), head);

      for (Index i = 0, at = 0; i < cache.width; i += step, at += step / numbers_in<T>) {
        if (prefetches) keep_pace<T, step * width>(queue);
        if constexpr (BlockFormat<T> && Cell::size > 1) {
          const float* const cells = queries.row(at) + lane * Cell::cells_in_block;
          Cell::template add_block<RowCount, width>(cells, rows, at, sums);
        } else {
          decltype(numbers_at<Cell>(rows[0])) numbers[width];
          HWY_UNROLL(4)
          for (int k = 0; k < width; ++k) numbers[k] = numbers_at<Cell>(rows[k] + at);
          HWY_UNROLL(8)
          for (Index j = 0; j < step; j += Cell::size * vector_lanes) {
            const auto channels = [&](int k) HWY_ATTR { return numbers[k].from(j); };
            const auto query = [&](int r) HWY_ATTR {
              return load(queries.row(lane + r) + (i + j) / Cell::size);
            };
            add_products<Cell, RowCount, width>(query, channels, sums);
          }
        }
      }

      store_scores<RowCount, width>(sums, scale, scores + key * panel_lanes + lane);
    }
  }
  shared_queue = queue;
}

template <class Cell, Storable T, int... Less>
auto dot_pass(std::integer_sequence<int, Less...> /*all*/, Index rows) {
  static constexpr std::array passes{&dot_rows_of_group<Cell, T, Less + 1>...};
  return passes[to_size(rows - 1)];
}

/// scores[key][lane] = scale · keys[key] · queries[lane]
template <class Cell, Storable T>
void decode_dot(const Tile& tile, const CacheRows& keys, Matrix queries, float scale, float* scores,
                PrefetchQueue& queue) {
  // The softmax works on whole vectors, so the lanes past the last must hold numbers too.
  const Index last_vector = (tile.lanes - 1) / vector_lanes * vector_lanes;
  for (Index key = 0; key < tile.keys; ++key) {
    store(hn::Zero(df), scores + key * panel_lanes + last_vector);
  }
  for_each_pass(tile.lanes / keys.heads, decode_rows, [&](Index rows, const DecodePass& pass) {
    dot_pass<Cell, T>(std::make_integer_sequence<int, decode_rows>(), rows)(
        tile, keys, pass, queries, scale, scores, queue);
  });
}

/// The arguments of decode_sum().
struct DecodeSum {
  const Tile& tile;
  const float* weights;
  const CacheRows& values;
  const float* rescale;
  Matrix out;
  PrefetchQueue& queue;
};

/// Vector `v` of the channels from `skip` on: those of one key, or as pairs with the next key's.
template <class Cell, Storable T>
HWY_INLINE Vector value_cells(const T* row, const T* next_row, Index skip, int v) {
  const Index i = v / Cell::size * Cell::size * vector_lanes;
  const Vector first = numbers_at<Cell>(row + i / numbers_in<T>).from(skip + i % numbers_in<T>);
  if constexpr (Cell::size == 1) {
    return first;
  } else {
    const auto own = hn::BitCast(d_shorts, first);
    const auto next = hn::BitCast(d_shorts, numbers_at<Cell>(next_row).from(i));
    return hn::BitCast(df, v % 2 == 0 ? hn::InterleaveWholeLower(d_shorts, own, next)
                                      : hn::InterleaveWholeUpper(d_shorts, own, next));
  }
}

/// `RowCount` lanes of one KV head, in `VectorCount` vectors of channels from `channel` on.
template <class Cell, Storable T, int RowCount, int VectorCount, bool SkipsHidden = false>
HWY_NOINLINE void sum_strip(const DecodeSum& all, Index head, Index lane, Index channel,
                            bool prefetches) {
  PrefetchQueue queue = all.queue;
  Vector sums[RowCount * VectorCount];
  HWY_UNROLL(24)
  for (Vector& sum : sums) sum = hn::Zero(df);

  const Tile tile = all.tile;
  const CacheRows cache = all.values;
  const float* weights = all.weights + lane;
  // A strip that is narrower than a block may start inside one.
  const Index skip = VectorCount * vector_lanes < numbers_in<T> ? channel & (numbers_in<T> - 1) : 0;
  for (Index key = 0; key < tile.keys; key += Cell::size, weights += panel_lanes) {
    if (prefetches) keep_pace<T, Cell::size * VectorCount * vector_lanes>(queue);
    const T* const row = row_of<T>(cache, key, head, channel);
    const T* const last_row = row_of<T>(cache, key + Cell::size - 1, head, channel);
    const auto values = [&](int v) HWY_ATTR { return value_cells<Cell>(row, last_row, skip, v); };
    const auto weight = [&](int r) HWY_ATTR { return splat_factor(weights[r]); };
    if (SkipsHidden && (tile.visible[key] >> lane & 1) == 0) continue;
    add_products<Cell, RowCount, VectorCount>(weight, values, sums);
  }
  all.queue = queue;

  const Matrix out = all.out;
  HWY_UNROLL(6)
  for (int r = 0; r < RowCount; ++r) {
    const Vector rescale = splat(all.rescale[lane + r]);
    HWY_UNROLL(4)
    for (int v = 0; v < VectorCount; ++v) {
      float* const target = out.row(lane + r) + channel + v * vector_lanes;
      store(hn::MulAdd(load(target), rescale, sums[r * VectorCount + v]), target);
    }
  }
}

template <class Cell, Storable T, int RowCount = decode_sum_rows<T>>
HWY_INLINE void sum_all_channels(Index rows, const DecodeSum& all, Index head,
                                 const DecodePass& pass) {
  if constexpr (RowCount > 1) {
    if (rows < RowCount) return sum_all_channels<Cell, T, RowCount - 1>(rows, all, head, pass);
  }
  constexpr int wide = decode_width<T>(RowCount);
  constexpr int narrow = std::min<int>(wide, Cell::size * widest_vector / vector_lanes);
  const Index lane = head * (all.tile.lanes / all.values.heads) + pass.first_row;
  for (Index channel = 0, strip = 0; channel < all.values.width; ++strip) {
    const bool is_wide = channel + wide * vector_lanes <= all.values.width;
    const auto sum =
        is_wide ? &sum_strip<Cell, T, RowCount, wide> : &sum_strip<Cell, T, RowCount, narrow>;
    sum(all, head, lane, channel, pass.prefetches(strip));
    channel += (is_wide ? wide : narrow) * vector_lanes;
  }
}

/// A hidden pair has the weight 0, which hides any value but a NaN or an infinity.
template <Storable T>
bool hides_what_is_not_finite(const DecodeSum& all, Index head, Range lanes) {
  const std::uint64_t own = low_bits(lanes.end) & ~low_bits(lanes.begin);
  Vector poison[2] = {hn::Zero(df), hn::Zero(df)};
  for (Index key = 0; key < all.tile.keys; ++key) {
    for (Index i = 0; (all.tile.visible[key] & own) != own && i < all.values.width;
         i += vector_lanes) {
      const Vector value =
          numbers_at<FloatCell>(row_of<T>(all.values, key, head, i)).from(i % numbers_in<T>);
      poison[0] = std::exchange(poison[1], hn::Or(poison[0], hn::Sub(value, value)));
    }
  }
  return !hn::AllFalse(df, hn::IsNaN(hn::Or(poison[0], poison[1])));
}

/// out[lane] = rescale[lane] · out[lane] + Σ weights[key][lane] · values[key]. Pairs of bf16 need
/// an even number of keys, which all lanes see.
template <class Cell, Storable T>
void decode_sum(const Tile& tile, const float* weights, const CacheRows& values,
                const float* rescale, Matrix out, PrefetchQueue& queue) {
  const DecodeSum all{tile, weights, values, rescale, out, queue};
  const Index group = tile.lanes / values.heads;
  for (Index head = 0; head < values.heads; ++head) {
    if constexpr (Cell::size == 1) {
      const Range lanes{head * group, (head + 1) * group};
      if (tile.visible != nullptr && hides_what_is_not_finite<T>(all, head, lanes)) {
        for (Index lane = lanes.begin; lane < lanes.end; ++lane) {
          for (Index channel = 0; channel < values.width; channel += vector_lanes)
            sum_strip<Cell, T, 1, 1, true>(all, head, lane, channel, false);
        }
        continue;
      }
    }
    for_each_pass(group, decode_sum_rows<T>, [&](Index rows, const DecodePass& pass) HWY_ATTR {
      sum_all_channels<Cell, T>(rows, all, head, pass);
    });
  }
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_DECODE_GEMMS_INL_H
#include "flashway/cpu/matmul/decode_gemms-inl.h"
#endif
#endif
