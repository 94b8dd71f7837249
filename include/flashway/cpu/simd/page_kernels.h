// The data that the kernels for the pages of a PagedCache work on.
#pragma once

#include "flashway/cpu/simd/kernels.h"
#include "flashway/detail/page_layout.h"

namespace flashway::detail {

/// For each lane of a panel or tile whose numbers were rounded to unsigned integers.
struct alignas(64) LaneScales {
  PerLane<float> scale;
};

/// One KV head's part of a tile: some lanes against some tokens of a slab.
struct SlabTile {
  const SlabLayout& layout;
  std::byte* page;
  Index head;
  std::byte* slab;
  Range tokens;
  Range lanes;
  const std::byte* next_slab;  ///< Of the same size, to prefetch.
};

/// A tile of weights times their values' scales, as cells of integers for whole words of tokens.
struct QuantisedWeights {
  LaneScales scales;
  PerLane<float> means;  ///< The weighted sum of the values' means.
  float* cells;
};

struct SumScratch {
  const QuantisedWeights& rounded;  ///< For an integer type.
  Matrix sums;                      ///< [lane][channel]
  float* slab;
  const float* transformed_ones;  ///< What a mean of 1 adds to a transformed value.
};

/// The GEMMs for one format. They have the tokens or the channels along the lanes.
struct SlabGemms {
  /// Turns a [channel][lane] panel of floats into this type's cells, in place. Null for a float
  /// format.
  void (*quantise_queries)(float* panel, Index width, Index lanes, LaneScales& scales);
  /// Also null for a float format. `values` has each lane's scales.
  void (*quantise_weights)(const PerLane<const TokenScales*>& values, Index lanes, Range tokens,
                           const float* weights, QuantisedWeights& to);
  /// scores[lane][token] = scale · queries[lane] · keys[token], for whole vectors of tokens.
  void (*dot)(const SlabTile& at, Matrix queries, const LaneScales& scales, float scale,
              float* scores);
  /// out[lane] = rescale[lane] · out[lane] + Σ weights[token][lane] · values[token]. It leaves out
  /// what is not finite.
  void (*sum)(const SlabTile& at, const float* weights, const float* rescale, Matrix out,
              const SumScratch& room);
};

inline constexpr Index no_centre = -1;

/// Where one head of one token is stored.
struct Slot {
  const SlabLayout& layout;
  std::byte* slab;
  Index token;

  float& scale() const { return layout.scales(slab).scale[to_size(token)]; }
  float& offset() const { return layout.scales(slab).offset[to_size(token)]; }
  std::uint64_t bit() const { return std::uint64_t{1} << token; }
  bool is_finite() const { return (layout.not_finite(slab) & bit()) == 0; }
  void set_finite(bool is_finite) const {
    layout.not_finite(slab) = (layout.not_finite(slab) & ~bit()) | (is_finite ? 0 : bit());
  }

  /// The number of the token's centre, or `no_centre`.
  Index centre() const {
    for (Index number = 0; layout.has_centres() && number < slab_centres; ++number) {
      if ((layout.members(slab, number) & bit()) != 0) return number;
    }
    return no_centre;
  }

  void set_centre(Index own) const {
    for (Index number = 0; number < slab_centres; ++number) {
      if (number == own) layout.members(slab, number) |= bit();
      if (number != own) layout.remove_members(slab, number, bit());
    }
  }

  /// Whether an earlier key has this centre. Later ones have been rolled back or moved.
  bool has_centre(Index number) const {
    return (layout.members(slab, number) & low_bits(token)) != 0;
  }
};

/// The kernels that put one head of one token into a slab, and take it out again. `row` has room
/// for three rows, and is overwritten.
struct TokenKernels {
  void (*store)(const Slot& slot, float* row);  ///< `row` is padded with zeros.
  void (*load)(const Slot& slot, float* row);
  void (*move)(const Slot& from, const Slot& to, float* row);
};

}  // namespace flashway::detail
