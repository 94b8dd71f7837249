// Rounds tokens to 16-bit integer *codes*. A number is its code times its token's *step*, so no
// token can spoil another's.
#ifndef FLASHWAY_MATMUL_INT16_TOKENS_INL_H
#define FLASHWAY_MATMUL_INT16_TOKENS_INL_H

#include <algorithm>
#include <limits>

#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/simd/integers-inl.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// Adding this rounds to a whole number, and leaves that in the lowest 16 bits.
inline constexpr float code_rounder = 0x1.8p23f;

/// Arm splits a code into two signed bytes, which cannot make a larger one.
inline constexpr float largest_token_code = HWY_ARCH_ARM_A64 ? 127 * 257 : int16_largest_code;

using Shorts = hn::Vec<decltype(d_shorts)>;

HWY_INLINE Shorts to_codes(Vector numbers, Vector factor) {
  return hn::BitCast(d_shorts, hn::MulAdd(numbers, factor, splat(code_rounder)));
}

/// The cells (first[i], second[i]).
HWY_INLINE Vector pair_codes(Shorts first, Shorts second) {
  return hn::BitCast(
      df, hn::OddEven(hn::BitCast(d_shorts, hn::ShiftLeft<16>(hn::BitCast(du, second))), first));
}

/// Rounds a row to codes, of which each two neighbours make a cell. `cells` may be `row`.
HWY_INLINE void round_along_row(const float* row, Index width, Vector factor, float* cells) {
  for (Index i = 0; i < width; i += 2 * vector_lanes) {
    const Vector next = i + vector_lanes < width ? load(row + i + vector_lanes) : hn::Zero(df);
    const Shorts codes =
        hn::ConcatEven(d_shorts, to_codes(next, factor), to_codes(load(row + i), factor));
    store(hn::BitCast(df, codes), cells + i / 2);
  }
}

/// A vector of partial results for each of as many rows as there are lanes. Transposing reduces
/// them all at once, at a fraction of the cost of reducing each across its lanes.
class RowPartials {
 public:
  HWY_INLINE void set(Index row, Vector partial) { store(partial, rows_ + row * vector_lanes); }

  /// In these two, lane i has the result of row i, and the lanes from `rows` on have 0.
  HWY_INLINE Vector sums(Index rows) {
    return reduce(rows, [](Vector a, Vector b) HWY_ATTR { return hn::Add(a, b); });
  }

  HWY_INLINE Vector largest_sizes(Index rows) {
    return reduce(rows, [](Vector a, Vector b) HWY_ATTR { return larger_size(a, b); });
  }

 private:
  template <class Join>
  HWY_INLINE Vector reduce(Index rows, const Join& join) {
    transpose({rows_, vector_lanes}, rows, vector_lanes, {rows_, vector_lanes});
    Vector all = load(rows_);
    HWY_UNROLL(16)
    for (Index i = 1; i < vector_lanes; ++i) all = join(all, load(rows_ + i * vector_lanes));
    return all;
  }

  alignas(64) float rows_[vector_lanes * vector_lanes];
};

/// Rows of a tensor as codes, with three numbers for each. Those have room for whole vectors.
struct Int16Tokens {
  Operand cells{};
  float* steps = nullptr;      ///< Of the token's finite numbers. The others have the code 0.
  float* dot_steps = nullptr;  ///< The same, but NaN for a token that is not finite.
  float* reaches = nullptr;    ///< The largest code, as a share of 2¹⁵.

  static Int16Tokens in(Arena& arena, Index rows, const Operand& cells) {
    const Matrix numbers = arena.matrix(3, rows);
    return {cells, numbers.row(0), numbers.row(1), numbers.row(2)};
  }
};

/// Finds the steps of up to a vector of rows, and puts 0 in place of what is not finite. Returns
/// the factors that take each row to its codes.
inline HWY_NOINLINE Vector find_steps(Matrix rows, Index count, Index width, const Int16Tokens& to,
                                      Index first) {
  RowPartials partials;
  const auto find_largest = [&]() HWY_ATTR {
    for (Index row = 0; row < count; ++row) {
      partials.set(row, largest_sizes_of(rows.row(row), width));
    }
    return partials.largest_sizes(count);
  };
  Vector largest = find_largest();
  const Vector poison = hn::Mul(largest, hn::Zero(df));
  if (HWY_UNLIKELY(!hn::AllTrue(df, hn::IsFinite(largest)))) {
    for (Index row = 0; row < count; ++row) {
      for (Index i = 0; i < width; i += vector_lanes) {
        store(finite_part(load(rows.row(row) + i)), rows.row(row) + i);
      }
    }
    largest = find_largest();
  }

  // The squares are of shares of the largest number, so that none overflows.
  const Vector tiny = splat(std::numeric_limits<float>::min());
  const Vector size = hn::Max(largest, tiny);
  alignas(64) float inverses[vector_lanes];
  store(hn::Div(splat(1), size), inverses);
  for (Index row = 0; row < count; ++row) {
    Vector squares = hn::Zero(df);
    for (Index i = 0; i < width; i += vector_lanes) {
      const Vector share = hn::Mul(load(rows.row(row) + i), splat(inverses[row]));
      squares = hn::MulAdd(share, share, squares);
    }
    partials.set(row, squares);
  }
  const Vector by_norm = hn::Mul(hn::Sqrt(partials.sums(count)), splat(1 / int16_largest_norm));
  const Vector step = hn::Mul(largest, hn::Max(by_norm, splat(1 / largest_token_code)));
  const Vector factor = hn::Div(splat(1), hn::Max(step, tiny));
  // A token of zeros has the step 0, as a tiny one would make subnormal numbers, which are slow.
  const Vector own_step = hn::IfThenElseZero(hn::Gt(largest, hn::Zero(df)), hn::Max(step, tiny));
  store(own_step, to.steps + first);
  store(hn::Add(own_step, poison), to.dot_steps + first);
  store(hn::Mul(hn::Mul(largest, factor), splat(0x1p-15f)), to.reaches + first);
  return factor;
}

/// Rounds rows of floats, which end in zeros up to a whole vector, into each part of `to.cells`
/// that is not null. Returns whether all were finite.
inline HWY_NOINLINE bool round_tokens(Matrix rows, Index count, Index width,
                                      const Int16Tokens& to) {
  const Operand cells = to.cells;
  bool all_finite = true;
  for (Index first = 0; first < count; first += vector_lanes) {
    const Matrix some = rows.from(first);
    const Index these = std::min(vector_lanes, count - first);
    alignas(64) float factors[vector_lanes];
    store(find_steps(some, these, width, to, first), factors);
    all_finite &= hn::AllTrue(df, hn::IsFinite(load(to.dot_steps + first)));
    for (Index row = 0; cells.by_channels.data != nullptr && row < these; ++row) {
      round_along_row(some.row(row), width, splat(factors[row]),
                      cells.by_channels.row(first + row));
    }
    for (Index row = 0; cells.by_rows.data != nullptr && row < these; row += 2) {
      // A last row without a partner pairs with itself times 0.
      const bool has_next = row + 1 < these;
      const float* const next = some.row(has_next ? row + 1 : row);
      const Vector factor = splat(factors[row]);
      const Vector next_factor = splat(has_next ? factors[row + 1] : 0);
      for (Index i = 0; i < width; i += vector_lanes) {
        store(pair_codes(to_codes(load(some.row(row) + i), factor),
                         to_codes(load(next + i), next_factor)),
              cells.by_rows.row((first + row) / 2) + i);
      }
    }
  }
  return all_finite;
}

/// Replaces rows by what their codes stand for.
inline void to_rounded_numbers(Matrix rows, Index count, Index width, const float* steps) {
  for (Index row = 0; row < count; ++row) {
    const Vector step = splat(steps[row]);
    const Vector factor = splat(steps[row] > 0 ? 1 / steps[row] : 0);
    for (Index i = 0; i < width; i += vector_lanes) {
      const Vector code = hn::BitCast(df, to_codes(load(rows.row(row) + i), factor));
      store(hn::Mul(hn::Sub(code, splat(code_rounder)), step), rows.row(row) + i);
    }
  }
}

/// For the checker. `token` is aligned, and ends in zeros up to `widest_vector`.
inline float int16_step_on(Target /*target*/, float* token, Index dim) {
  alignas(64) float numbers[3][vector_lanes];
  find_steps({token, 0}, 1, dim, {{}, numbers[0], numbers[1], numbers[2]}, 0);
  return numbers[0][0];
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_INT16_TOKENS_INL_H
#include "flashway/cpu/matmul/int16_tokens-inl.h"
#endif
#endif
