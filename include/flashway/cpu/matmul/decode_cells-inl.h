// The operands of decoding's products with K where Q is rounded: to f16 beside f16 keys, and to
// int16 beside the codes of q8_0 and q4_0. K itself stays exact.
#ifndef FLASHWAY_MATMUL_DECODE_CELLS_INL_H
#define FLASHWAY_MATMUL_DECODE_CELLS_INL_H

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <utility>

#include "flashway/block_formats.h"
#include "flashway/cpu/matmul/int16_tokens-inl.h"
#include "flashway/cpu/simd/blocks-inl.h"
#include "flashway/cpu/simd/integers-inl.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

// Each `round_queries` turns rows of floats into `cells`, whose pitch it sets, and gives the factor
// by which each row's products then have to be multiplied.

#if HWY_ARCH_ARM_A64

/// A product of two f16 is exact in a float, so the sums have the bits that floats would give.
struct F16Cell {
  static constexpr Index size = 2;

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    const auto lower = arm::multiply_add<arm::fmlal>(a.raw, b.raw, sum.raw);
    return Vector(arm::multiply_add<arm::fmlal2>(a.raw, b.raw, lower));
  }

  static void round_queries(Matrix rows, Index count, Index width, Matrix& cells, float* factors) {
    cells.pitch = rows.pitch;
    for (Index row = 0; row < count; ++row) {
      float* const numbers = rows.row(row);
      Vector largest = hn::Zero(df);
      for (Index i = 0; i < width; i += vector_lanes)
        largest = hn::Max(largest, hn::Abs(finite_part(load(numbers + i))));
      const float factor = f16_factor(hn::ReduceMax(df, largest));
      factors[row] = 1 / factor;
      const hn::Rebind<f16, Floats> halves;
      for (Index i = 0; i < width; i += vector_lanes) {
        const auto rounded = hn::DemoteTo(halves, hn::Mul(load(numbers + i), splat(factor)));
        hn::StoreU(hn::BitCast(hn::Half<Floats>(), rounded), hn::Half<Floats>(),
                   cells.row(row) + i / 2);
      }
    }
  }
};

/// The codes of a block as signed bytes. A query's block has its codes' high bytes, then the low.
template <BlockFormat Block>
struct BlockCodes {
  Vector parts[2];

  HWY_INLINE explicit BlockCodes(const Block* block) {
    if constexpr (std::same_as<Block, q8_0>) {
      const auto* const codes = reinterpret_cast<const std::int8_t*>(&block->codes);
      parts[0] = hn::BitCast(df, hn::LoadU(d_bytes, codes));
      parts[1] = hn::BitCast(df, hn::LoadU(d_bytes, codes + 16));
    } else {
      const auto tag = d_unsigned_bytes;
      const auto pairs = hn::LoadU(tag, reinterpret_cast<const std::uint8_t*>(&block->nibbles));
      parts[0] = hn::BitCast(df, hn::Sub(hn::And(pairs, hn::Set(tag, 15)), hn::Set(tag, 8)));
      parts[1] = hn::BitCast(df, hn::Sub(hn::ShiftRight<4>(pairs), hn::Set(tag, 8)));
    }
  }

  /// Integers, whose lanes add up to the product with a query's codes.
  HWY_INLINE Vector times(const float* query) const {
    const auto add = [&](const float* bytes, Vector sum) HWY_ATTR {
      const auto first = arm::multiply_add<arm::sdot>(parts[0].raw, load(bytes).raw, sum.raw);
      return Vector(arm::multiply_add<arm::sdot>(parts[1].raw, load(bytes + 4).raw, first));
    };
    const auto high = hn::BitCast(di, add(query, hn::Zero(df)));
    return add(query + 8, hn::BitCast(df, hn::ShiftLeft<8>(high)));
  }

  static HWY_INLINE void copy_query(const float* codes, float* cells) {
    Shorts high[4], low[4];
    for (int i = 0; i < 4; ++i) {
      low[i] = hn::BitCast(d_shorts, load(codes + 4 * i));
      high[i] = hn::ShiftRight<8>(hn::Add(low[i], hn::Set(d_shorts, 128)));
    }
    for (const Shorts* two : {high, high + 2, low, low + 2}) {
      const auto bytes =
          hn::ConcatEven(d_bytes, hn::BitCast(d_bytes, two[1]), hn::BitCast(d_bytes, two[0]));
      store(hn::BitCast(df, bytes), std::exchange(cells, cells + 4));
    }
  }
};

#elif HWY_TARGET == HWY_AVX2

/// The codes of a block as int16.
template <BlockFormat Block>
struct BlockCodes {
  Shorts parts[2];

  HWY_INLINE explicit BlockCodes(const Block* block) {
    if constexpr (std::same_as<Block, q8_0>) {
      const hn::Half<decltype(d_bytes)> tag;
      const auto* const codes = reinterpret_cast<const std::int8_t*>(&block->codes);
      parts[0] = hn::PromoteTo(d_shorts, hn::LoadU(tag, codes));
      parts[1] = hn::PromoteTo(d_shorts, hn::LoadU(tag, codes + 16));
    } else {
      const auto* const nibbles = reinterpret_cast<const std::uint8_t*>(&block->nibbles);
      const Shorts pairs =
          hn::PromoteTo(d_shorts, hn::LoadU(hn::Half<decltype(d_unsigned_bytes)>(), nibbles));
      parts[0] = hn::Sub(hn::And(pairs, hn::Set(d_shorts, 15)), hn::Set(d_shorts, 8));
      parts[1] = hn::Sub(hn::ShiftRight<4>(pairs), hn::Set(d_shorts, 8));
    }
  }

  /// Integers, whose lanes add up to the product with a query's codes.
  HWY_INLINE Vector times(const float* query) const {
    const auto products = [&](Index part) HWY_ATTR {
      const auto codes = hn::BitCast(d_shorts, load(query + part * vector_lanes));
      return hn::WidenMulPairwiseAdd(di, parts[part], codes);
    };
    return hn::BitCast(df, hn::Add(products(0), products(1)));
  }

  static HWY_INLINE void copy_query(const float* codes, float* cells) {
    std::copy_n(codes, block_numbers / 2, cells);
  }
};

#else

template <BlockFormat Block>
struct BlockCodes;

#endif

/// Q in int16, against blocks. Each block's sum is exact, and meets its scale as a float.
template <BlockFormat Block>
struct CodeCell {
  static constexpr Index size = 2;
  static constexpr Index cells_in_block = block_numbers / size;

  /// sums[r · Width + k] += row r of `queries` · blocks[k][number]
  template <int RowCount, int Width>
  static HWY_INLINE void add_block(const float* queries, const Block* const* blocks, Index number,
                                   Vector* sums) {
    HWY_UNROLL(4)
    for (int k = 0; k < Width; ++k) {
      // With 16 registers, the queries have to be read again for each key.
      if constexpr (vector_registers == 16) asm("" : "+r"(queries));
      const BlockCodes<Block> codes(blocks[k] + number);
      const Vector scale = splat_f16(&blocks[k][number].scale);
      HWY_UNROLL(6)
      for (int r = 0; r < RowCount; ++r) {
        const auto products = hn::BitCast(di, codes.times(queries + r * cells_in_block));
        sums[r * Width + k] = hn::MulAdd(hn::ConvertTo(df, products), scale, sums[r * Width + k]);
      }
    }
  }

  /// The cells are [block][row][cell], so that a pass finds its rows side by side.
  static void round_queries(Matrix rows, Index count, Index width, Matrix& cells, float* factors) {
    alignas(64) PerLane<float> steps, reaches;
    round_tokens(rows, count, width,
                 {{.by_channels = rows}, steps.data(), factors, reaches.data()});
    cells.pitch = count * cells_in_block;
    for (Index block = 0; block < width / block_numbers; ++block) {
      for (Index row = 0; row < count; ++row) {
        BlockCodes<Block>::copy_query(rows.row(row) + block * cells_in_block,
                                      cells.row(block) + row * cells_in_block);
      }
    }
  }
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_DECODE_CELLS_INL_H
#include "flashway/cpu/matmul/decode_cells-inl.h"
#endif
#endif
