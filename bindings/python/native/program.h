// A call as every framework can carry it: some integers, three reals and a list of arrays.
// _program.py writes the integers and the arrays in the order in which they are read here.
#pragma once

#include <span>
#include <vector>

#include "array.h"

namespace flashway::python {

struct Reals {
  double scale = 0;
  double soft_cap = 0;
  double dropout = 0;
};

/// Owns the lists that it hands out.
class Program {
 public:
  Program(std::span<const Index> code, const Reals& given, std::span<const Array> arrays)
      : reals(given), code_(code), arrays_(arrays) {}

  Index number() { return take(code_); }
  bool flag() { return number() != 0; }
  const Array& array() { return take(arrays_); }
  bool has_arrays() const { return !arrays_.empty(); }

  template <class Enum>
  Enum choice() {
    return static_cast<Enum>(number());
  }

  Ints ints() { return ints_.emplace_back(array().copied<Index>()); }
  Span<const float> floats() { return floats_.emplace_back(array().copied<float>()); }
  Ints optional_ints() { return flag() ? ints() : Ints(); }

  /// A constant, one value in an array, or a list.
  PerRow per_row() {
    const Index kind = number();
    if (kind == 0) return number();
    const Ints values = ints();
    return kind == 1 ? PerRow(values[0]) : PerRow(values);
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
  std::vector<std::vector<float>> floats_;
};

}  // namespace flashway::python
