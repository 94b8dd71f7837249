// The micro-kernel's cell of two bf16, for CPUs whose bf16 instruction is faster than float.
#ifndef FLASHWAY_SIMD_BF16_CELL_INL_H
#define FLASHWAY_SIMD_BF16_CELL_INL_H

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>

#include "flashway/cpu/simd/cell-inl.h"
#include "flashway/cpu/simd/square_gemm-inl.h"
#include "flashway/cpu/simd/targets.h"
#include "flashway/cpu/simd/tensor_rows-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/detail/convert.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// Without the instructions it is slow, and only tests use it.
struct Bf16Cell : PlainCell {
  using Bits = std::int16_t;
  using Halves = hn::Repartition<bf16, Floats>;
  static constexpr Index size = 2;
  static constexpr Rounding rounding = Rounding::bf16;
  static constexpr Bits exponent_bits = 0x7f80;
  static constexpr int gradient_exp_degree = 3;
  static constexpr bool needs_barrier = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3;

  static constexpr bool is_built =
      may_have_bf16_instructions || HWY_TARGET == emulates_bf16_product;

#if HWY_ARCH_ARM_A64
  using Kernel = SquareKernel;
  static constexpr arm::Instruction square_product = arm::bfmmla;
#endif

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    asm("vdpbf16ps {%2, %1, %0|%0, %1, %2}" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
#elif HWY_ARCH_ARM_A64
    return Vector(arm::multiply_add<arm::bfdot>(a.raw, b.raw, sum.raw));
#else
    return hn::Add(sum,
                   hn::WidenMulPairwiseAdd(df, hn::BitCast(Halves(), a), hn::BitCast(Halves(), b)));
#endif
  }

  static HWY_INLINE Vector add_numbers(Vector cell, Vector sum) {
    return multiply_add(cell, hn::BitCast(df, hn::Set(du, 0x3f803f80)), sum);  // Times (1, 1).
  }

  static HWY_INLINE Vector rounded(Vector numbers) {
    return hn::PromoteTo(df, to_bf16_by_instruction(numbers));
  }

  /// The rounded lanes of `a`, then those of `b`.
  static HWY_INLINE Vector concatenate(Vector a, Vector b) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    Vector both;
    asm("vcvtne2ps2bf16 {%1, %2, %0|%0, %2, %1}" : "=v"(both.raw) : "v"(a.raw), "v"(b.raw));
    return both;
#elif HWY_ARCH_ARM_A64
    return Vector(arm::to_bf16(a.raw, b.raw));
#else
    return hn::BitCast(df, hn::OrderedDemote2To(Halves(), a, b));
#endif
  }

  /// The cells (numbers[0][i], numbers[1][i]).
  static HWY_INLINE Vector from(const Vector* numbers) {
    const Vector halves = concatenate(numbers[0], numbers[1]);
    const hn::Repartition<std::uint16_t, Floats> tag;
    const auto indices = hn::SetTableIndices(tag, interleaving.data());
    return hn::BitCast(df, hn::TableLookupLanes(hn::BitCast(tag, halves), indices));
  }

  static Operand pack(ElementType type, const Rows& from, const Operand& to) {
    visit_element(type, [&]<class T>(T) HWY_ATTR {
      if (to.by_channels.data != nullptr) pack_channel_pairs<T>(from, to.by_channels);
      if (to.by_rows.data != nullptr) pack_row_pairs<T>(from, to.by_rows);
    });
    return to;
  }

  static float number_at(const float* cell, Index place) {
    return load_float(reinterpret_cast<const bf16*>(cell) + place);
  }

 private:
  template <Element T>
  static HWY_NOINLINE void pack_channel_pairs(const Rows& from, Matrix to) {
    const Rows rows = from;  // A local copy, which the stores cannot alias.
    const Index whole = whole_vector_width(rows);
    for (Index row = 0; row < rows.count; ++row) {
      prefetch_row<T>(rows, row);
      for (Index i = 0; i < rows.width; i += 2 * vector_lanes) {
        const Index next = i + vector_lanes;
        if (std::same_as<T, bf16> && next < whole) {
          const bf16* const source = reinterpret_cast<const bf16*>(rows.starts[row]) + i;
          store(hn::BitCast(df, hn::LoadU(Halves(), source)), to.row(row) + i / 2);
        } else {
          const Vector first = widen_at<T>(rows, whole, row, i);
          const Vector second =
              next < rows.width ? widen_at<T>(rows, whole, row, next) : hn::Zero(df);
          store(concatenate(first, second), to.row(row) + i / 2);
        }
      }
    }
  }

  template <Element T>
  static HWY_NOINLINE void pack_row_pairs(const Rows& from, Matrix to) {
    const Rows rows = from;
    const Index whole = whole_vector_width(rows);
    for (Index row = 0; row < rows.count; row += 2) {
      prefetch_row<T>(rows, row);
      prefetch_row<T>(rows, row + 1);
      for (Index i = 0; i < rows.width; i += vector_lanes) {
        const Vector even = widen_at<T>(rows, whole, row, i);
        const Vector odd =
            row + 1 < rows.count ? widen_at<T>(rows, whole, row + 1, i) : hn::Zero(df);
        if constexpr (std::same_as<T, bf16>) {  // Nothing to round.
          const Vector low = hn::BitCast(df, hn::ShiftRight<16>(hn::BitCast(du, even)));
          store(hn::Or(low, odd), to.row(row / 2) + i);
        } else {
          const Vector both[] = {even, odd};
          store(Bf16Cell::from(both), to.row(row / 2) + i);
        }
      }
    }
  }

  static constexpr auto interleaving = [] {
    std::array<std::uint16_t, 2 * vector_lanes> indices{};
    for (std::size_t i = 0; i < indices.size(); ++i) {
      indices[i] = static_cast<std::uint16_t>(i / 2 + i % 2 * vector_lanes);
    }
    return indices;
  }();
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_BF16_CELL_INL_H
#include "flashway/cpu/simd/bf16_cell-inl.h"
#endif
#endif
