// AMX's instructions, for a thread that has loaded `whole_registers`.
//
// They are assembly, so that they need no compiler flag, and because g++'s intrinsics do not say
// that they read memory.
#pragma once

#include "flashway/detail/os/amx.h"
#include "flashway/index.h"

namespace flashway::detail::amx {

/// Each of the eight registers has this many rows, of this many cells.
inline constexpr Index side = 16;

inline constexpr Configuration whole_registers{.palette = 1,
                                               .unused = {},
                                               .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                               .rows = {16, 16, 16, 16, 16, 16, 16, 16}};

#if FLASHWAY_MAY_HAVE_AMX

template <int Register>
[[gnu::always_inline]] inline void zero() {
  asm volatile("tilezero {%%tmm%c0|tmm%c0}" : : "i"(Register));
}

/// The rows are `pitch` cells apart.
template <int Register>
[[gnu::always_inline]] inline void load(const float* cells, Index pitch) {
  asm volatile("tileloadd {(%1,%2,4), %%tmm%c0|tmm%c0, [%1+%2*4]}"
               :
               : "i"(Register), "r"(cells), "r"(pitch)
               : "memory");
}

template <int Register>
// NOLINTNEXTLINE(readability-non-const-parameter): the instruction writes them.
[[gnu::always_inline]] inline void store(float* cells, Index pitch) {
  asm volatile("tilestored {%%tmm%c0, (%1,%2,4)|[%1+%2*4], tmm%c0}"
               :
               : "i"(Register), "r"(cells), "r"(pitch)
               : "memory");
}

/// C += A B, where a cell of A or B is a pair of bf16, and one of C a float.
template <int C, int A, int B>
[[gnu::always_inline]] inline void multiply_add() {
  asm volatile("tdpbf16ps {%%tmm%c2, %%tmm%c1, %%tmm%c0|tmm%c0, tmm%c1, tmm%c2}"
               :
               : "i"(C), "i"(A), "i"(B));
}

#endif

}  // namespace flashway::detail::amx
