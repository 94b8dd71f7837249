// Turns the floats of one token into codes, and places those in a slab. In a row, a code takes the
// lowest of 32 bits.
#ifndef FLASHWAY_KV_PAGE_CODES_INL_H
#define FLASHWAY_KV_PAGE_CODES_INL_H

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#include "flashway/cpu/simd/integers-inl.h"
#include "flashway/cpu/simd/page_kernels.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/detail/page_layout.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// What each int4 code stands for: Lloyd and Max's values for normal numbers with a deviation of
/// 23, as transformed ones are. They leave a sixth less squared error than even steps.
alignas(16) inline constexpr std::int8_t int4_codebook[16] = {3,  9,  15,  22,  29,  37,  48,  63,
                                                              -3, -9, -15, -22, -29, -37, -48, -63};
inline constexpr float int4_deviation = 23;

/// The value in the int4 codebook that is nearest to each number.
HWY_INLINE Vector nearest_in_codebook(Vector numbers) {
  Vector value = splat(int4_codebook[0]);
  HWY_UNROLL(7)
  for (int code = 1; code < 8; ++code) {
    const Vector halfway =
        splat(static_cast<float>(int4_codebook[code - 1] + int4_codebook[code]) / 2);
    value = hn::IfThenElse(hn::Gt(hn::Abs(numbers), halfway), splat(int4_codebook[code]), value);
  }
  return hn::CopySignToAbs(value, numbers);
}

HWY_INLINE hn::Vec<decltype(di)> code_of(Vector value) {
  Vector code = hn::IfThenElseZero(hn::IsNegative(value), splat(8));
  HWY_UNROLL(7)
  for (int below = 0; below < 7; ++below) {
    code = hn::Add(
        code, hn::IfThenElseZero(hn::Gt(hn::Abs(value), splat(int4_codebook[below])), splat(1)));
  }
  return hn::NearestInt(code);
}

/// Writes the codebook values nearest to the row times `factor`. Returns their dot products with
/// the row and with themselves. The codebook of int8 is the integers.
inline std::pair<float, float> to_codebook(const float* row, Index width, float factor,
                                           bool is_int4, float* nearest) {
  Vector with_numbers = hn::Zero(df);
  Vector with_themselves = hn::Zero(df);
  for (Index i = 0; i < width; i += vector_lanes) {
    const Vector scaled = hn::Mul(load(row + i), splat(factor));
    const Vector value = is_int4 ? nearest_in_codebook(scaled) : hn::Round(scaled);
    with_numbers = hn::MulAdd(value, load(row + i), with_numbers);
    with_themselves = hn::MulAdd(value, value, with_themselves);
    store(value, nearest + i);
  }
  return {hn::ReduceSum(df, with_numbers), hn::ReduceSum(df, with_themselves)};
}

/// Replaces a transformed row by its codebook values, and returns their scale.
inline float quantise(float* row, Index width, bool is_int4) {
  Vector largest = hn::Zero(df);
  for (Index i = 0; i < width; i += vector_lanes)
    largest = hn::Max(largest, hn::Abs(load(row + i)));
  const float size = std::max(hn::ReduceMax(df, largest), std::numeric_limits<float>::min());
  Vector squares = hn::Zero(df);
  for (Index i = 0; i < width; i += vector_lanes) {
    const Vector number = hn::Div(load(row + i), splat(size));
    squares = hn::MulAdd(number, number, squares);
    store(number, row + i);
  }

  // With 16 values it pays to try some factors. The best one points nearest to the row.
  const float spread = std::sqrt(hn::ReduceSum(df, squares) / static_cast<float>(width));
  float best_factor = 127;
  float best_fit = 0;
  for (int trial = 0; is_int4 && spread > 0 && trial < 8; ++trial) {
    const float factor = int4_deviation / spread * (0.82f + 0.05f * static_cast<float>(trial));
    const auto [with_numbers, with_themselves] = to_codebook(row, width, factor, true, row + width);
    if (const float fit = with_numbers * with_numbers / with_themselves; fit > best_fit) {
      best_fit = fit;
      best_factor = factor;
    }
  }
  // This scale leaves the error at right angles to the row, so a strong match keeps its logit.
  const float with_numbers = to_codebook(row, width, best_factor, is_int4, row).first;
  return with_numbers > 0 ? hn::ReduceSum(df, squares) / with_numbers * size : 0;
}

/// Packs codes of `bits` each side by side, in place.
inline void close_up(float* codes, Index count, Index bits) {
  const hn::Repartition<std::uint64_t, Floats> d_longs;
  for (; bits < 32; bits *= 2, count /= 2) {
    for (Index i = 0; i < count; i += vector_lanes) {
      const auto pairs = hn::BitCast(d_longs, load(codes + i));
      const auto joined =
          hn::BitCast(du, hn::Or(pairs, hn::ShiftRightSame(pairs, static_cast<int>(32 - bits))));
      hn::StoreU(hn::BitCast(df, hn::ConcatEven(du, joined, joined)), df, codes + i / 2);
    }
  }
}

inline void write_codes(const Slot& slot, float* row) {
  const auto& [layout, slab, token] = slot;
  const Index width = layout.width();
  const Index bits = layout.bits();
  if (layout.of_keys && layout.type == CacheType::f16) {
    for (Index channel = 0; channel < width; ++channel)
      std::memcpy(slab + 2 * (channel * page_tokens + token), row + channel, 2);
  } else if (layout.of_keys) {
    close_up(row, width, bits);
    for (Index word = 0; word < width * bits / 32; ++word)
      std::memcpy(slab + 4 * (word * page_tokens + token), row + word, 4);
  } else if (layout.type == CacheType::f16) {
    close_up(row, width, bits);
    std::memcpy(slab + 2 * token * width, row, to_size(2 * width));
  } else {
    float* const words = reinterpret_cast<float*>(slab) + token / layout.per_word() * width;
    const auto shift = static_cast<int>(token % layout.per_word() * bits);
    const auto own = hn::Set(du, ~std::uint32_t{0} >> (32 - bits) << shift);
    for (Index i = 0; i < width; i += vector_lanes) {
      const auto codes = hn::ShiftLeftSame(hn::BitCast(du, load(row + i)), shift);
      store(hn::BitCast(df, hn::Or(hn::AndNot(own, hn::BitCast(du, load(words + i))), codes)),
            words + i);
    }
  }
}

inline void read_codes(const Slot& slot, float* row) {
  const auto& [layout, slab, token] = slot;
  const Index width = layout.width();
  const Index bits = layout.bits();
  const Index per_word = layout.per_word();
  const std::uint32_t own = ~std::uint32_t{0} >> (32 - bits);
  if (layout.type == CacheType::f16) {
    const std::byte* const first = slab + layout.bit_of(token, 0) / 8;
    for (Index channel = 0; channel < width; ++channel) {
      std::uint32_t code = 0;
      std::memcpy(&code, first + 2 * channel * (layout.of_keys ? page_tokens : 1), 2);
      std::memcpy(row + channel, &code, 4);
    }
  } else if (layout.of_keys) {
    for (Index word = 0; word < width / per_word; ++word) {
      std::uint32_t codes = 0;
      std::memcpy(&codes, slab + 4 * (word * page_tokens + token), 4);
      for (Index shift = 0; shift < 32; shift += bits) {
        const std::uint32_t code = codes >> shift & own;
        std::memcpy(row++, &code, 4);
      }
    }
  } else {
    const float* const words = reinterpret_cast<const float*>(slab) + token / per_word * width;
    const auto shift = static_cast<int>(token % per_word * bits);
    for (Index i = 0; i < width; i += vector_lanes) {
      const auto codes = hn::ShiftRightSame(hn::BitCast(du, load(words + i)), shift);
      store(hn::BitCast(df, hn::And(codes, hn::Set(du, own))), row + i);
    }
  }
}

/// The numbers that codes stand for, without their token's scale.
HWY_INLINE Vector decode(CacheType type, Vector codes) {
  const auto bits = hn::BitCast(di, codes);
  if (type == CacheType::f32) return codes;
  if (type == CacheType::bf16) return hn::BitCast(df, hn::ShiftLeft<16>(bits));
  if (type == CacheType::f16) {
    const hn::Rebind<f16, Floats> tag;
    f16 numbers[vector_lanes];
    const auto halves = hn::TruncateTo(hn::Rebind<std::uint16_t, Floats>(), hn::BitCast(du, bits));
    hn::StoreU(hn::BitCast(tag, halves), tag, numbers);
    return widen(numbers);
  }
  auto bytes = hn::BitCast(d_bytes, hn::ShiftLeft<24>(bits));
  if (type == CacheType::int4)
    bytes = hn::TableLookupBytes(hn::LoadDup128(d_bytes, int4_codebook), bytes);
  return hn::ConvertTo(df, hn::ShiftRight<24>(hn::BitCast(di, bytes)));
}

/// A quantised token as it was stored: transformed, and for a value without its mean.
inline void load_transformed(const Slot& slot, float* row) {
  read_codes(slot, row);
  const Vector scale =
      splat(slot.is_finite() ? slot.scale() : std::numeric_limits<float>::quiet_NaN());
  const Index own = slot.centre();
  const bf16* const centre = own != no_centre ? slot.layout.centre(slot.slab, own) : nullptr;
  for (Index i = 0; i < slot.layout.width(); i += vector_lanes) {
    const Vector base = centre != nullptr ? widen(centre + i) : hn::Zero(df);
    store(hn::MulAdd(decode(slot.layout.type, load(row + i)), scale, base), row + i);
  }
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_KV_PAGE_CODES_INL_H
#include "flashway/cpu/kv/page_codes-inl.h"
#endif
#endif
