// What a call rounds on this CPU. Every choice of a matmul follows from this.
#ifndef FLASHWAY_MATMUL_ARITHMETIC_INL_H
#define FLASHWAY_MATMUL_ARITHMETIC_INL_H

#include "flashway/cpu/simd/amx_gemm-inl.h"
#include "flashway/cpu/simd/integers-inl.h"
#include "flashway/cpu/simd/targets.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/detail/arithmetic.h"
#include "flashway/detail/call.h"
#include "flashway/detail/page_layout.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// AVX-512 gains from int16 only with VNNI.
inline bool int16_is_faster() {
  static const bool is_faster =
      may_have_int16_products &&
      (vector_lanes == 16 ? has_avx512_vnni() : avx2_int16_is_faster(cpu_maker(), x86_family()));
  return is_faster;
}

/// Whether decoding gains from multiplying Q by the codes of q8_0 and q4_0 as integers. AVX-512
/// does not: a block is one vector there, and turning its sum into a float costs what the product
/// saves.
inline constexpr bool may_multiply_codes = HWY_ARCH_ARM_A64 || HWY_TARGET == HWY_AVX2;

inline bool codes_are_faster() {
  return may_multiply_codes && (uses(arm_dot) || int16_is_faster());
}

inline bool bf16_is_faster() {
  const bool is_native = has_bf16_instructions();
  return (is_native || HWY_TARGET == emulates_bf16_product) && uses_bf16_product(is_native);
}

inline Arithmetic arithmetic_of(const Call& call, Stage stage) {
  const Precision precision = call.options.precision;
  const bool in_integers = precision == Precision::int16 || precision == Precision::int8;
  const bool allows_bf16 = call.q.type == ElementType::bf16 || precision == Precision::bf16 ||
                           precision == Precision::int8;
  const bool in_bf16 = allows_bf16 && bf16_is_faster();

  // Decoding reads K and V as they lie, so it rounds only Q and the weights, to suit them.
  if (stage == Stage::decoding) {
    const auto in_pairs = [&](const Tensor& side) {
      const bool fits = side.type == ElementType::bf16 && side.shape.dim % (2 * widest_vector) == 0;
      return in_bf16 && fits ? Rounding::bf16 : Rounding::none;
    };
    Arithmetic decoding{.queries = in_pairs(call.k), .weights = in_pairs(call.v)};
    const bool has_codes = call.k.type == ElementType::q8_0 || call.k.type == ElementType::q4_0;
    if (has_codes && in_integers && codes_are_faster()) decoding.queries = Rounding::int16;
    const bool in_f16 = precision != Precision::tensor || call.q.type == ElementType::f16;
    if (call.k.type == ElementType::f16 && in_f16 && uses(arm_fhm))
      decoding.queries = Rounding::f16;
    return decoding;
  }

  if (stage == Stage::forward && precision == Precision::int8 && uses_int8_dot())
    return Arithmetic::all(Rounding::int8);
  // Precision::bf16 never becomes int16, which keeps fewer bits beside an outlier channel.
  const bool may_take_int16 = stage != Stage::pages && int16_is_faster();
  if (precision == Precision::int16 && may_take_int16) return Arithmetic::all(Rounding::int16);
  // The slabs of a cache have to be operands as they lie.
  const bool has_pairs =
      stage != Stage::pages || (call.cache != nullptr && call.cache->keys.type == CacheType::bf16 &&
                                call.cache->values.type == CacheType::bf16);
  if (allows_bf16 && has_pairs && uses_amx(may_have_amx)) return Arithmetic::of_amx();
  if (precision == Precision::int8 && !in_bf16 && may_take_int16)
    return Arithmetic::all(Rounding::int16);
  return Arithmetic::all(in_bf16 ? Rounding::bf16 : Rounding::none);
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_ARITHMETIC_INL_H
#include "flashway/cpu/matmul/arithmetic-inl.h"
#endif
#endif
