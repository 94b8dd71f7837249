// Which keys a query sees, in a form that the GPU can read.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "array.h"

namespace flashway::detail::cudnn {

/// Adjacent queries that may see adjacent keys: a sequence, or one of its documents.
struct Piece {
  Index batch;
  Range queries, keys;
  /// A query sees a key only if the key's number in the piece, less its own, lies between these.
  Index lowest, highest;
  Index first_slot;  ///< With pages: where its first key is, in slots from the table's start.

  constexpr Range keys_of(Index query) const {
    const Index level = keys.begin + query - queries.begin;
    return {std::max(keys.begin, level + lowest), std::min(keys.end, level + highest + 1)};
  }

  constexpr Range queries_of(Index key) const {
    const Index level = queries.begin + key - keys.begin;
    return {std::max(queries.begin, level - highest), std::min(queries.end, level - lowest + 1)};
  }
};

enum class Side { queries, keys };

/// The pieces lie in the order of their queries, which is also that of their keys.
struct Pieces {
  const Piece* all;
  Index count;

  /// The piece that holds this token. Null if the token is in no pair, as padding is.
  FLASHWAY_ON_BOTH const Piece* find(Side side, Index batch, Index token) const {
    const auto tokens = [&](Index at) {
      return side == Side::keys ? all[at].keys : all[at].queries;
    };
    Index first = 0;
    for (Index end = count; first < end;) {
      const Index middle = (first + end) / 2;
      const bool lies_before =
          all[middle].batch < batch || (all[middle].batch == batch && tokens(middle).end <= token);
      lies_before ? first = middle + 1 : end = middle;
    }
    if (first == count || all[first].batch != batch || token < tokens(first).begin) return nullptr;
    const Piece& piece = all[first];
    const Range others = side == Side::keys ? piece.queries_of(token) : piece.keys_of(token);
    return others.size() > 0 ? &piece : nullptr;
  }

  FLASHWAY_ON_BOTH Range keys_of(Index batch, Index query) const {
    const Piece* const piece = find(Side::queries, batch, query);
    return piece != nullptr ? piece->keys_of(query) : Range{};
  }

  FLASHWAY_ON_BOTH Range queries_of(Index batch, Index key) const {
    const Piece* const piece = find(Side::keys, batch, key);
    return piece != nullptr ? piece->queries_of(key) : Range{};
  }
};

inline constexpr float hidden = -INFINITY;

/// What the bias, and a mask that the pieces cannot express, add to the logits.
struct Terms {
  Array bias{};  ///< The caller's. Its data is null if there is none.
  float hiding_bias = hidden;
  float factor = 1;
  const float* head_factors = nullptr;
  /// [batch, heads or 1, queries / 64, keys], as a mask fills them. May be null.
  const std::uint64_t* bits = nullptr;
  Four bit_sizes{};

  FLASHWAY_ON_BOTH float of(Index batch, Index head, Index query, Index key) const {
    if (bits != nullptr) {
      const Index plane = batch * bit_sizes[1] + head % bit_sizes[1];
      const std::uint64_t word = bits[(plane * bit_sizes[2] + query / 64) * bit_sizes[3] + key];
      if ((word >> query % 64 & 1) == 0) return hidden;
    }
    if (bias.data == nullptr) return 0;
    const float value = bias.load({batch, head, query, key});
    if (value <= hiding_bias) return hidden;
    return value * factor * (head_factors != nullptr ? head_factors[head] : 1.0f);
  }
};

}  // namespace flashway::detail::cudnn
