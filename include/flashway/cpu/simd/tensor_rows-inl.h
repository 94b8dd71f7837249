// Copies between a caller's tensors and scratch. Nothing outside a row is read or written.
#ifndef FLASHWAY_SIMD_TENSOR_ROWS_INL_H
#define FLASHWAY_SIMD_TENSOR_ROWS_INL_H

#include <hwy/cache_control.h>

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/detail/convert.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// Rows are often kilobytes apart, where hardware prefetchers do not follow.
template <Element T>
HWY_INLINE void prefetch_row(const Rows& rows, Index row) {
  constexpr Index rows_ahead = 8;
  if (rows.stride != 1 || row + rows_ahead >= rows.count) return;
  const std::byte* const start = rows.starts[row + rows_ahead];
  for (Index byte = 0; byte < rows.width * Index{sizeof(T)}; byte += 64)
    hwy::Prefetch(start + byte);
}

template <Element T>
HWY_INLINE Vector widen_at(const Rows& rows, Index whole, Index row, Index first) {
  if (HWY_LIKELY(first < whole)) return widen(reinterpret_cast<const T*>(rows.starts[row]) + first);
  return widen_any<T>(rows, row, first);
}

template <Element T>
HWY_NOINLINE void read_rows(const Rows& from, Matrix to) {
  const Rows rows = from;  // A local copy, which the stores cannot alias.
  const Index whole = whole_vector_width(rows);
  for (Index row = 0; row < rows.count; ++row) {
    prefetch_row<T>(rows, row);
    const T* const source = reinterpret_cast<const T*>(rows.starts[row]);
    float* const target = to.row(row);
    for (Index i = 0; i < whole; i += vector_lanes) store(widen(source + i), target + i);
    for (Index i = whole; i < rows.width; i += vector_lanes) {
      store(widen_any<T>(from, row, i), target + i);
    }
  }
}

inline void read_rows_of(ElementType type, const Rows& from, Matrix to) {
  visit_element(type, [&]<class T>(T) HWY_ATTR { read_rows<T>(from, to); });
}

inline float number_of(ElementType type, const Rows& rows, Index row, Index channel) {
  return load_float(rows.starts[row] + channel * rows.stride * size_of(type), type);
}

template <Element T>
bool all_at_most(const Rows& rows, float limit) {
  const Index whole = whole_vector_width(rows);
  for (Index row = 0; row < rows.count; ++row) {
    prefetch_row<T>(rows, row);
    const T* const source = reinterpret_cast<const T*>(rows.starts[row]);
    Lanes all = hn::Not(hn::MaskFalse(df));
    for (Index i = 0; i < whole; i += vector_lanes)
      all = hn::And(all, hn::Le(widen(source + i), splat(limit)));
    if (!hn::AllTrue(df, all)) return false;
    for (Index i = whole; i < rows.width; ++i) {
      if (!(load_float(source + i * rows.stride) <= limit)) return false;
    }
  }
  return true;
}

template <Element T>
VisibleValues scan_additive_mask(const Rows& from, float limit, std::uint64_t* visible) {
  const Rows row = from;
  const Index whole = whole_vector_width(row);
  std::uint64_t zeros = 0;
  std::uint64_t others = 0;
  for (Index first = 0; first < row.width; first += word_bits) {
    const Index end = std::min(row.width, first + word_bits);
    std::uint64_t hidden = 0;
    std::uint64_t zero = 0;
    for (Index i = first; i < end; i += vector_lanes) {
      const Vector values = widen_at<T>(row, whole, 0, i);
      hidden |= bits_of(hn::Le(values, splat(limit))) << (i - first);
      zero |= bits_of(hn::Eq(values, hn::Zero(df))) << (i - first);
    }
    const std::uint64_t shown = ~hidden & low_bits(end - first);
    *visible++ = shown;
    zeros |= shown & zero;
    others |= shown & ~zero;
  }
  return {zeros != 0, others != 0};
}

template <Element T>
HWY_NOINLINE void write_rows(Matrix from, const float* factors, Index factor_step, const Rows& to) {
  const Index whole = whole_vector_width(to);
  const bool by_instruction = std::same_as<T, bf16> && has_bf16_instructions();
  for (Index row = 0; row < to.count; ++row) {
    prefetch_row<T>(to, row);
    const Vector factor = splat(factors[row * factor_step]);
    const float* const source = from.row(row);
    T* const target = reinterpret_cast<T*>(to.starts[row]);
    for (Index i = 0; i < whole; i += vector_lanes) {
      narrow(hn::Mul(load(source + i), factor), target + i, by_instruction);
    }
    for (Index i = whole; i < to.width; i += vector_lanes) {
      T elements[vector_lanes];
      narrow(hn::Mul(load(source + i), factor), elements, by_instruction);
      for (Index j = 0; j < std::min(vector_lanes, to.width - i); ++j) {
        std::memcpy(static_cast<void*>(target + (i + j) * to.stride), elements + j, sizeof(T));
      }
    }
  }
}

inline void add_to_tensor(Matrix from, float factor, const Rows& to) {
  const Rows rows = to;
  const Index whole = whole_vector_width(rows);
  for (Index row = 0; row < rows.count; ++row) {
    prefetch_row<float>(rows, row);
    const float* const source = from.row(row);
    auto* const target = reinterpret_cast<float*>(rows.starts[row]);
    for (Index i = 0; i < whole; i += vector_lanes) {
      narrow(hn::MulAdd(load(source + i), splat(factor), widen(target + i)), target + i);
    }
    for (Index i = whole; i < rows.width; ++i) target[i * rows.stride] += factor * source[i];
  }
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_TENSOR_ROWS_INL_H
#include "flashway/cpu/simd/tensor_rows-inl.h"
#endif
#endif
