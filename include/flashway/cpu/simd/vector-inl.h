// The vector type, loads of tensor elements, and the two kinds of cell.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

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

/// Keys whose softmax is interleaved.
inline constexpr int key_group = 4;

inline constexpr float infinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector splat(float value) { return hn::Set(df, value); }
HWY_INLINE Vector load(const float* aligned) { return hn::Load(df, aligned); }
HWY_INLINE void store(Vector value, float* aligned) { hn::Store(value, df, aligned); }

/// The lanes of one vector of a tile's row that see its key.
HWY_INLINE Lanes lanes_of(std::uint64_t visible, Index first_lane) {
  const std::uint64_t bits = visible >> first_lane;
  return hn::LoadMaskBits(df, reinterpret_cast<const std::uint8_t*>(&bits));
}

/// A vector of adjacent elements, at any alignment.
template <Element T>
HWY_INLINE Vector widen(const T* elements) {
  if constexpr (std::same_as<T, float>) {
    return hn::LoadU(df, elements);
  } else {
    const Vector wide = hn::PromoteTo(df, hn::LoadU(hn::Rebind<T, Floats>(), elements));
    if constexpr (std::same_as<T, bf16> || converts_f16) return wide;
    return hn::Or(wide,
                  hn::IfThenElseZero(hn::Ge(hn::Abs(wide), splat(f16_overflow)), splat(infinity)));
  }
}

template <Element T>
HWY_INLINE void narrow(Vector value, T* elements) {
  if constexpr (std::same_as<T, float>) {
    hn::StoreU(value, df, elements);
  } else {
    const hn::Rebind<T, Floats> tag;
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

/// How many values at the start of each row can be loaded as whole vectors.
HWY_INLINE Index whole_vector_width(const Rows& rows) {
  return rows.stride == 1 ? rows.width / vector_lanes * vector_lanes : 0;
}

/// What the micro-kernel asks of a cell, for those whose B is packed like their A.
struct PlainCell {
  using Word = float;
  static constexpr int parts = 1;
  static constexpr bool streams = false;
  static constexpr bool has_own_epilogue = false;

  static HWY_INLINE Vector part_of(const float* words, int /*part*/) { return load(words); }
  static HWY_INLINE Vector as_float(Vector sum) { return sum; }
};

/// A cell that is one float.
struct FloatCell : PlainCell {
  using Bits = std::int32_t;
  static constexpr Index size = 1;
  static constexpr Bits exponent_bits = 0x7f800000;
  static constexpr int gradient_exp_degree = 5;

  static HWY_INLINE Vector rounded(Vector numbers) { return numbers; }
  static HWY_INLINE Vector from(const Vector* numbers) { return numbers[0]; }
  static HWY_INLINE Vector add_numbers(Vector cell, Vector sum) { return hn::Add(cell, sum); }

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    return hn::MulAdd(a, b, sum);
  }
};

/// A cell that is two bf16. Without HWY_NATIVE_DOT_BF16 it is slow, and only tests use it.
struct PairCell : PlainCell {
  using Bits = std::int16_t;
  using Halves = hn::Repartition<bf16, Floats>;
  static constexpr Index size = 2;
  static constexpr Bits exponent_bits = 0x7f80;
  static constexpr int gradient_exp_degree = 3;

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    const auto a_halves = hn::BitCast(Halves(), a);
    const auto b_halves = hn::BitCast(Halves(), b);
    if constexpr (HWY_NATIVE_DOT_BF16 == 0) {
      return hn::Add(sum, hn::WidenMulPairwiseAdd(df, a_halves, b_halves));
    }
    Vector other = hn::Zero(df);  // The native instruction leaves it alone, and all is one step.
    sum = hn::ReorderWidenMulAccumulate(df, a_halves, b_halves, sum, other);
    return hn::RearrangeToOddPlusEven(sum, other);
  }

  static HWY_INLINE Vector add_numbers(Vector cell, Vector sum) {
    return multiply_add(cell, hn::BitCast(df, hn::Set(du, 0x3f803f80)), sum);  // Times (1, 1).
  }

  static HWY_INLINE Vector rounded(Vector numbers) {
    return hn::PromoteTo(df, hn::DemoteTo(hn::Rebind<bf16, Floats>(), numbers));
  }

  /// The rounded lanes of `a`, then those of `b`.
  static HWY_INLINE Vector concatenate(Vector a, Vector b) {
    return hn::BitCast(df, hn::OrderedDemote2To(Halves(), a, b));
  }

  /// The cells (numbers[0][i], numbers[1][i]).
  static HWY_INLINE Vector from(const Vector* numbers) {
    const Vector halves = concatenate(numbers[0], numbers[1]);
    const hn::Repartition<std::uint16_t, Floats> tag;
    const auto indices = hn::SetTableIndices(tag, interleaving.data());
    return hn::BitCast(df, hn::TableLookupLanes(hn::BitCast(tag, halves), indices));
  }

 private:
  static constexpr auto interleaving = [] {
    std::array<std::uint16_t, 2 * vector_lanes> indices{};
    for (std::size_t i = 0; i < indices.size(); ++i) {
      indices[i] = static_cast<std::uint16_t>(i / 2 + i % 2 * vector_lanes);
    }
    return indices;
  }();
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
