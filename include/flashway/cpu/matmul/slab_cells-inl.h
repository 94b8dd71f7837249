// The micro-kernel's cells for each format of page. B is a word of the page, which may take several
// multiply-adds: part p of n has the word's numbers p, p + n and so on, and so has its cell of A.
#ifndef FLASHWAY_MATMUL_SLAB_CELLS_INL_H
#define FLASHWAY_MATMUL_SLAB_CELLS_INL_H

#include <cstdint>

#include "flashway/cpu/kv/page_codes-inl.h"
#include "flashway/cpu/simd/bf16_cell-inl.h"
#include "flashway/cpu/simd/cell-inl.h"
#include "flashway/cpu/simd/gemm-inl.h"
#include "flashway/cpu/simd/integers-inl.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

template <class Base>
struct PageCell : Base {
  static constexpr bool streams = true;
  static constexpr bool is_integer = false;
  static constexpr int most_rows = tile_rows;
  static constexpr Index per_word = Base::size;
};

struct F16Words : PageCell<FloatCell> {
  using Word = f16;
  using Bits = std::int16_t;
  static constexpr Bits exponent_bits = 0x7c00;

  static HWY_INLINE Vector part_of(const f16* words, int /*part*/) { return widen(words); }
};

/// Two bf16 against two floats.
struct WidenedBf16Words : PageCell<FloatCell> {
  using Bits = Bf16Cell::Bits;
  static constexpr Bits exponent_bits = Bf16Cell::exponent_bits;
  static constexpr Index per_word = 2;
  static constexpr int parts = 2;

  static HWY_INLINE Vector part_of(const float* words, int part) {
    const auto bits = hn::BitCast(du, load(words));
    return hn::BitCast(
        df, part == 0 ? hn::ShiftLeft<16>(bits) : hn::And(bits, hn::Set(du, 0xffff0000)));
  }
};

/// A is unsigned, B is signed, and the sums are 32-bit integers in a Vector's bits.
template <Index PerWord, int Parts>
struct IntegerCell : PageCell<FloatCell> {
  static constexpr bool is_integer = true;
  static constexpr int most_rows = vector_registers == 16 ? 4 : tile_rows;
  static constexpr Index per_word = PerWord;
  static constexpr int parts = Parts;
  static constexpr Index size = PerWord / Parts;
  /// The largest number in A.
  static constexpr float top = size == 4 ? 255 : 32767;

  static HWY_INLINE Vector as_float(Vector sum) { return hn::ConvertTo(df, hn::BitCast(di, sum)); }
};

struct Int8Words : IntegerCell<4, 1> {
  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    return add_int8_products(a, b, sum);
  }
};

/// Without an int8 dot product, B is widened to 16 bits, and A then gets 16 bits at no cost.
struct WidenedInt8Words : IntegerCell<4, 2> {
  static HWY_INLINE Vector part_of(const float* words, int part) {
    const auto bits = hn::BitCast(d_shorts, load(words));
    return hn::BitCast(df, hn::ShiftRight<8>(part == 0 ? hn::ShiftLeft<8>(bits) : bits));
  }

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    return add_int16_products(hn::BitCast(d_shorts, a), hn::BitCast(d_shorts, b), sum);
  }
};

template <bool HasInt8Dot>
struct Int4Words : IntegerCell<8, 2> {
  static HWY_INLINE Vector part_of(const float* words, int part) {
    const auto bits = hn::BitCast(du, load(words));
    const auto codes = hn::And(part == 0 ? bits : hn::ShiftRight<4>(bits), hn::Set(du, 0x0f0f0f0f));
    return hn::BitCast(df, hn::TableLookupBytes(hn::LoadDup128(d_bytes, int4_codebook),
                                                hn::BitCast(d_bytes, codes)));
  }

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    if constexpr (HasInt8Dot) return add_int8_products(a, b, sum);
    // Two products of an int8 and a codebook value just fit 16 bits.
    const auto pairs = hn::SatWidenMulPairwiseAdd(d_shorts, hn::BitCast(d_unsigned_bytes, a),
                                                  hn::BitCast(d_bytes, b));
    return add_int16_products(pairs, hn::Set(d_shorts, 1), sum);
  }
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_SLAB_CELLS_INL_H
#include "flashway/cpu/matmul/slab_cells-inl.h"
#endif
#endif
