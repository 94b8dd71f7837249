// The vector type, and loads and stores of tensor elements.
#ifndef FLASHWAY_SIMD_VECTOR_INL_H
#define FLASHWAY_SIMD_VECTOR_INL_H

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "flashway/cpu/simd/arm_instructions.h"
#include "flashway/cpu/simd/kernels.h"
#include "flashway/cpu/simd/targets.h"
#include "flashway/detail/convert.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// A call with an argument of this type finds the functions of this target's namespace.
struct Target {};

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
using Lanes = hn::Mask<Floats>;

inline constexpr Floats df;
inline constexpr hn::RebindToUnsigned<Floats> du;
inline constexpr Index vector_lanes = hn::MaxLanes(df);
inline constexpr int vector_registers = (HWY_ARCH_ARM_A64 || vector_lanes == 16) ? 32 : 16;
static_assert(widest_vector % vector_lanes == 0);

/// Whether the CPU widens f16 itself; see f16_overflow.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)
inline constexpr bool converts_f16 = true;
#else
inline constexpr bool converts_f16 = HWY_ARCH_ARM_A64;
#endif

/// Whether this target has the bf16 instructions on some CPU. AVX-512 and NEON serve those with and
/// without.
inline constexpr bool may_have_bf16_instructions =
    HWY_ARCH_ARM_A64 || HWY_NATIVE_DOT_BF16 != 0 ||
    (vector_lanes == 16 && (HWY_TARGETS & with_avx512_bf16) != 0);

inline bool has_bf16_instructions() {
  if constexpr (HWY_ARCH_ARM_A64) {
    return uses(arm_bf16);
  } else if constexpr (HWY_NATIVE_DOT_BF16 == 0 && may_have_bf16_instructions) {
    return (usable_targets() & with_avx512_bf16) != 0;
  }
  return may_have_bf16_instructions;
}

/// Keys whose softmax is interleaved.
inline constexpr int key_group = 4;

inline constexpr float infinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector splat(float value) { return hn::Set(df, value); }
HWY_INLINE Vector load(const float* aligned) { return hn::Load(df, aligned); }
/// For rows that may lie in a caller's tensor.
HWY_INLINE Vector load_unaligned(const float* numbers) { return hn::LoadU(df, numbers); }
HWY_INLINE void store(Vector value, float* aligned) { hn::Store(value, df, aligned); }

/// The same as splat(), for an operand of a multiply-add. NEON can take that from one lane, while a
/// broadcast would occupy a vector pipe.
HWY_INLINE Vector splat_factor(float value) {
#if HWY_ARCH_ARM_A64 && HWY_COMPILER_GCC_ACTUAL
  asm volatile("" : "+w"(value));  // Or g++ loads all factors first, and spills sums for them.
#elif HWY_ARCH_ARM_A64
  asm("" : "+w"(value));
#endif
  return splat(value);
}

/// The lanes of one vector of a tile's row that see its key.
HWY_INLINE Lanes lanes_of(std::uint64_t visible, Index first_lane) {
  const std::uint64_t bits = visible >> first_lane;
  return hn::LoadMaskBits(df, reinterpret_cast<const std::uint8_t*>(&bits));
}

/// The reverse: a bit for each lane, from bit 0 on.
HWY_INLINE std::uint64_t bits_of(Lanes lanes) {
  std::uint64_t bits = 0;
  hn::StoreMaskBits(df, lanes, reinterpret_cast<std::uint8_t*>(&bits));
  return bits;
}

/// A vector of adjacent elements, at any alignment.
template <Element T>
HWY_INLINE Vector widen(const T* elements) {
  if constexpr (std::same_as<T, float>) {
    return hn::LoadU(df, elements);
  } else if constexpr (std::same_as<T, bf16> && HWY_TARGET == HWY_AVX2) {
    // The load fills both halves at no cost, so this takes one instruction for Highway's two.
    alignas(32) static constexpr auto places = [] {
      std::array<std::int8_t, 32> bytes{};
      for (std::size_t i = 0; i < bytes.size(); ++i) {
        bytes[i] = i % 4 < 2 ? std::int8_t{-128} : static_cast<std::int8_t>(i / 4 * 2 + i % 2);
      }
      return bytes;
    }();
    const hn::Repartition<std::int8_t, Floats> tag;
    const auto bytes = hn::LoadDup128(tag, reinterpret_cast<const std::int8_t*>(elements));
    return hn::BitCast(df, hn::TableLookupBytesOr0(bytes, hn::Load(tag, places.data())));
  } else {
    const Vector wide = hn::PromoteTo(df, hn::LoadU(hn::Rebind<T, Floats>(), elements));
    if constexpr (std::same_as<T, bf16> || converts_f16) return wide;
    return hn::Or(wide,
                  hn::IfThenElseZero(hn::Ge(hn::Abs(wide), splat(f16_overflow)), splat(infinity)));
  }
}

/// For a CPU that has the bf16 instructions, or a test that emulates them.
HWY_INLINE hn::Vec<hn::Rebind<bf16, Floats>> to_bf16_by_instruction(Vector value) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  hn::Vec<hn::Rebind<std::uint16_t, Floats>> bits;
  asm("vcvtneps2bf16 {%1, %0|%0, %1}" : "=v"(bits.raw) : "v"(value.raw));
  return hn::BitCast(hn::Rebind<bf16, Floats>(), bits);
#elif HWY_ARCH_ARM_A64
  return hn::ResizeBitCast(hn::Rebind<bf16, Floats>(), Vector(arm::to_bf16(value.raw)));
#else
  return hn::DemoteTo(hn::Rebind<bf16, Floats>(), value);
#endif
}

/// `by_instruction` may be has_bf16_instructions(), which makes bf16 faster.
template <Element T>
HWY_INLINE void narrow(Vector value, T* elements, [[maybe_unused]] bool by_instruction = false) {
  const hn::Rebind<T, Floats> tag;
  if constexpr (std::same_as<T, float>) {
    hn::StoreU(value, tag, elements);
  } else {
    if constexpr (std::same_as<T, bf16>) {
      if (by_instruction) return hn::StoreU(to_bf16_by_instruction(value), tag, elements);
    }
    hn::StoreU(hn::DemoteTo(tag, value), tag, elements);
  }
}

/// A vector of a row's values from `first` on, with any stride, and zeros past the row's end.
template <Element T>
HWY_NOINLINE void gather(const Rows& rows, Index row, Index first, T* elements) {
  std::memset(static_cast<void*>(elements), 0, vector_lanes * sizeof(T));
  const T* const source = reinterpret_cast<const T*>(rows.starts[row]);
  for (Index i = first; i < std::min(rows.width, first + vector_lanes); ++i) {
    std::memcpy(static_cast<void*>(elements++), source + i * rows.stride, sizeof(T));
  }
}

template <Element T>
HWY_INLINE Vector widen_any(const Rows& rows, Index row, Index first) {
  T elements[vector_lanes];
  gather(rows, row, first, elements);
  return widen(elements);
}

/// Keeps g++ from moving work across this point, into registers that a GEMM's sums need.
HWY_INLINE Vector opaque(Vector sum) {
#if HWY_ARCH_X86 && HWY_COMPILER_GCC_ACTUAL
  asm("" : "+v"(sum.raw));
#endif
  return sum;
}

/// Keeps g++ from loading all operands of a step at once, for which NEON lacks the registers.
HWY_INLINE Vector in_order(Vector operand) {
#if HWY_ARCH_ARM_A64 && HWY_COMPILER_GCC_ACTUAL
  asm volatile("" : "+w"(operand.raw));
#endif
  return operand;
}

/// How many values at the start of each row can be loaded as whole vectors.
HWY_INLINE Index whole_vector_width(const Rows& rows) {
  return rows.stride == 1 ? rows.width / vector_lanes * vector_lanes : 0;
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_VECTOR_INL_H
#include "flashway/cpu/simd/vector-inl.h"
#endif
#endif
