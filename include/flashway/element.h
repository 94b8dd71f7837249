// The element types of tensors.
#pragma once

#include <hwy/base.h>

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "flashway/error.h"

namespace flashway {

/// How a PagedCache stores its keys or its values.
enum class CacheType {
  as_given = -1,  ///< In the type of the first tokens that it is given, or that it loads.
  f32,
  bf16,
  f16,
  int8,
  int4,
};

/// How far the operands of the matrix products may be rounded. Sums are always kept in float.
/// Under any but the default, decoding from f16 keys may round Q to f16.
/// (Declared before the type bf16, or g++ takes the enumerator for a shadow of it.)
enum class Precision {
  tensor,  ///< To bf16 if Q is bf16, and otherwise not at all.
  bf16,    ///< To bf16, on CPUs that are faster that way, and otherwise not at all.
  int8,  ///< To 8-bit integers on CPUs that multiply those, or else to bf16 or int16. Forward only.
  int16,  ///< To 16-bit integers with a scale for each token, on CPUs that are faster that way.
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

}  // namespace detail
}  // namespace flashway
