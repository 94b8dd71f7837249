// The table of routines on the pages of a PagedCache. It is apart from routines.h, so that a
// program without such a cache does not compile them.
#pragma once

#include "flashway/cpu/simd/routines.h"
#include "flashway/detail/page_layout.h"

namespace flashway::detail {

/// For each lane of a panel or tile whose numbers were rounded to unsigned integers.
struct alignas(64) LaneScales {
  PerLane<float> scale;
};

/// One KV head's part of a tile: some lanes against some tokens of a slab.
struct SlabTile {
  const SlabLayout& layout;
  std::byte* slab;
  Range tokens;
  Range lanes;
  const std::byte* next_slab;  ///< Of the same size, to prefetch.
};

/// A tile of weights times their values' scales, as cells of integers for whole words of tokens.
struct RoundedWeights {
  LaneScales scales;
  PerLane<float> means;  ///< The weighted sum of the values' means.
  float* cells;
};

struct SumScratch {
  const RoundedWeights& rounded;  ///< For an integer type.
  Matrix sums;                    ///< [lane][channel]
  float* slab;
  const float* rotated_ones;  ///< What a mean of 1 adds to a rotated value.
};

/// For one type of storage. These products have the tokens or the channels along the lanes.
struct PageRoutines {
  /// Turns a [channel][lane] panel of floats into this type's cells, in place. Null if it takes
  /// them as Routines packs them.
  void (*round_queries)(float* panel, Index width, Index lanes, LaneScales& scales);
  /// Null likewise. `values` has each lane's scales.
  void (*round_weights)(const PerLane<const TokenScales*>& values, Index lanes, Range tokens,
                        const float* weights, RoundedWeights& to);
  /// scores[lane][token] = scale · queries[lane] · keys[token], for whole vectors of tokens.
  void (*dot)(const SlabTile& at, Matrix queries, const LaneScales& scales, float scale,
              float* scores);
  /// out[lane] = rescale[lane] · out[lane] + Σ weights[token][lane] · values[token]. It leaves out
  /// what is not finite.
  void (*sum)(const SlabTile& at, const float* weights, const float* rescale, Matrix out,
              const SumScratch& room);
};

struct PageEngine {
  std::array<PageRoutines, 5> types;
  /// For bf16, where Engine::bf16_pairs rounds the other operand too.
  PageRoutines bf16_pairs;

  /// Rotates rows of floats, or undoes that. It keeps all dot products.
  void (*rotate)(Matrix rows, Index count, Index width, bool back);
  /// Puts a padded row of floats into a slot. `row` has room for two, and is overwritten.
  void (*store)(const SlabLayout& layout, std::byte* slab, Index token, float* row);
  void (*load)(const SlabLayout& layout, std::byte* slab, Index token, float* row);
};

}  // namespace flashway::detail
