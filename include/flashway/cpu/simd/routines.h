// The contract between the flash loops and the SIMD code: a table of routines on tiles.
//
// Queries run along the vector lanes. A *panel* holds up to 64 of them, transposed:
// [channel][lane]. A *tile* holds a number for each key and lane: [key][lane]. A row's maximum,
// sum and rescaling are then plain vertical operations, K and V need no transposing, and any head
// size works.
//
// Packed operands are 32-bit *cells*: one float, or two bf16 that are neighbours along the axis
// that the product sums over. Scratch rows are aligned and have room up to a multiple of
// `widest_vector`.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "flashway/cpu/simd/prefetch_queue.h"
#include "flashway/detail/arithmetic.h"
#include "flashway/element.h"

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

/// Rows packed for the products, in cells along either axis. A part that is not needed is null.
struct Operand {
  Matrix by_channels{};  ///< [row][cell], for a sum over the channels.
  Matrix by_rows{};      ///< [cell][channel], for a sum over the rows.
};

struct Tile {
  Index keys;
  Index lanes;
  const std::uint64_t* visible;       ///< A word for each key; null if every pair is visible.
  PrefetchQueue* prefetch = nullptr;  ///< What the panel products fetch meanwhile, if anything.
};

/// The running statistics of an online softmax.
struct alignas(64) SoftmaxState {
  PerLane<float> max;       ///< The largest logit so far. Starts at the lowest finite float.
  PerLane<float> sum;       ///< Of exp(logit - max).
  PerLane<float> rescale;   ///< What the last tile's new maximum does to all earlier terms.
  PerLane<float> rounding;  ///< What rounding them for the product has added to those terms.
};

/// What turns a scaled product into a logit.
struct LogitOptions {
  const float* bias = nullptr;  ///< A tile.
  float bias_factor = 1.0f;
  bool bias_before_cap = false;
  float soft_cap = 0.0f;
  float* cap_slope = nullptr;           ///< A tile that receives the cap's derivative.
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
  PerLane<float> shares;       ///< Probabilities times the logits' slopes: how Δ enters each dS.
  PerLane<float> share_sizes;  ///< The sum of their sizes, where there are slopes.
  PerLane<float> tile_shares;  ///< Those of the last tile alone.
  PerLane<float> rounding;     ///< What rounding dS for the products has added to it.
};

/// The tiles of one step through the softmax's derivative.
struct GradientTiles {
  float* weights;   ///< Logits in; weights after dropout out, as cells paired along lanes.
  float* d_scores;  ///< The weights' gradient in; the scaled products' out, paired likewise.
  float* spare;     ///< Room for those again, paired along keys.
  const float* keep = nullptr;
  const float* slope = nullptr;  ///< Of each logit by its scaled product, if that is not 1.
  float* d_bias = nullptr;  ///< Receives the gradient at the point where a bias enters, as floats.
  const float* bias_slope = nullptr;  ///< The part of `slope` that comes after that point.
  float* shares = nullptr;  ///< With RowSums, receives each pair's share, paired along keys.
};

/// The keys or values of a decode tile, read in place. Its lanes are `heads` groups of equal size.
struct CacheRows {
  std::byte* const* starts;  ///< For each key, the first KV head's row.
  Index width;               ///< Adjacent elements in a row: a multiple of `widest_vector`.
  Index heads;
  Index head_bytes;
};

/// Routines that touch a caller's tensors, for one element type.
struct ElementRoutines {
  /// Widens rows to floats, with zeros up to the next whole vector.
  void (*read)(const Rows& from, Matrix to);
  /// Like `read`, into each part of `to` that is not null. Returns where the parts lie: if they are
  /// the same, as for floats, only one is written.
  Operand (*pack)(const Rows& from, const Operand& to);
  /// Whether every value is at or below `limit`. It stops at the first row that has another.
  bool (*all_at_most)(const Rows& from, float limit);
  /// Multiplies row i by factors[i · factor_step], and rounds it into the tensor.
  void (*write)(Matrix from, const float* factors, Index factor_step, const Rows& to);
};

/// The two products with channels along the lanes, for too few queries to fill a vector.
struct DecodeRoutines {
  /// scores[key][lane] = scale · keys[key] · queries[lane]
  void (*dot)(const Tile& tile, const CacheRows& keys, Matrix queries, float scale, float* scores,
              PrefetchQueue& queue);
  /// out[lane] = rescale[lane] · out[lane] + Σ weights[key][lane] · values[key]
  void (*sum)(const Tile& tile, const float* weights, const CacheRows& values, const float* rescale,
              Matrix out, PrefetchQueue& queue);
};

/// All routines for one instruction set and one kind of cell.
struct Routines {
  Index per_cell;  ///< Numbers in a cell: 1 or 2.
  std::array<ElementRoutines, 3> elements;

  /// Writes whole vectors; rows of `from` past `rows` count as zeros.
  void (*transpose)(Matrix from, Index rows, Index columns, Matrix to);
  /// to[i] += factors[i] · from[i]. Null factors are ones.
  void (*add_rows)(Matrix from, const float* factors, Index rows, Index width, Matrix to);
  /// to[i] += factor · from[i], one row after another, in a tensor of floats.
  void (*add_to_tensor)(Matrix from, float factor, const Rows& to);
  /// sums[i] = a[i] · b[i], with `a` rounded as an operand is. A zero in `b` adds nothing.
  void (*dot_rows)(Matrix a, Matrix b, Index rows, Index width, float* sums);

  /// scores[key][lane] = scale · Σ keys[key][channel] · panel[channel][lane]. If there are `peaks`,
  /// it raises each lane's to cover its scores.
  void (*dot)(const Tile& tile, Matrix keys, Index channels, const float* panel, float scale,
              float* scores, float* peaks);
  /// panel[channel][lane] = rescale[lane] · itself + Σ terms[key][channel] · weights[key][lane].
  /// `rescale` may be null. A hidden pair adds nothing, even if its term is NaN; for that, `spare`
  /// has room for a copy of `terms`.
  void (*sum_over_keys)(const Tile& tile, const float* weights, Matrix terms, Index channels,
                        const float* rescale, float* panel, float* spare);
  /// out[key][channel] += Σ weights[key][lane] · terms[lane][channel], with hidden pairs as above.
  void (*sum_over_lanes)(const Tile& tile, const float* weights, Matrix terms, Index channels,
                         Matrix out, float* spare);
  /// panel[channel][lane] += weights[lane] · mean[channel], where `mean` is that of `terms` over
  /// the tile's keys. It is computed first, unless it is known.
  void (*add_mean_of_keys)(const Tile& tile, const float* weights, Matrix terms, Index channels,
                           bool mean_is_known, float* mean, float* panel);

  /// Writes a tile whose lanes are runs of `queries`, each of which has a row of `strips`:
  /// tile[key][query] = strip[keys - 1 - key + query]. Both need room for one more vector.
  void (*spread_diagonals)(const Tile& tile, Index queries, Matrix strips, float* to);
  /// The reverse: adds each diagonal of the tile to its place in the strips.
  void (*add_diagonals)(const Tile& tile, Index queries, const float* from, Matrix strips);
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
  /// `peaks` is null, or has each lane's largest logit, and then none may be hidden.
  void (*raise_max)(const Tile& tile, const float* peaks, SoftmaxState& state, float* logits);
  /// Then replaces the logits by exp(logit - max) · keep, as cells paired along the keys, and
  /// brings `sum` up to date. `keep` may be null.
  void (*weigh)(const Tile& tile, const float* keep, SoftmaxState& state, float* logits);
  /// Replaces the logits by exp(logit - shift - log_sum), as floats, and the hidden ones by 0.
  void (*normalise)(const Tile& tile, const GradientState& state, float* logits);
  /// P = exp(logit - shift - log_sum) and dS = P ∘ (dP - Δ). `sums` may be null. Returns where dS
  /// lies paired along the keys.
  const float* (*softmax_gradient)(const Tile& tile, const GradientState& state,
                                   const GradientTiles& tiles, RowSums* sums);

  /// DecodeRoutines::dot for bf16 keys and packed queries. A row has to be whole vectors of cells.
  decltype(DecodeRoutines::dot) decode_dot_bf16;

  Index cells(Index numbers) const { return ceil_div(numbers, per_cell); }
  bool rounds_operands() const { return per_cell > 1; }
  /// Whether adjacent elements of a type are already an Operand.
  bool takes_as_it_is(ElementType type) const { return per_cell == 1 && type == ElementType::f32; }

  /// An operand without its first `rows`, which are a multiple of `cell_rows`.
  Operand after(Index rows, const Operand& all) const {
    const auto part = [](Matrix matrix, Index skip) {
      return matrix.data ? matrix.from(skip) : matrix;
    };
    return {part(all.by_channels, rows), part(all.by_rows, cells(rows))};
  }

  const ElementRoutines& of(ElementType type) const {
    return elements[static_cast<std::size_t>(type)];
  }
};

/// More products of two bytes could overflow their 32-bit sum.
inline constexpr Index most_byte_terms = 65536;

/// Rows rounded to bytes, four to a cell. A number is its byte times its row's scale.
struct ByteRows {
  Matrix cells;
  float* scales;
  /// For keys: what the unsigned queries' offset adds to each one's products.
  std::int32_t* excess = nullptr;
};

/// Forward's products under Precision::int8. Each token has a scale of its own, so that none can
/// spoil another's. The rows of floats that these take are padded with zeros to `widest_vector`.
struct ByteRoutines {
  /// Rotates queries or keys in place, and rounds them into [row][cell]. Queries, which have no
  /// `excess`, become unsigned. A row that is not finite gets the scale NaN.
  void (*round_rotated)(Matrix rows, Index count, Index width, const ByteRows& to);
  /// Rounds values into [cell][channel], with 0 for what is not finite. Returns whether all was.
  bool (*round_values)(Matrix rows, Index count, Index width, const ByteRows& to);
  /// As Routines::dot. The panel's scales include the call's.
  void (*dot)(const Tile& tile, const ByteRows& keys, Index width, const ByteRows& panel,
              float* scores);
  /// As Routines::sum_over_keys, for weights in float, which it rounds in place.
  void (*sum)(const Tile& tile, float* weights, const ByteRows& values, Index channels,
              const float* rescale, float* panel);
};

/// What a call runs on.
struct Engine {
  const char* target;
  Index vector_lanes;
  const Routines* floats;
  const Routines* bf16_pairs;  ///< The same as `floats` unless the CPU is faster in bf16.
  const std::array<DecodeRoutines, 3>* decode;  ///< For each type of K and V.
  const ByteRoutines* bytes;                    ///< Null if the CPU has no product of bytes.
};

}  // namespace flashway::detail
