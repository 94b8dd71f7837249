#pragma once

#include <algorithm>

#include "flashway/mask/concept.h"

namespace flashway {

/// Every query sees every key.
struct Full {
  static Visibility classify(const MaskTile& /*tile*/) { return Visibility::full; }
  static void fill(const MaskTile& /*tile*/, KeyBits bits) {
    std::fill(bits.begin(), bits.end(), detail::all_bits);
  }
  static bool borrows_nothing() { return true; }

  static MaskTraits traits() { return {.reads_query_positions = false, .reads_head = false}; }
};

}  // namespace flashway
