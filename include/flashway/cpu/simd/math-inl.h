// exp, log and tanh, each as accurate as attention needs and no more.
#ifndef FLASHWAY_SIMD_MATH_INL_H
#define FLASHWAY_SIMD_MATH_INL_H

#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

// 2^f on [-1/2, 1/2]: minimax in relative error, with the constant term held at 1.
inline constexpr float exp2_cubic[] = {1.0f, 0.693282956f, 0.242211312f, 0.0550090218f};
inline constexpr float exp2_quintic[] = {1.0f,          0.693146978f,   0.24022242f,
                                         0.0555073375f, 0.00967151667f, 0.00132647387f};

// exp(x) = 2^whole · 2^fraction. Adding this to x · log₂e rounds it to that whole number, and
// leaves whole + 127 in the low bits.
inline constexpr float rounder = 0x1.8p23f + 127.0f;

HWY_INLINE Vector times_two_to(Vector whole_and_rounder, Vector x) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  // The form without a mask makes g++ 12 warn of its own undefined operand.
  return {_mm512_maskz_scalef_ps(0xffff, x.raw, hn::Sub(whole_and_rounder, splat(rounder)).raw)};
#else
  return hn::Mul(x, hn::BitCast(df, hn::ShiftLeft<23>(hn::BitCast(du, whole_and_rounder))));
#endif
}

/// exp(x) for x below 88. exp(0) is exactly 1, and NaN stays NaN. The relative error is about
/// 2e-7 + 2e-8·|x| at degree 5, and 1e-4 at degree 3, which is well inside bf16's rounding.
///
/// Results below 2^-100 are 0. That leaves the matmuls that follow 26 binary orders of room above
/// the subnormal range, where many CPUs are a hundred times slower.
///
/// One evaluation is a chain of some 40 cycles, so it takes several vectors and interleaves them.
template <int Degree, int Count>
HWY_INLINE void exponentiate(Vector (&x)[Count]) {
  static_assert(Degree == 3 || Degree == 5);
  const float* const coefficients = Degree == 5 ? exp2_quintic : exp2_cubic;
  const Vector log2_e = splat(1.44269504f);
  Vector whole[Count];
  Vector fraction[Count];
  Vector series[Count];
  HWY_UNROLL(4)
  for (int i = 0; i < Count; ++i) {
    whole[i] = hn::MulAdd(x[i], log2_e, splat(rounder));
    fraction[i] = hn::MulSub(x[i], log2_e, hn::Sub(whole[i], splat(rounder)));
    series[i] = splat(coefficients[Degree]);
  }
  HWY_UNROLL(5)
  for (int power = Degree - 1; power >= 0; --power) {
    HWY_UNROLL(4)
    for (int i = 0; i < Count; ++i) {
      series[i] = hn::MulAdd(fraction[i], series[i], splat(coefficients[power]));
    }
  }
  HWY_UNROLL(4)
  for (int i = 0; i < Count; ++i) {
    const Lanes is_tiny = hn::Lt(x[i], splat(-69.3f));
    const Vector power = times_two_to(whole[i], series[i]);
    // Each form is one instruction on its own target.
    x[i] = vector_lanes == 16 ? hn::IfThenElseZero(hn::Not(is_tiny), power)
                              : hn::IfThenZeroElse(is_tiny, power);
  }
}

HWY_INLINE Vector exponential(Vector x) {
  Vector one[] = {x};
  exponentiate<5>(one);
  return one[0];
}

/// log(x) for an x that is 0, normal and positive, or NaN. log(1) is exactly 0, and the relative
/// error is below 3e-7.
HWY_INLINE Vector logarithm(Vector x) {
  // x = 2^whole · m, with m between √½ and √2.
  const hn::RebindToSigned<Floats> integers;
  const auto bits = hn::BitCast(integers, x);
  const auto whole = hn::ShiftRight<23>(hn::Sub(bits, hn::BitCast(integers, splat(0.70710678f))));
  const Vector m = hn::BitCast(df, hn::Sub(bits, hn::ShiftLeft<23>(whole)));

  // log m = 2 (s + s³/3 + s⁵/5 + …)
  const Vector s = hn::Div(hn::Sub(m, splat(1)), hn::Add(m, splat(1)));
  const Vector square = hn::Mul(s, s);
  Vector series = hn::MulAdd(square, splat(2.0f / 9), splat(2.0f / 7));
  series = hn::MulAdd(square, series, splat(2.0f / 5));
  series = hn::MulAdd(square, series, splat(2.0f / 3));
  const Vector log_m = hn::MulAdd(hn::Mul(square, s), series, hn::Add(s, s));
  const Vector log_x = hn::MulAdd(hn::ConvertTo(df, whole), splat(0.693147181f), log_m);
  return hn::IfThenElse(hn::Eq(x, hn::Zero(df)), splat(-infinity),
                        hn::IfThenElse(hn::IsFinite(x), log_x, x));
}

struct Tangent {
  Vector value;
  Vector derivative;  ///< 1 - value², without that form's cancellation. 0 where it is below 2e-10.
};

/// tanh(x) for any x, with a relative error of about 3e-7. NaN stays NaN.
HWY_INLINE Tangent hyperbolic_tangent(Vector x) {
  const Vector one = splat(1.0f);
  const Vector size = hn::Abs(x);
  const Vector decay = exponential(hn::Mul(size, splat(-2.0f)));
  const Vector gap = hn::Div(hn::Add(decay, decay), hn::Add(one, decay));
  const Vector away = hn::Sub(one, gap);

  // Near 0 that last difference cancels, so use an odd minimax polynomial on [0, 0.625].
  // Below 2^-20 its first term is all of it, and the square could be subnormal.
  const Vector floored = hn::Max(size, splat(0x1p-20f));
  const Vector square = hn::Mul(floored, floored);
  Vector series = hn::MulAdd(square, splat(-0.0057049464f), splat(0.0206390525f));
  series = hn::MulAdd(square, series, splat(-0.0537397049f));
  series = hn::MulAdd(square, series, splat(0.133314421f));
  series = hn::MulAdd(square, series, splat(-0.333332819f));
  const Vector close = hn::MulAdd(hn::Mul(square, series), size, size);
  return {hn::CopySignToAbs(hn::IfThenElse(hn::Lt(size, splat(0.625f)), close, away), x),
          hn::IfThenZeroElse(hn::Gt(size, splat(12.0f)), hn::MulAdd(gap, away, gap))};
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_MATH_INL_H
#include "flashway/cpu/simd/math-inl.h"
#endif
#endif
