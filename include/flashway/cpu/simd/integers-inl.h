// What the matmuls on integers have in common.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

inline constexpr hn::RebindToSigned<Floats> di;
inline constexpr hn::Repartition<std::int16_t, Floats> d_shorts;
inline constexpr hn::Repartition<std::int8_t, Floats> d_bytes;
inline constexpr hn::Repartition<std::uint8_t, Floats> d_unsigned_bytes;

/// Whether one instruction adds four int8 products: VNNI, or NEON's dot product.
inline constexpr bool has_int8_dot =
    (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL) || HWY_TARGET == HWY_NEON_BF16;

/// Whether add_int8_products() is worth having. Plain AVX-512 serves CPUs with VNNI and without.
inline constexpr bool may_have_int8_dot =
    has_int8_dot || HWY_TARGET == HWY_AVX3 || HWY_TARGET == emulates_bf16_product;

/// Whether to use add_int8_products() on this CPU. Tests that emulate bf16 matmuls use it too.
inline bool uses_int8_dot() {
  if constexpr (HWY_TARGET == HWY_AVX3) return has_avx512_vnni();
  return has_int8_dot || (may_have_int8_dot && insists_on_bf16_product);
}

/// The sums are 32-bit integers in a Vector's bits.
HWY_INLINE Vector add_int8_products(Vector unsigned_bytes, Vector bytes, Vector sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  // Highway has no target for Cascade Lake's VNNI, and around the casts below g++ spills the sums.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(unsigned_bytes.raw), "v"(bytes.raw));
  return sum;
#else
  return hn::BitCast(df,
                     hn::SumOfMulQuadAccumulate(di, hn::BitCast(d_unsigned_bytes, unsigned_bytes),
                                                hn::BitCast(d_bytes, bytes), hn::BitCast(di, sum)));
#endif
}

/// Keeps g++ from moving work across this point, into registers that a GEMM's sums need.
HWY_INLINE Vector opaque(Vector sum) {
#if HWY_ARCH_X86 && HWY_COMPILER_GCC_ACTUAL
  asm("" : "+v"(sum.raw));
#endif
  return sum;
}

HWY_INLINE Vector add_int16_products(hn::Vec<decltype(d_shorts)> a, hn::Vec<decltype(d_shorts)> b,
                                     Vector sum) {
  const Vector pairs = hn::BitCast(df, hn::WidenMulPairwiseAdd(di, a, b));
#if HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
  // Left to itself, g++ adds into another register, and copies each sum back.
  asm("vpaddd %1, %0, %0" : "+x"(sum.raw) : "x"(pairs.raw));
  return sum;
#else
  return opaque(hn::BitCast(df, hn::Add(hn::BitCast(di, sum), hn::BitCast(di, pairs))));
#endif
}

/// The same in one instruction, for an x86 CPU that has VNNI at this width.
HWY_INLINE Vector add_int16_products_by_vnni(Vector a, Vector b, Vector sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  asm("vpdpwssd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
#elif HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw));
  return sum;
#else
  return add_int16_products(hn::BitCast(d_shorts, a), hn::BitCast(d_shorts, b), sum);
#endif
}

/// Of two magnitudes. As integers, NaN and infinity are the largest.
HWY_INLINE Vector larger_size(Vector a, Vector b) {
  return hn::BitCast(df, hn::Max(hn::BitCast(di, a), hn::BitCast(di, b)));
}

/// The largest magnitude that each lane meets along a row.
HWY_INLINE Vector largest_sizes_of(const float* row, Index width) {
  Vector largest = hn::Zero(df);
  for (Index i = 0; i < width; i += vector_lanes) {
    largest = larger_size(largest, hn::Abs(load(row + i)));
  }
  return largest;
}

HWY_INLINE Vector finite_part(Vector numbers) {
  return hn::IfThenElseZero(hn::IsFinite(numbers), numbers);
}

/// A scale that is not subnormal, so that it has a reciprocal.
HWY_INLINE Vector scale_for(Vector largest, float top) {
  return hn::Max(hn::Mul(largest, splat(1 / top)), splat(std::numeric_limits<float>::min()));
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
