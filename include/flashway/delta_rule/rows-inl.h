// Moves tokens and states between a caller's tensors and scratch, and multiplies rows of scratch.
#ifndef FLASHWAY_DELTA_RULE_ROWS_INL_H
#define FLASHWAY_DELTA_RULE_ROWS_INL_H

#include <algorithm>
#include <array>
#include <cstddef>

#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/simd/cell-inl.h"
#include "flashway/cpu/simd/gemm-inl.h"
#include "flashway/cpu/simd/prefetch_queue.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/tensor_rows-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/cpu/tile/rows.h"
#include "flashway/delta_rule/call.h"
#include "flashway/delta_rule/tasks.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// A part of one head. The tokens of a state are the channels of k.
struct Place {
  Index batch;
  Range tokens;
  Index head;
  Range channels;
};

/// As a convolution leaves q, k and v, and as ggml keeps a state.
inline bool has_tokens_innermost(const Tensor& tensor) {
  return tensor.strides.seq == 1 && tensor.strides.dim != 1 && tensor.shape.dim > 1;
}

/// Calls visit(some of the tensor's rows, the part of `scratch` that they stand for). Where the
/// tokens are innermost, each row is a channel, and they come in squares.
template <class Visit>
HWY_INLINE void for_each_block(const Tensor& tensor, const Place& at, Matrix scratch,
                               const Visit& visit) {
  const bool is_square = has_tokens_innermost(tensor);
  const Index width = is_square ? chunk_tokens : at.channels.size();
  const Index pitch = (is_square ? tensor.strides.dim : tensor.strides.seq) * size_of(tensor.type);
  for (Index channel = 0; channel < at.channels.size(); channel += width) {
    for (Index token = 0; token < at.tokens.size(); token += chunk_tokens) {
      const Index tokens = std::min(chunk_tokens, at.tokens.size() - token);
      const Index channels = std::min(width, at.channels.size() - channel);
      std::byte* const first =
          tensor.address(at.batch, at.tokens.begin + token, at.head, at.channels.begin + channel);
      std::array<std::byte*, chunk_tokens> starts{};
      const Rows rows = is_square ? Rows{starts.data(), channels, tokens, 1}
                                  : Rows{starts.data(), tokens, channels, tensor.strides.dim};
      for (Index row = 0; row < rows.count; ++row) starts[to_size(row)] = first + row * pitch;
      visit(rows, Matrix{scratch.row(token) + channel, scratch.pitch});
    }
  }
}

/// Each row gets zeros up to a whole vector. `to` needs rows for whole chunks.
inline void read_tokens(const Tensor& tensor, const Place& at, Matrix to) {
  for_each_block(tensor, at, to, [&](const Rows& rows, Matrix part) HWY_ATTR {
    if (!has_tokens_innermost(tensor)) return read_rows_of(tensor.type, rows, part);
    alignas(64) float square[chunk_tokens * chunk_tokens];
    read_rows_of(tensor.type, rows, {square, chunk_tokens});
    transpose({square, chunk_tokens}, rows.count, rows.width, part);
  });
}

/// It does nothing for a tensor that was left out.
inline void write_tokens(Matrix from, const Tensor& tensor, const Place& at, float factor = 1) {
  if (!tensor.given()) return;
  for_each_block(tensor, at, from, [&](const Rows& rows, Matrix part) HWY_ATTR {
    alignas(64) float square[chunk_tokens * chunk_tokens];
    if (has_tokens_innermost(tensor)) {
      transpose(part, rows.width, rows.count, {square, chunk_tokens});
      part = {square, chunk_tokens};
    }
    visit_element(tensor.type, [&]<class T>(T) HWY_ATTR { write_rows<T>(part, &factor, 0, rows); });
  });
}

inline void prefetch_tokens(const Tensor& tensor, const Place& at, PrefetchQueue& queue) {
  if (!tensor.given() || at.tokens.size() == 0) return;
  const Index size = size_of(tensor.type);
  const std::byte* const first =
      tensor.address(at.batch, at.tokens.begin, at.head, at.channels.begin);
  if (has_tokens_innermost(tensor)) {
    queue.add(first, at.tokens.size() * size, at.channels.size(), tensor.strides.dim * size);
  } else if (tensor.strides.dim == 1 || at.channels.size() == 1) {
    queue.add(first, at.channels.size() * size, at.tokens.size(), tensor.strides.seq * size);
  }
}

/// Room for states, each as [channel of k][column].
inline Matrices take_states(Arena& arena, const DeltaCall& call, Index count) {
  return arena.matrices(count, round_up(call.dim(), chunk_tokens), call.v_dim());
}

inline Place state_of(const DeltaCall& call, const DeltaHead& at) {
  return {at.sequence.number, {0, call.dim()}, at.head, at.columns};
}

/// A tensor that was left out reads as 0.
inline void read_state(const Tensor& tensor, const Place& at, Matrix state) {
  if (!tensor.given()) return zero(state, at.tokens.size());
  read_tokens(tensor, at, state);
}

/// Calls visit(an array of vectors to sum into, its first channel) along a row. A caller has to be
/// inlined or flattened, or each store makes `visit` read its captures again.
template <class Visit>
HWY_INLINE void for_each_strip(Index width, const Visit& visit) {
  Index first = 0;
  for (; first + 4 * vector_lanes <= round_up(width, vector_lanes); first += 4 * vector_lanes) {
    Vector strip[4];
    visit(strip, first);
  }
  for (; first < width; first += vector_lanes) {
    Vector strip[1];
    visit(strip, first);
  }
}

/// target += Σ weights[row · step] · rows[row]. No other row is touched, so a NaN in a later token
/// stays out of an earlier one's results.
HWY_INLINE void add_weighted_rows(const float* weights, Index step, Matrix rows, Range which,
                                  Index width, float* target) {
  for_each_strip(width, [&]<std::size_t Count>(Vector(&sums)[Count], Index first) HWY_ATTR {
    HWY_UNROLL(4)
    for (std::size_t v = 0; v < Count; ++v) sums[v] = load(target + first + v * vector_lanes);
    for (Index row = which.begin; row < which.end; ++row) {
      const Vector weight = splat(weights[row * step]);
      HWY_UNROLL(4)
      for (std::size_t v = 0; v < Count; ++v)
        sums[v] = hn::MulAdd(weight, load(rows.row(row) + first + v * vector_lanes), sums[v]);
    }
    HWY_UNROLL(4)
    for (std::size_t v = 0; v < Count; ++v) store(sums[v], target + first + v * vector_lanes);
  });
}

HWY_INLINE void set_scaled(const float* from, float factor, Index width, float* to) {
  for (Index i = 0; i < width; i += vector_lanes)
    store(hn::Mul(load(from + i), splat(factor)), to + i);
}

/// The micro-kernel's cell for C = (row_scales[row] + row_remainders[row]) · `rescale` + A B, where
/// that is a matrix like C.
struct DecayingCell : FloatCell {
  static constexpr bool has_own_epilogue = true;

  template <std::size_t RowCount, std::size_t VectorCount>
  static HWY_INLINE void finish(const Gemm& p, Index row, Index column,
                                const Vector (&sums)[RowCount][VectorCount]) {
    const Index pitch = p.c.pitch;
    const float* const decays = p.row_scales + row;
    const float* const remainders = p.row_remainders + row;
    const float* from = p.rescale + row * pitch + column;
    float* to = p.c.row(row) + column;
    HWY_UNROLL(6)
    for (std::size_t r = 0; r < RowCount; ++r, from += pitch, to += pitch) {
      const Vector decay = splat(decays[r]);
      const Vector remainder = splat(remainders[r]);
      HWY_UNROLL(4)
      for (std::size_t v = 0; v < VectorCount; ++v) {
        const Vector before = load(from + v * vector_lanes);
        store(hn::MulAdd(before, decay, hn::MulAdd(before, remainder, sums[r][v])),
              to + v * vector_lanes);
      }
    }
  }
};

/// A factor for each channel, as a float and what that lacks of it.
struct Decays {
  const float *rounded, *remainders;
};

/// The sizes of a product of [rows, steps] and [steps, columns].
struct Product {
  Index rows, steps, columns;
  PrefetchQueue* prefetch;

  /// c = a b, or c += a b
  void into(Matrix c, Matrix a, Matrix b, bool adds = false) const {
    run_gemm<FloatCell>(
        {rows, columns, steps, a.data, a.pitch, 1, b.data, b.pitch, c, prefetch, adds});
  }

  /// after = diag(decays) before + aᵀ b. The two may be one matrix.
  void onto_decayed(Matrix after, Decays decays, Matrix before, Matrix a, Matrix b) const {
    Gemm gemm{rows, columns, steps, a.data, 1, a.pitch, b.data, b.pitch, after, prefetch};
    gemm.rescale = before.data;
    gemm.row_scales = decays.rounded;
    gemm.row_remainders = decays.remainders;
    run_gemm<DecayingCell>(gemm);
  }
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_DELTA_RULE_ROWS_INL_H
#include "flashway/delta_rule/rows-inl.h"
#endif
#endif
