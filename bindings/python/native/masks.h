// Reads the mask of a serialised call, where each operator comes before its operands.
#pragma once

#include <utility>
#include <vector>

#include "../../c/dense_mask.h"
#include "call_reader.h"
#include "square_masks.h"

namespace flashway::python {

using codes::MaskCode;

static_assert(is_same_number(codes::DensePolicy::require_segments, FLASHWAY_REQUIRE_SEGMENTS) &&
              is_same_number(codes::DensePolicy::keep_dense, FLASHWAY_KEEP_DENSE));

inline DenseMask read_dense_mask(CallReader& reader) {
  const Index policy = reader.number();
  const Array& array = reader.array();
  const auto view = array.pair_view<std::byte>();
  return c::dense_mask(view.data(), size_of(array.type), view.shape(), view.strides(), policy);
}

inline BlockSparse read_block_sparse(CallReader& reader) {
  const BlockSizes size{reader.number(), reader.number()};
  const Array& array = reader.array();
  std::vector<Index> lists = array.copied<Index>();
  if (array.type == Type::boolean) {  // A map of the visible blocks.
    const Index blocks = array.shape[3];
    for (Index place = 0; Index& block : lists) {
      block = block != 0 ? place % blocks : -1;
      ++place;
    }
  }
  return {bhqk(lists.data(), array.shape[0], array.shape[1], array.shape[2], array.shape[3]), size};
}

inline Neighborhood read_neighborhood(CallReader& reader) {
  const auto three = [&] { return std::array{reader.number(), reader.number(), reader.number()}; };
  return {three(), three(), three()};
}

inline AnyMask read_mask(MaskCode code, CallReader& reader) {
  const auto operand = [&] { return read_mask(reader.choice<MaskCode>(), reader); };
  switch (code) {
    case MaskCode::full:
      return {};
    case MaskCode::causal:
      return Causal{};
    case MaskCode::window:
      return Window{reader.number(), reader.number()};
    case MaskCode::chunked:
      return Chunked{reader.number()};
    case MaskCode::prefix:
      return Prefix{reader.per_row(reader.choice<codes::PerRow>())};
    case MaskCode::segments:
      return Segments{reader.ids(), reader.ids(), reader.choice<PaddingId>()};
    case MaskCode::dense:
      return read_dense_mask(reader);
    case MaskCode::per_head: {
      std::vector<AnyMask> masks(detail::to_size(reader.number()));
      for (AnyMask& mask : masks) mask = operand();
      return PerHead(std::move(masks));
    }
    case MaskCode::both:
    case MaskCode::either: {
      const AnyMask first = operand();
      const AnyMask second = operand();
      return code == MaskCode::both ? AnyMask(first & second) : AnyMask(first | second);
    }
    case MaskCode::complement:
      return ~operand();
    case MaskCode::block_sparse:
      return read_block_sparse(reader);
    case MaskCode::neighborhood:
      return read_neighborhood(reader);
    case MaskCode::square_grid:
    case MaskCode::square_runs:
      return read_square_mask(reader, code == MaskCode::square_runs);
  }
  detail::refuse("the call has a mask that this release of flashway does not know");
}

}  // namespace flashway::python
