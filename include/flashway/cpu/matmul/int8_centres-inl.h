// The centres of the keys under Precision::int8.
#ifndef FLASHWAY_MATMUL_INT8_CENTRES_INL_H
#define FLASHWAY_MATMUL_INT8_CENTRES_INL_H

#include <algorithm>
#include <array>
#include <cstdint>

#include "flashway/cpu/schedule/plan.h"
#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/simd/centres-inl.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/cpu/tile/rows.h"
#include "flashway/cpu/tile/visibility.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// The groups count from a sequence's first key, so that the centres do not depend on the blocks.
class KeyCentres {
 public:
  KeyCentres(const Plan& plan, Arena& arena)
      : dim_(plan.call.dim()),
        width_(round_up(dim_, widest_vector)),
        scale_(plan.scale),
        queries_(arena.panels(plan.panels, width_)),
        centres_(arena.matrices(most_groups(plan), 2, width_)),
        members_(arena.take<std::array<std::uint64_t, 2>>(most_groups(plan))) {}

  /// Those that a block can touch.
  static Index most_groups(const Plan& plan) {
    return ceil_div(plan.key_block, centred_group_keys) + 1;
  }

  /// The whole groups that hold these keys.
  static Tokens groups_of(const Sequence& sequence, const Tokens& keys) {
    const Index skip = keys.index - sequence.keys.index;
    const Index begin = skip / centred_group_keys * centred_group_keys;
    const Index end =
        std::min(round_up(skip + keys.count, centred_group_keys), sequence.keys.count);
    return sequence.keys.slice(begin, end - begin);
  }

  void keep_queries(Index panel, Matrix rows, Index lanes) {
    zero(queries_[panel], width_);
    transpose(rows, lanes, width_, queries_[panel]);
  }

  void take_off(const Tokens& groups, Matrix rows) {
    first_key_ = groups.index;
    for (Index group = 0, key = 0; key < groups.count; ++group, key += centred_group_keys) {
      members_[group] =
          centre_group(rows.from(key), std::min(centred_group_keys, groups.count - key), width_,
                       centres_[group]);
    }
  }

  /// Adds scale · query · centre to the scores of the keys that are centred.
  void add_to(const VisibleTile& at, float* scores) const {
    const Range keys{at.keys.index - first_key_, at.keys.index - first_key_ + at.keys.count};
    for (Index group = keys.begin / centred_group_keys; group * centred_group_keys < keys.end;
         ++group) {
      const Index first = group * centred_group_keys;
      const std::uint64_t in_tile = low_bits(std::min(centred_group_keys, keys.end - first)) &
                                    ~low_bits(std::max<Index>(0, keys.begin - first));
      for (const Index number : {0, 1}) {
        const std::uint64_t members = members_[group][to_size(number)] & in_tile;
        if (members == 0) continue;
        Vector products[vectors];
        multiply(centres_[group].row(number), queries_[at.panel_number], products);
        for_each_bit(members, [&](Index key) HWY_ATTR {
          float* const row = scores + (first + key - keys.begin) * panel_lanes;
          for (Index lane = 0; lane < at.tile.lanes; lane += vector_lanes) {
            store(hn::MulAdd(products[lane / vector_lanes], splat(scale_), load(row + lane)),
                  row + lane);
          }
        });
      }
    }
  }

 private:
  static constexpr Index vectors = panel_lanes / vector_lanes;

  HWY_INLINE void multiply(const float* centre, Matrix panel, Vector (&products)[vectors]) const {
    for (Vector& sum : products) sum = hn::Zero(df);
    for (Index channel = 0; channel < dim_; ++channel) {
      HWY_UNROLL(16)
      for (Index v = 0; v < vectors; ++v) {
        products[v] = hn::MulAdd(splat(centre[channel]),
                                 load(panel.row(channel) + v * vector_lanes), products[v]);
      }
    }
  }

  Index dim_, width_;
  float scale_;
  Matrices queries_;
  Matrices centres_;
  std::array<std::uint64_t, 2>* members_;
  Index first_key_ = 0;
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_MATMUL_INT8_CENTRES_INL_H
#include "flashway/cpu/matmul/int8_centres-inl.h"
#endif
#endif
