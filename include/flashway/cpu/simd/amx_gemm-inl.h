// GEMMs on AMX, which run in small steps between the instructions of the softmax.
//
// AMX multiplies while the vector units do other work, but only if both kinds of instruction are in
// the CPU's window of a few hundred at once. So a GEMM waits in a queue until the next softmax.
#ifndef FLASHWAY_SIMD_AMX_GEMM_INL_H
#define FLASHWAY_SIMD_AMX_GEMM_INL_H

#include <algorithm>
#include <array>
#include <cstddef>

#include "flashway/cpu/simd/amx_instructions.h"
#include "flashway/cpu/simd/prefetch_queue.h"
#include "flashway/cpu/simd/vector-inl.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

inline constexpr bool may_have_amx = FLASHWAY_MAY_HAVE_AMX && vector_lanes == amx::side;

inline Index pairs_in(Index numbers) { return ceil_div(numbers, 2); }

#if FLASHWAY_MAY_HAVE_AMX && HWY_TARGET <= HWY_AVX3

/// C[row][column] gets Σ A[row][k] · B[k][column], over cells of two bf16.
///
/// Each size is read up to a multiple of 16. A and B must have zeros in those further k. Their
/// further rows and columns may hold anything.
struct AmxGemm {
  Index rows, columns, depth;
  const float* a;
  Index a_pitch;
  const float* b;
  Index b_pitch;
  Matrix c;
  PrefetchQueue* prefetch;         ///< May be null.
  bool accumulate = true;          ///< C += sum. Or else C = sum, in the further rows too.
  const float* rescale = nullptr;  ///< For each column: C's factor before the addition.
};

/// It takes C in squares of 32 × 32, whose sums fill registers 0 to 3. Each step loads two parts of
/// A into 4 and 5, and two of B into 6 and 7, and so does four products for four loads.
class AmxQueue {
 public:
  /// The operands must stay as they are until finish().
  void push(const AmxGemm& gemm) {
    gemms_[count_++] = gemm;
    steps_ += ceil_div(gemm.rows, square) * ceil_div(gemm.columns, square) *
              ceil_div(gemm.depth, amx::side);
  }

  /// Shares the waiting steps out among this many calls of advance(). Until finish(), the
  /// registers hold unfinished sums, so none of a user's code may run.
  void spread_over(Index calls) {
    amx::configure(amx::whole_registers);
    calls_ = calls;
    credit_ = 0;
  }

  HWY_INLINE void advance() {
    for (credit_ += steps_; credit_ >= calls_ && next_ < count_; credit_ -= calls_) step();
  }

  HWY_NOINLINE void finish() {
    if (next_ < count_) amx::configure(amx::whole_registers);
    while (next_ < count_) step();
    add_last_square();
    next_ = count_ = 0;
    steps_ = 0;
  }

  /// Runs one GEMM at once.
  static void run(const AmxGemm& gemm) {
    AmxQueue alone;
    alone.push(gemm);
    alone.finish();
  }

 private:
  static constexpr Index square = 2 * amx::side;

  HWY_INLINE void step() {
    const AmxGemm& p = gemms_[next_];
    const float* const a = p.a + row_ * p.a_pitch + k_;
    const float* const b = p.b + k_ * p.b_pitch + column_;
    const bool is_tall = p.rows - row_ > amx::side, is_wide = p.columns - column_ > amx::side;
    if (k_ == 0) amx::zero<0>(), amx::zero<1>(), amx::zero<2>(), amx::zero<3>();
    amx::load<4>(a, p.a_pitch);
    amx::load<6>(b, p.b_pitch);
    amx::multiply_add<0, 4, 6>();
    if (is_wide) {
      amx::load<7>(b + amx::side, p.b_pitch);
      amx::multiply_add<1, 4, 7>();
    }
    if (is_tall) {
      amx::load<5>(a + amx::side * p.a_pitch, p.a_pitch);
      amx::multiply_add<2, 5, 6>();
      if (is_wide) amx::multiply_add<3, 5, 7>();
    }
    k_ += amx::side;
    if (k_ >= p.depth) end_square(is_tall, is_wide);
  }

  HWY_NOINLINE void end_square(bool is_tall, bool is_wide) {
    add_last_square();  // Its sums have arrived by now, while this square's are still under way.
    const AmxGemm& p = gemms_[next_];
    const Matrix c{p.c.row(row_) + column_, p.c.pitch};
    const Matrix to = p.accumulate ? Matrix{sums_, square} : c;
    amx::store<0>(to.row(0), to.pitch);
    if (is_wide) amx::store<1>(to.row(0) + amx::side, to.pitch);
    if (is_tall) amx::store<2>(to.row(amx::side), to.pitch);
    if (is_tall && is_wide) amx::store<3>(to.row(amx::side) + amx::side, to.pitch);
    if (p.accumulate) {
      last_ = {std::min(square, p.rows - row_), std::min(square, p.columns - column_), c,
               p.rescale != nullptr ? p.rescale + column_ : nullptr};
    }
    if (p.prefetch != nullptr) p.prefetch->burst();

    k_ = 0;
    column_ += square;
    if (column_ < p.columns) return;
    column_ = 0;
    row_ += square;
    if (row_ < p.rows) return;
    row_ = 0;
    ++next_;
  }

  /// Each sum starts from 0 and is added once. Backward's bits would otherwise depend on whether a
  /// task adds to dK in place, and so on the threads.
  HWY_INLINE void add_last_square() {
    const LastSquare last = last_;  // A local copy, which the stores cannot alias.
    last_ = {};
    for (Index column = 0; column < last.columns; column += vector_lanes) {
      const Vector factors = last.rescale != nullptr ? load(last.rescale + column) : splat(1);
      HWY_UNROLL(4)
      for (Index row = 0; row < last.rows; ++row) {
        float* const c = last.c.row(row) + column;
        store(hn::MulAdd(load(c), factors, load(sums_ + row * square + column)), c);
      }
    }
  }

  /// Where `sums_` are yet to be added.
  struct LastSquare {
    Index rows, columns;
    Matrix c;
    const float* rescale;
  };

  alignas(64) float sums_[square * square];
  LastSquare last_{};
  std::array<AmxGemm, 3> gemms_;  ///< As many as backward has after its softmax.
  std::size_t next_ = 0, count_ = 0;
  Index row_ = 0, column_ = 0, k_ = 0;  ///< The next step's.
  Index steps_ = 0, calls_ = 1, credit_ = 0;
};

#endif

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_AMX_GEMM_INL_H
#include "flashway/cpu/simd/amx_gemm-inl.h"
#endif
#endif
