// Takes the integers and the arrays of a serialised call, one after another.
// flashway/_core/codes.py has the format.
#pragma once

#include <span>
#include <vector>

#include "array.h"
#include "codes.h"

namespace flashway::python {

struct Reals {
  double scale = 0;
  double soft_cap = 0;
  double dropout = 0;
};

template <class Code, class Enum>
constexpr bool is_same_number(Code code, Enum value) {
  return static_cast<Index>(code) == static_cast<Index>(value);
}

// choice() casts a stored code to the library's enum, so those may not be renumbered.
static_assert(is_same_number(codes::BiasOrder::before_cap, BiasOrder::before_cap) &&
              is_same_number(codes::BiasOrder::before_scale, BiasOrder::before_scale) &&
              is_same_number(codes::Precision::bf16, Precision::bf16) &&
              is_same_number(codes::Precision::int8, Precision::int8) &&
              is_same_number(codes::Precision::int16, Precision::int16) &&
              is_same_number(codes::PaddingId::zero, PaddingId::zero) &&
              is_same_number(codes::PaddingId::none, PaddingId::none) &&
              is_same_number(codes::CacheType::bf16, CacheType::bf16) &&
              is_same_number(codes::CacheType::f16, CacheType::f16) &&
              is_same_number(codes::CacheType::int8, CacheType::int8) &&
              is_same_number(codes::CacheType::int4, CacheType::int4));

/// Owns the lists that it hands out.
class CallReader {
 public:
  CallReader(std::span<const Index> code, const Reals& given, std::span<const Array> arrays)
      : reals(given), code_(code), arrays_(arrays) {}

  Index number() { return take(code_); }
  bool flag() { return number() != 0; }
  const Array& array() { return take(arrays_); }
  bool has_arrays() const { return !arrays_.empty(); }

  template <class Enum>
  Enum choice() {
    return static_cast<Enum>(number());
  }

  Ints ints() { return ints_of(array()); }
  Ints ints_of(const Array& list) { return ints_.emplace_back(list.copied<Index>()); }

  /// Segment ids are only compared, so they may take all 64 bits of an unsigned type.
  Ints ids() {
    const Array& list = array();
    if (list.type != Type::uint64) return ints_of(list);
    return unsigned_ids_.emplace_back(list.copied<std::uint64_t>());
  }

  Span<const float> floats() {
    const Array& list = array();
    if (list.type == Type::float32 && list.is_contiguous()) return list.span<const float>();
    return floats_.emplace_back(list.copied<float>());
  }

  PerRow per_row(codes::PerRow form) {
    if (form == codes::PerRow::constant) return number();
    const Ints values = ints();
    return form == codes::PerRow::scalar_array && values.size() == 1 ? PerRow(values[0])
                                                                     : PerRow(values);
  }

  Reals reals;

 private:
  template <class T>
  static const T& take(std::span<const T>& rest) {
    require(!rest.empty(), "the operator's arguments are not those that flashway.attention made");
    const T& first = rest.front();
    rest = rest.subspan(1);
    return first;
  }

  std::span<const Index> code_;
  std::span<const Array> arrays_;
  std::vector<std::vector<Index>> ints_;
  std::vector<std::vector<std::uint64_t>> unsigned_ids_;
  std::vector<std::vector<float>> floats_;
};

}  // namespace flashway::python
