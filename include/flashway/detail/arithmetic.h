// How far a pass rounds the operands of its matrix products.
#pragma once

#include <algorithm>
#include <cmath>

#include "flashway/dropout.h"
#include "flashway/element.h"
#include "flashway/index.h"

namespace flashway::detail {

enum class Rounding { none, bf16, int8, int16, f16 };

/// Which matmuls are meant: those on panels of queries, of decoding, or on a PagedCache's pages.
enum class Stage { forward, backward, decoding, pages };

/// Sums, logits and the softmax are always in float.
struct Arithmetic {
  Rounding queries = Rounding::none;  ///< Q, and in backward dO.
  Rounding keys = Rounding::none;     ///< K and V.
  Rounding weights = Rounding::none;  ///< P, and in backward dS.
  bool on_amx = false;                ///< It rounds to bf16, and sums in an order of its own.

  static constexpr Arithmetic all(Rounding rounding) { return {rounding, rounding, rounding}; }
  static constexpr Arithmetic of_amx() {
    return {Rounding::bf16, Rounding::bf16, Rounding::bf16, true};
  }

  friend bool operator==(const Arithmetic&, const Arithmetic&) = default;
};

// Under Precision::int16, these limits keep each sum of products within 32 bits.

inline constexpr float int16_largest_code = 32767;
/// Of a token's codes. A dot product is at most the square of this, and a little for rounding.
inline constexpr float int16_largest_norm = 46000;
/// Of a sum over tokens: that of each factor's code times its token's largest, over 2¹⁵.
inline constexpr float int16_largest_reach = 65000;
/// The most tokens in such a sum. Rounding may add half a code for each.
inline constexpr Index int16_longest_sum = 128;

/// Decoding rounds a query to f16 after multiplying it by this power of two, which takes its
/// largest finite number close to f16's. A query of f16 is never scaled down, and so stays exact.
inline float f16_factor(float largest) {
  if (largest == 0 || (largest >= 0x1p14f && largest <= 65504)) return 1;
  return std::ldexp(1.0f, std::min(14 - std::ilogb(largest), 100));
}

/// Under Precision::int8, the most weights that are rounded with one step.
inline constexpr Index int8_longest_sum = 128;
/// The least such step. A smaller one would have no reciprocal in fixed point.
inline constexpr float int8_least_weight_step = 0x1p-115f;

/// Up to this many rows for each KV head, forward decodes: channels along the lanes are then faster
/// than queries.
inline constexpr Index most_decode_rows = 16;
/// The same beside AMX. By published peaks, floats keep up with memory only up to here.
inline constexpr Index most_decode_rows_beside_amx = 8;

/// Beyond this size, a float lse has lost too much of the log of its sum to give the weights.
inline constexpr float largest_fine_lse = 256;

inline bool is_coarse(float lse) {
  return hwy::ScalarIsFinite(lse) && (lse > largest_fine_lse || lse < -largest_fine_lse);
}

/// Before a Hadamard transform, a fixed half of the channels is negated, or a mean would end up in
/// one of them.
inline constexpr Index hadamard_sign_period = 256;

constexpr float hadamard_sign(Index channel) {
  const auto place = static_cast<std::uint64_t>(channel % hadamard_sign_period);
  return (scramble(place / 64) >> place % 64 & 1) != 0 ? -1 : 1;
}

}  // namespace flashway::detail
