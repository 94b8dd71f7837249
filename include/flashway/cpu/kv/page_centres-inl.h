// Chooses the centre of a quantised key in its slab. The choice reads only earlier keys, so what is
// stored does not depend on how the keys were appended or rolled back.
#ifndef FLASHWAY_KV_PAGE_CENTRES_INL_H
#define FLASHWAY_KV_PAGE_CENTRES_INL_H

#include <algorithm>
#include <cstring>

#include "flashway/cpu/kv/page_codes-inl.h"
#include "flashway/cpu/simd/centres-inl.h"
#include "flashway/cpu/simd/page_kernels.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/detail/page_layout.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// The key in this place may found a centre at the mean of those before it. Keys lie half as far
/// from their mean, squared, as from one of themselves.
inline constexpr Index founder_of_the_mean = 16;

struct NearestCentre {
  Index number;
  float distance;  ///< Squared.
};

/// Gives `no_centre` and `most`, unless a centre is nearer than that.
inline NearestCentre nearest_centre(const Slot& slot, const float* key, float most) {
  NearestCentre nearest{no_centre, most};
  for (Index number = 0; number < slab_centres; ++number) {
    if (!slot.has_centre(number)) continue;
    const float distance =
        squared_distance(key, slot.layout.centre(slot.slab, number), slot.layout.width());
    if (distance < nearest.distance) nearest = {number, distance};
  }
  return nearest;
}

inline Index free_centre(const Slot& slot) {
  for (Index number = 0; number < slab_centres; ++number) {
    if (!slot.has_centre(number)) return number;
  }
  return no_centre;
}

/// Gives a free centre its vector, and the slot's key as its only member.
template <Element T>
Index found_centre(const Slot& slot, Index number, const T* vector) {
  for (Index i = 0; i < slot.layout.width(); i += vector_lanes)
    narrow(widen(vector + i), slot.layout.centre(slot.slab, number) + i);
  slot.layout.members(slot.slab, number) = slot.bit();
  return number;
}

/// The slab's centre with these numbers. It founds one if there is room, or else gives `no_centre`.
inline Index copy_of_centre(const Slot& slot, const bf16* vector) {
  const auto bytes = to_size(slot.layout.centre_bytes());
  for (Index number = 0; number < slab_centres; ++number) {
    const void* const own = slot.layout.centre(slot.slab, number);
    if (slot.has_centre(number) && std::memcmp(own, vector, bytes) == 0) return number;
  }
  const Index number = free_centre(slot);
  return number == no_centre ? no_centre : found_centre(slot, number, vector);
}

/// The mean of the earlier keys that are like this one, which leaves out sinks and padding. It is
/// zero if there are none. `key` has room for three rows, and the mean is the last.
inline const float* mean_of_similar_keys(const Slot& slot, float* key, float norm) {
  const Index width = slot.layout.width();
  float* const other = key + width;
  float* const sum = other + width;
  std::fill_n(sum, width, 0.0f);
  float count = 0;
  for (Index token = 0; token < slot.token; ++token) {
    load_transformed({slot.layout, slot.slab, token}, other);
    // Keys that share nothing are twice their squared norm apart.
    if (squared_distance(key, other, width) < 1.5f * std::min(norm, squared_norm(other, width))) {
      add_rows({other, 0}, nullptr, 1, width, {sum, 0});
      ++count;
    }
  }
  scale_rows({sum, 0}, 1, width, 1 / std::max(count, 1.0f));
  return sum;
}

/// Whether a key that is near no centre may be the first of a kind that shares a vector.
inline bool may_start_a_kind(const Slot& slot, float norm) {
  // The first key may be a sink, and nothing tells that from keys which share nothing.
  if (!slot.has_centre(0) || !slot.has_centre(1)) return true;
  // After the mean, the last centre is free for keys that change, as in another document.
  if (slot.token > founder_of_the_mean &&
      Slot{slot.layout, slot.slab, slot.token - 1}.centre() != no_centre)
    return true;
  // Several sinks may have taken the first two centres. Their keys are small.
  const auto is_dwarfed = [&](Index number) HWY_ATTR {
    return 4 * squared_norm(slot.layout.centre(slot.slab, number), slot.layout.width()) < norm;
  };
  return is_dwarfed(0) && is_dwarfed(1);
}

/// For a transformed key with room for three rows. It founds the centre, if that is new.
inline Index centre_for_new_key(const Slot& slot, float* key) {
  const float norm = squared_norm(key, slot.layout.width());
  const NearestCentre nearest = nearest_centre(slot, key, most_left_by_centring * norm);
  const Index vacant = free_centre(slot);
  const bool has_direction = 0 < norm && norm < infinity;
  if (vacant == no_centre || !has_direction) return nearest.number;
  if (slot.token == founder_of_the_mean) {
    const float* const mean = mean_of_similar_keys(slot, key, norm);
    const float most = nearest.number != no_centre ? nearest.distance : 0.75f * norm;
    if (squared_distance(key, mean, slot.layout.width()) < most)
      return found_centre(slot, vacant, mean);
  }
  const bool founds = nearest.number == no_centre && may_start_a_kind(slot, norm);
  return founds ? found_centre(slot, vacant, key) : nearest.number;
}

/// Makes the key a member of this centre, or of none.
inline void take_centre_off(const Slot& slot, Index number, float* key) {
  slot.set_centre(number);
  for (Index i = 0; number != no_centre && i < slot.layout.width(); i += vector_lanes)
    store(hn::Sub(load(key + i), widen(slot.layout.centre(slot.slab, number) + i)), key + i);
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_KV_PAGE_CENTRES_INL_H
#include "flashway/cpu/kv/page_centres-inl.h"
#endif
#endif
