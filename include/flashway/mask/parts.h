// The parts of a mask that a GPU's kernels can take without asking it about each tile.
#pragma once

#include <algorithm>
#include <concepts>
#include <optional>

#include "flashway/mask/causal.h"
#include "flashway/mask/full.h"
#include "flashway/mask/operators.h"
#include "flashway/mask/segments.h"
#include "flashway/mask/window.h"

namespace flashway {

class AnyMask;

namespace detail {

/// A mask shows no pair that `band & segments` hides.
struct MaskParts {
  Window band{};
  std::optional<Segments> segments{};
  bool is_whole = true;  ///< Whether it hides nothing else.

  /// Only these very types count, as one that derives from them may answer otherwise.
  template <class M>
  void add(const M& mask) {
    if constexpr (std::same_as<M, Causal>) {
      add(Window{.right = 0});
    } else if constexpr (std::same_as<M, Window>) {
      band = {std::min(band.left, mask.left), std::min(band.right, mask.right)};
    } else if constexpr (std::same_as<M, Segments>) {
      is_whole &= !segments.has_value();
      segments = mask;
    } else if constexpr (std::same_as<M, AnyMask>) {
      mask.add_parts_to(*this);
    } else {
      is_whole &= std::same_as<M, Full>;
    }
  }

  template <class A, class B>
  void add(const Combination<Visibility::hidden, A, B>& both) {
    add(both.a);
    add(both.b);
  }
};

}  // namespace detail
}  // namespace flashway
