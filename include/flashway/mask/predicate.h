#pragma once

#include <type_traits>
#include <utility>

#include "flashway/mask/concept.h"

namespace flashway {

/// A pair is visible where `function(sequence, head, query position, key position)` is true.
/// Several threads call it at once, for every pair; a Mask of your own can skip that work.
template <class Function>
class Predicate {
  static_assert(std::is_invocable_r_v<bool, const Function&, Index, Index, Index, Index>,
                "flashway: Predicate needs a const bool(batch, head, query, key) function");

 public:
  explicit Predicate(Function function) : function_(std::move(function)) {}

  static Visibility classify(const MaskTile& /*tile*/) { return Visibility::partial; }

  void fill(const MaskTile& tile, KeyBits bits) const {
    Index key = tile.keys.position;
    for (std::uint64_t& word : bits) {
      std::uint64_t seen_by = 0;
      for (Index i = 0; i < tile.queries.count; ++i) {
        const bool visible = function_(tile.sequence, tile.head, tile.queries.position + i, key);
        seen_by |= std::uint64_t{visible} << i;
      }
      word = seen_by;
      ++key;
    }
  }

 private:
  Function function_;
};

}  // namespace flashway
