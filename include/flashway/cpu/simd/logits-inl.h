// The options that act on a tile, pair by pair: bias, soft cap, ALiBi and dropout.
#ifndef FLASHWAY_SIMD_LOGITS_INL_H
#define FLASHWAY_SIMD_LOGITS_INL_H

#include <cstdint>

#include "flashway/cpu/simd/math-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/dropout.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

inline void spread_diagonals(const Tile& tile, Index queries, Matrix strips, float* to) {
  const Index keys = tile.keys;
  const Index lanes = tile.lanes;
  // Each run's last vector may spill, but only into what is written next.
  for (Index key = 0; key < keys; ++key, to += panel_lanes) {
    const float* strip = strips.data + (keys - 1 - key);
    for (Index lane = 0; lane < lanes; lane += queries, strip += strips.pitch) {
      for (Index i = 0; i < queries; i += vector_lanes) narrow(widen(strip + i), to + lane + i);
    }
    if (lanes % vector_lanes != 0) narrow(hn::Zero(df), to + lanes);
  }
}

inline void add_diagonals(const Tile& tile, Index queries, const float* from, Matrix strips) {
  const Index keys = tile.keys;
  for (Index lane = 0; lane < tile.lanes; lane += queries, strips = strips.from(1)) {
    // Keys that are a vector apart take turns, since a load stalls on a store that it half
    // overlaps.
    for (Index first = 0; first < vector_lanes; ++first) {
      for (Index key = first; key < keys; key += vector_lanes) {
        float* const sums = strips.data + (keys - 1 - key);
        for (Index i = 0; i < queries; i += vector_lanes) {
          const Vector terms = hn::IfThenElseZero(hn::FirstN(df, to_size(queries - i)),
                                                  widen(from + key * panel_lanes + lane + i));
          narrow(hn::Add(widen(sums + i), terms), sums + i);
        }
      }
    }
  }
}

inline void multiply_tile(const Tile& tile, const float* factors, float* to) {
  for (Index row = 0; row < tile.keys * panel_lanes; row += panel_lanes) {
    for (Index at = row; at < row + tile.lanes; at += vector_lanes) {
      store(hn::Mul(load(to + at), load(factors + at)), to + at);
    }
  }
}

inline bool any_at_most(const Tile& tile, const float* bias, float limit) {
  Lanes any = hn::MaskFalse(df);
  for (Index key = 0; key < tile.keys; ++key) {
    for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
      any = hn::Or(any, hn::Le(load(bias + key * panel_lanes + lane), splat(limit)));
    }
  }
  return !hn::AllFalse(df, any);
}

inline void hide_by_bias(const Tile& tile, const float* bias, float limit, std::uint64_t* visible) {
  const std::uint64_t all_lanes = ~std::uint64_t{0} >> (panel_lanes - tile.lanes);
  for (Index key = 0; key < tile.keys; ++key) {
    std::uint64_t word = tile.visible != nullptr ? tile.visible[key] : all_lanes;
    for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
      word &= ~(bits_of(hn::Le(load(bias + key * panel_lanes + lane), splat(limit))) << lane);
    }
    visible[key] = word;
  }
}

inline void apply_options(const Tile& whole_tile, const LogitOptions& options, float* scores) {
  const Tile tile = whole_tile;  // Local copies, which the stores cannot alias.
  const LogitOptions o = options;
  const bool capped = o.soft_cap > 0.0f;
  if (!capped &&
      o.alibi_slopes == nullptr) {  // A bias alone, which the branches below would double.
    for (Index row = 0; row < tile.keys * panel_lanes; row += panel_lanes) {
      for (Index at = row; at < row + tile.lanes; at += vector_lanes) {
        store(hn::MulAdd(load(o.bias + at), splat(o.bias_factor), load(scores + at)), scores + at);
      }
    }
    return;
  }
  const Vector inverse_cap = splat(capped ? 1.0f / o.soft_cap : 0.0f);
  for (Index key = 0; key < tile.keys; ++key) {
    const Vector first_distance = splat(static_cast<float>(o.first_distance - key));
    for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
      const Index at = key * panel_lanes + lane;
      Vector logit = load(scores + at);
      if (o.bias != nullptr && o.bias_before_cap) {
        logit = hn::MulAdd(load(o.bias + at), splat(o.bias_factor), logit);
      }
      if (capped) {
        const Tangent tangent = hyperbolic_tangent(hn::Mul(logit, inverse_cap));
        logit = hn::Mul(tangent.value, splat(o.soft_cap));
        if (o.cap_derivative != nullptr) store(tangent.derivative, o.cap_derivative + at);
      }
      if (o.bias != nullptr && !o.bias_before_cap) logit = hn::Add(logit, load(o.bias + at));
      if (o.alibi_slopes != nullptr) {
        const Vector distance = hn::Abs(hn::Add(first_distance, load(o.query_steps + lane)));
        logit = hn::NegMulAdd(load(o.alibi_slopes + lane), distance, logit);
      }
      store(logit, scores + at);
    }
  }
}

/// draw() of dropout.h, a vector at a time.
inline void draw_dropout(const Tile& tile, const DropoutTags& tags, Index first_key_position,
                         float rate, float* keep) {
  const auto threshold = hn::Set(du, drop_threshold(rate));
  const Vector survivor = splat(1.0f / (1.0f - rate));
  for (Index key = 0; key < round_up(tile.keys, key_group); ++key) {
    const std::uint64_t tag = key_tag(first_key_position + key);
    const auto key_low = hn::Set(du, static_cast<std::uint32_t>(tag));
    const auto key_high = hn::Set(du, static_cast<std::uint32_t>(tag >> 32));
    for (Index lane = 0; lane < tile.lanes; lane += vector_lanes) {
      const auto low = hn::Xor(hn::Load(du, tags.low.data() + lane), key_low);
      const auto high = hn::Xor(hn::Load(du, tags.high.data() + lane), key_high);
      auto bits = hn::Mul(low, hn::Set(du, draw_multipliers[0]));
      bits = hn::Add(hn::Xor(bits, hn::ShiftRight<15>(bits)), high);
      bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<16>(bits)), hn::Set(du, draw_multipliers[1]));
      store(hn::IfThenZeroElse(hn::RebindMask(df, hn::Lt(bits, threshold)), survivor),
            keep + key * panel_lanes + lane);
    }
  }
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_LOGITS_INL_H
#include "flashway/cpu/simd/logits-inl.h"
#endif
#endif
