// Reads a mask from a program, where each operator comes before its operands.
#pragma once

#include <utility>
#include <vector>

#include "program.h"
#include "stored_mask.h"

namespace flashway::python {

/// The number that each class in _masks.py writes first.
enum class MaskCode {
  full,
  causal,
  window,
  chunked,
  prefix,
  segments,
  dense,
  per_head,
  both,
  either,
  complement,
  block_sparse,
  neighborhood,
  stored
};

template <class T>
DenseMask dense_mask(const Array& array, Index policy) {
  if (policy == 1) return DenseMask(array.pair_view<T>(), RequireSegments{});
  if (policy == 2) return DenseMask(array.pair_view<T>(), KeepDense{});
  return DenseMask(array.pair_view<T>());
}

inline DenseMask read_dense_mask(Program& program) {
  const Index policy = program.number();
  const Array& array = program.array();
  switch (size_of(array.type)) {
    case 1:
      return dense_mask<std::uint8_t>(array, policy);
    case 2:
      return dense_mask<std::uint16_t>(array, policy);
    case 4:
      return dense_mask<std::uint32_t>(array, policy);
    default:
      return dense_mask<std::uint64_t>(array, policy);
  }
}

inline BlockSparse read_block_sparse(Program& program) {
  const BlockSizes size{program.number(), program.number()};
  const Array& array = program.array();
  const std::vector<Index> lists = array.copied<Index>();
  return {bhqk(lists.data(), array.shape[0], array.shape[1], array.shape[2], array.shape[3]), size};
}

inline Neighborhood read_neighborhood(Program& program) {
  const auto three = [&] {
    return std::array{program.number(), program.number(), program.number()};
  };
  return {three(), three(), three()};
}

inline AnyMask read_mask(Program& program) {
  switch (const auto code = program.choice<MaskCode>()) {
    case MaskCode::full:
      return {};
    case MaskCode::causal:
      return Causal{};
    case MaskCode::window:
      return Window{program.number(), program.number()};
    case MaskCode::chunked:
      return Chunked{program.number()};
    case MaskCode::prefix:
      return Prefix{program.per_row()};
    case MaskCode::segments:
      return Segments{program.ints(), program.ints(), program.choice<PaddingId>()};
    case MaskCode::dense:
      return read_dense_mask(program);
    case MaskCode::per_head: {
      std::vector<AnyMask> masks(detail::to_size(program.number()));
      for (AnyMask& mask : masks) mask = read_mask(program);
      return PerHead(std::move(masks));
    }
    case MaskCode::both:
    case MaskCode::either: {
      const AnyMask first = read_mask(program);
      const AnyMask second = read_mask(program);
      return code == MaskCode::both ? AnyMask(first & second) : AnyMask(first | second);
    }
    case MaskCode::complement:
      return ~read_mask(program);
    case MaskCode::block_sparse:
      return read_block_sparse(program);
    case MaskCode::neighborhood:
      return read_neighborhood(program);
    case MaskCode::stored:
      return read_stored_mask(program);
  }
  detail::refuse("the program has a mask that this version does not know");
}

}  // namespace flashway::python
