// Puts one head of one token into a slab, and takes it out again.
#ifndef FLASHWAY_KV_PAGE_TOKENS_INL_H
#define FLASHWAY_KV_PAGE_TOKENS_INL_H

#include <algorithm>
#include <cstdint>
#include <limits>

#include "flashway/cpu/kv/page_centres-inl.h"
#include "flashway/cpu/kv/page_codes-inl.h"
#include "flashway/cpu/simd/hadamard-inl.h"
#include "flashway/cpu/simd/integers-inl.h"
#include "flashway/cpu/simd/page_kernels.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/detail/page_layout.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

inline bool all_finite(const float* row, Index width) {
  Vector poison = hn::Zero(df);
  for (Index i = 0; i < width; i += vector_lanes)
    poison = hn::MulAdd(load(row + i), hn::Zero(df), poison);
  return hn::AllFalse(df, hn::IsNaN(poison));
}

/// Replaces the floats by the bits of their 16-bit roundings. Returns whether those are all finite.
template <Element T>
bool round_to_bits(float* row, Index width) {
  const bool by_instruction = has_bf16_instructions();
  for (Index i = 0; i < width; i += vector_lanes) {
    T rounded[vector_lanes];
    narrow(load(row + i), rounded, by_instruction);
    store(widen(rounded), row + width + i);
    const auto bits = hn::BitCast(hn::Rebind<std::uint16_t, Floats>(),
                                  hn::LoadU(hn::Rebind<T, Floats>(), rounded));
    store(hn::BitCast(df, hn::PromoteTo(du, bits)), row + i);
  }
  return all_finite(row + width, width);
}

inline float take_mean_off(float* row, Index dim) {
  Vector parts = hn::Zero(df);
  const Vector share = splat(1 / static_cast<float>(dim));
  for (Index i = 0; i < dim; i += vector_lanes) parts = hn::MulAdd(load(row + i), share, parts);
  const float mean = hn::ReduceSum(df, parts);
  for (Index i = 0; i < dim; i += vector_lanes) {
    store(hn::IfThenElseZero(hn::FirstN(df, to_size(dim - i)), hn::Sub(load(row + i), splat(mean))),
          row + i);
  }
  return mean;
}

/// Replaces a transformed row by its codes, and stores its scale. Returns the sum of their values.
inline float to_codes(const Slot& slot, float* row) {
  const bool is_int4 = slot.layout.type == CacheType::int4;
  slot.scale() = quantise(row, slot.layout.width(), is_int4);
  Vector sum = hn::Zero(df);
  for (Index i = 0; i < slot.layout.width(); i += vector_lanes) {
    sum = hn::Add(sum, load(row + i));
    const auto code = is_int4 ? code_of(load(row + i)) : hn::NearestInt(load(row + i));
    store(hn::BitCast(df, hn::And(code, hn::Set(di, 0xff))), row + i);
  }
  return hn::ReduceSum(df, sum);
}

/// Replaces the floats by their codes. Returns whether all were finite.
inline bool encode(const Slot& slot, float* row) {
  const SlabLayout& layout = slot.layout;
  const Index width = layout.width();
  if (layout.type == CacheType::f32) return all_finite(row, width);
  if (layout.type == CacheType::bf16) return round_to_bits<bf16>(row, width);
  if (layout.type == CacheType::f16) return round_to_bits<f16>(row, width);

  const float mean = layout.of_keys ? 0 : take_mean_off(row, layout.dim);
  if (layout.format().is_transformed) hadamard_transform({row, 0}, 1, width, false);
  const bool is_finite = all_finite(row, width);
  if (!is_finite) std::fill_n(row, width, 0.0f);
  if (layout.has_centres()) take_centre_off(slot, centre_for_new_key(slot, row), row);
  const float sum = to_codes(slot, row);
  slot.offset() = layout.of_keys ? sum : is_finite ? mean : 0;
  // A key's NaN then reaches its scores by itself. A value's must stay out of hidden pairs.
  if (!is_finite && layout.of_keys) slot.scale() = std::numeric_limits<float>::quiet_NaN();
  return is_finite;
}

inline void store_token(const Slot& slot, float* row) {
  slot.set_finite(encode(slot, row));
  write_codes(slot, row);
}

inline void load_token(const Slot& slot, float* row) {
  const SlabLayout& layout = slot.layout;
  const Index width = layout.width();
  if (!layout.is_quantised()) {
    read_codes(slot, row);
    for (Index i = 0; i < width; i += vector_lanes)
      store(decode(layout.type, load(row + i)), row + i);
    return;
  }
  load_transformed(slot, row);
  if (layout.format().is_transformed) hadamard_transform({row, 0}, 1, width, true);
  const Vector mean = splat(layout.of_keys ? 0 : slot.offset());
  for (Index i = 0; i < width; i += vector_lanes) store(hn::Add(load(row + i), mean), row + i);
}

/// A key that cannot take its centre along is quantised again. It stays centred only where that
/// quarters its error, since the errors of repeated moves add up.
inline void move_token(const Slot& from, const Slot& to, float* row) {
  const SlabLayout& layout = from.layout;
  to.set_finite(from.is_finite());
  Index centre = from.centre();
  if (centre != no_centre && from.slab != to.slab) {
    centre = copy_of_centre(to, layout.centre(from.slab, centre));
    if (centre == no_centre) {
      load_transformed(from, row);
      const float most = squared_norm(row, layout.width()) / 16;
      take_centre_off(to, nearest_centre(to, row, most).number, row);
      to.offset() = to_codes(to, row);
      return write_codes(to, row);
    }
  }
  read_codes(from, row);
  write_codes(to, row);
  if (!layout.is_quantised()) return;
  to.scale() = from.scale();
  to.offset() = from.offset();
  if (layout.has_centres()) to.set_centre(centre);
}

inline TokenKernels token_kernels_of(Target /*target*/) {
  return {&store_token, &load_token, &move_token};
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_KV_PAGE_TOKENS_INL_H
#include "flashway/cpu/kv/page_tokens-inl.h"
#endif
#endif
