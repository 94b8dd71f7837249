// The vector type, and loads and stores of tensor elements.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
/// This target, or one that lacks only its bf16 instructions, whose code is then not compiled
/// twice.
namespace without_bf16 = FLASHWAY_WITHOUT_BF16;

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
/// For rows that may lie in a caller's tensor.
HWY_INLINE Vector load_unaligned(const float* numbers) { return hn::LoadU(df, numbers); }
HWY_INLINE void store(Vector value, float* aligned) { hn::Store(value, df, aligned); }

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

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
