// The data that the SIMD code works on, and the table of its kernels that are no matmuls.
//
// Queries run along the vector lanes. A *panel* holds up to 64 of them, transposed:
// [channel][lane]. A *tile* holds a number for each key and lane: [key][lane]. A row's maximum,
// sum and rescaling are then plain vertical operations, K and V need no transposing, and any head
// size works.
//
// Packed operands are 32-bit *cells*: one float, or two bf16 that are neighbours along the axis
// that the matmul sums over. Scratch rows are aligned and have room up to a multiple of
// `widest_vector`.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "flashway/cpu/simd/prefetch_queue.h"
#include "flashway/detail/entry.h"

namespace flashway::detail {

/// The row pitch of panels and tiles. A tile's mask is then one uint64_t for each key.
inline constexpr Index panel_lanes = 64;
/// Floats in the widest vector of any target, which is also a cache line.
inline constexpr Index widest_vector = 16;

/// Rows that no layout cuts apart.
inline constexpr Index cell_rows = 4;

template <class T>
using PerLane = std::array<T, panel_lanes>;

/// Rows of a caller's tensor, anywhere in memory.
struct Rows {
  std::byte* const* starts;
  Index count;
  Index width;
  Index stride;  ///< Elements from one of a row's values to the next.
};

/// Rows of scratch.
struct Matrix {
  float* data;
  Index pitch;

  float* row(Index index) const { return data + index * pitch; }
  Matrix from(Index first_row) const { return {row(first_row), pitch}; }
};

/// A sum over the keys for each lane and channel, such as O or dQ.
struct PanelSums {
  Matrix numbers;
  bool by_rows;  ///< Whether that is [lane][channel], or else a panel.

  float& operator()(Index lane, Index channel) const {
    return by_rows ? numbers.row(lane)[channel] : numbers.row(channel)[lane];
  }
};

/// Rows packed for the matmuls, in cells along either axis. A part that is not needed is null.
struct Operand {
  Matrix by_channels{};  ///< [row][cell], for a sum over the channels.
  Matrix by_rows{};      ///< [cell][channel], for a sum over the rows.
};

/// Along which axes a pass sums over K or V, and so which parts of an Operand it needs.
struct Sums {
  bool over_channels = false;
  bool over_keys = false;
};

struct Tile {
  Index keys;
  Index lanes;
  const std::uint64_t* visible;       ///< A word for each key; null if every pair is visible.
  PrefetchQueue* prefetch = nullptr;  ///< What the GEMMs prefetch meanwhile, if anything.

  /// A bit for each lane that sees this key.
  std::uint64_t lanes_seeing(Index key) const {
    return visible != nullptr ? visible[key] : low_bits(lanes);
  }
};

/// The running statistics of an online softmax.
struct alignas(64) SoftmaxState {
  PerLane<float> max;       ///< The largest logit so far. Starts at the lowest finite float.
  PerLane<float> sum;       ///< Of exp(logit - max).
  PerLane<float> rescale;   ///< What the last tile's new maximum does to all earlier terms.
  PerLane<float> rounding;  ///< What rounding the weights for the matmul has added to that sum.
};

/// What turns a scaled product into a logit.
struct LogitOptions {
  const float* bias = nullptr;  ///< A tile.
  float bias_factor = 1.0f;
  bool bias_before_cap = false;
  float soft_cap = 0.0f;
  float* cap_derivative = nullptr;      ///< A tile that receives the cap's derivative.
  const float* alibi_slopes = nullptr;  ///< For each lane.
  const float* query_steps = nullptr;   ///< Each lane's position, less the first lane's.
  Index first_distance = 0;             ///< The first lane's position, less the first key's.
};

/// The two halves of each lane's query_tag().
struct alignas(64) DropoutTags {
  PerLane<std::uint32_t> low;
  PerLane<std::uint32_t> high;
};

/// What backward knows of each query: weight = exp(logit - shift - log_sum), and
/// delta = Σ weight · d_weight - d_lse.
struct alignas(64) GradientState {
  PerLane<float> shift;
  PerLane<float> log_sum;
  PerLane<float> delta;
};

/// What backward adds up along each query's keys, to learn how far its Δ and its dS are off.
struct alignas(64) RowSums {
  PerLane<float> probabilities;
  PerLane<float> d_logits;
  PerLane<float> shares;  ///< A *share* is P times its logit's derivative: how Δ enters each dS.
  PerLane<float> share_sizes;  ///< The sum of their sizes, where there are derivatives.
  PerLane<float> tile_shares;  ///< The shares of the last tile alone.
  PerLane<float> rounding;     ///< What rounding dS for the matmuls has added to it.
};

/// The tiles of one step through the softmax's derivative.
struct GradientTiles {
  float* weights;   ///< The logits, which may be overwritten.
  float* d_scores;  ///< The weights' gradient, likewise.
  float* spare;
  const float* keep = nullptr;
  /// Each logit's derivative by its scaled product, if that is not 1.
  const float* derivative = nullptr;
  float* d_bias = nullptr;  ///< Receives the gradient at the point where a bias enters, as floats.
  const float* bias_derivative =
      nullptr;              ///< The part of `derivative` that comes after that point.
  float* shares = nullptr;  ///< With RowSums, receives each pair's share, paired along keys.
};

/// What that step leaves for the matmuls.
struct GradientCells {
  float* weights;           ///< After dropout, paired along the lanes.
  float* d_scores;          ///< The scaled products' gradient, paired likewise.
  float* d_scores_by_keys;  ///< The same, paired along the keys.
};

/// What the visible part of a row of an additive mask has.
struct VisibleValues {
  bool any_zero = false;
  bool any_other = false;
};

/// Writes rows of a block format as floats.
using WidenBlocks = void (*)(const Rows& from, Matrix to);

/// Kernels that touch a caller's tensors, for one element type.
struct ElementKernels {
  /// Widens rows to floats, with zeros up to the next whole vector.
  void (*read)(const Rows& from, Matrix to);
  /// Whether every value is at or below `limit`. It stops at the first row that has another.
  bool (*all_at_most)(const Rows& from, float limit);
  /// Writes a bit for each value of one row, which is 0 if that is at or below `limit`.
  VisibleValues (*scan_additive_mask)(const Rows& row, float limit, std::uint64_t* visible);
  /// Multiplies row i by factors[i · factor_step], and rounds it into the tensor.
  void (*write)(Matrix from, const float* factors, Index factor_step, const Rows& to);
};

/// The kernels of one instruction set.
struct Kernels {
  Index vector_lanes;
  std::array<ElementKernels, 3> elements;

  /// Writes whole vectors; rows of `from` past `rows` count as zeros.
  void (*transpose)(Matrix from, Index rows, Index columns, Matrix to);
  /// to[i] += factors[i] · from[i]. Null factors are ones.
  void (*add_rows)(Matrix from, const float* factors, Index rows, Index width, Matrix to);
  void (*scale_rows)(Matrix rows, Index count, Index width, float factor);

  /// Writes a tile whose lanes are runs of `queries`, each of which has a row of `strips`:
  /// tile[key][query] = strip[keys - 1 - key + query]. Both need room for one more vector.
  void (*spread_diagonals)(const Tile& tile, Index queries, Matrix strips, float* to);
  /// to[key][lane] *= factors[key][lane]
  void (*multiply_tile)(const Tile& tile, const float* factors, float* to);
  bool (*any_at_most)(const Tile& tile, const float* bias, float limit);
  /// Writes the tile's bits, without the pairs whose bias is at or below `limit`.
  void (*hide_by_bias)(const Tile& tile, const float* bias, float limit, std::uint64_t* visible);
  void (*apply_options)(const Tile& tile, const LogitOptions& options, float* scores);
  /// keep[key][lane] = 0 or 1 / (1 - rate)
  void (*draw_dropout)(const Tile& tile, const DropoutTags& tags, Index first_key_position,
                       float rate, float* keep);

  /// Raises each lane's `max` to cover a tile, and sets `rescale`. Hidden logits become -inf.
  /// `row_maxima` is null, or has each lane's largest logit, and then none may be hidden.
  void (*raise_max)(const Tile& tile, const float* row_maxima, SoftmaxState& state, float* logits);
  /// After raise_max, replaces the logits by exp(logit - max) · keep, and brings `sum` up to date.
  /// `keep` may be null.
  void (*exp_and_sum)(const Tile& tile, const float* keep, SoftmaxState& state, float* logits);
  /// Gives each lane's rescale / (sum + rounding), or 0 if its sum is 0, and its max + log(sum). In
  /// the lanes of `must_weigh`, a sum of 0 counts as NaN.
  void (*finish_softmax)(const SoftmaxState& state, std::uint64_t must_weigh, Index lanes,
                         float* factors, float* lse);

  const ElementKernels& of(ElementType type) const {
    return elements[static_cast<std::size_t>(type)];
  }
};

/// Those that only backward and the weights need, which a file that calls neither does not compile.
struct PairKernels {
  /// to[i] += factor · from[i], one row after another, in a tensor of floats.
  void (*add_to_tensor)(Matrix from, float factor, const Rows& to);
  /// The reverse of spread_diagonals: adds each diagonal of the tile to its place in the strips.
  void (*add_diagonals)(const Tile& tile, Index queries, const float* from, Matrix strips);
  /// Replaces the logits by exp(logit - shift - log_sum), and the hidden ones by 0.
  void (*normalise)(const Tile& tile, const GradientState& state, float* logits);
};

/// The kernels of the best instruction set that this build has and this CPU runs.
FLASHWAY_ENTRY const Kernels& select_kernels();
FLASHWAY_ENTRY const PairKernels& select_pair_kernels();

}  // namespace flashway::detail
