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

/// Where one head of one token is stored.
struct Slot {
  const SlabLayout& layout;
  std::byte* slab;
  Index token;

  float& scale() const { return layout.scales(slab).scale[to_size(token)]; }
  float& offset() const { return layout.scales(slab).offset[to_size(token)]; }
  bf16* centre() const { return layout.centre(slab, zone_of(token)); }
  bool is_finite() const { return (layout.not_finite(slab) >> token & 1) == 0; }
  bool is_centred() const { return (layout.centred(slab) >> token & 1) != 0; }
  void set_finite(bool is_finite) const { set_bit(layout.not_finite(slab), !is_finite); }
  void set_centred(bool is_centred) const { set_bit(layout.centred(slab), is_centred); }

 private:
  void set_bit(std::uint64_t& word, bool value) const {
    word = (word & ~(std::uint64_t{1} << token)) | std::uint64_t{value} << token;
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
