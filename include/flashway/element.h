// The element types of tensors.
#pragma once

#include <hwy/base.h>

#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "flashway/error.h"

namespace flashway {

/// How a PagedCache stores its keys or its values.
enum class CacheType { f32, bf16, f16, int8, int4 };

/// How far the operands of the matrix products may be rounded. Sums are always kept in float.
/// (Declared before the type bf16, or g++ takes the enumerator for a shadow of it.)
enum class Precision {
  tensor,  ///< To bf16 if Q is bf16, and otherwise not at all.
  bf16,    ///< To bf16, on CPUs that are faster that way.
  int8,    ///< To 8-bit integers, on CPUs that multiply those, and otherwise as for bf16. Forward
           ///< only.
};

/// Brain floating point: 8 exponent bits, 8 significant bits.
using bf16 = hwy::bfloat16_t;
/// IEEE half precision: 5 exponent bits, 11 significant bits.
using f16 = hwy::float16_t;

/// The types that tensors may have.
template <class T>
concept Element = std::same_as<T, float> || std::same_as<T, bf16> || std::same_as<T, f16>;

namespace detail {

template <class T>
concept HalfElement = std::same_as<T, bf16> || std::same_as<T, f16>;

enum class ElementType { f32, bf16, f16 };

template <Element T>
inline constexpr ElementType element_type = std::same_as<T, float>  ? ElementType::f32
                                            : std::same_as<T, bf16> ? ElementType::bf16
                                                                    : ElementType::f16;

constexpr std::int64_t size_of(ElementType type) { return type == ElementType::f32 ? 4 : 2; }

constexpr const char* name_of(ElementType type) {
  if (type == ElementType::f32) return "f32";
  return type == ElementType::bf16 ? "bf16" : "f16";
}

/// A bias at or below this value hides its pair.
constexpr float hiding_bias(ElementType type) {
  return type == ElementType::f16 ? -65504.0f : -1e30f;
}

/// The element type with the same bits as `Stored`. eigen.h adds Eigen's 16-bit types.
template <class Stored>
struct SameBits {
  using type = Stored;
};
template <class Stored>
struct SameBits<const Stored> {
  using type = const typename SameBits<Stored>::type;
};

/// Whether memory that holds `Stored` may be viewed as `T`, which never drops a const.
template <class Stored, class T>
concept ViewableAs = std::convertible_to<typename SameBits<Stored>::type*, T*> ||
                     (Element<std::remove_const_t<T>> && sizeof(T) == 2 &&
                      std::same_as<std::remove_const_t<Stored>, std::uint16_t> &&
                      (std::is_const_v<T> || !std::is_const_v<Stored>));

/// Where Highway widens f16 in software, infinities and NaNs come out as finite numbers from this
/// value up. Setting all their exponent bits mends them.
inline constexpr float f16_overflow = 65536.0f;

// Elements are copied as bytes, because the memory may hold another type with the same bits.

template <Element T>
float load_float(const T* address) {
  T value;
  std::memcpy(static_cast<void*>(&value), address, sizeof value);
  const auto wide = hwy::ConvertScalarTo<float>(value);
  if (!std::same_as<T, f16> || (-f16_overflow < wide && wide < f16_overflow)) return wide;
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(wide) | 0x7f800000U);
}

inline float load_float(const std::byte* address, ElementType type) {
  if (type == ElementType::bf16) return load_float(reinterpret_cast<const bf16*>(address));
  if (type == ElementType::f16) return load_float(reinterpret_cast<const f16*>(address));
  return load_float(reinterpret_cast<const float*>(address));
}

template <Element T>
void store_float(float value, T* address) {
  const T rounded = hwy::ConvertScalarTo<T>(value);
  std::memcpy(static_cast<void*>(address), &rounded, sizeof rounded);
}

}  // namespace detail
}  // namespace flashway
