// Joins two results over different keys into the result over both.
#pragma once

#include <algorithm>
#include <limits>

#include "flashway/kernel/denominator.h"
#include "flashway/kernel/rows.h"
#include "flashway/kernel/scratch.h"
#include "flashway/kernel/validate.h"

namespace flashway::detail {

FLASHWAY_ENTRY void run_merge(const PartialResult& total, const PartialResult& part,
                              const Engine& engine) {
  const Axes& shape = total.out.shape;
  check_output("merge's first out", total.out, shape);
  require(shape.dim >= 1 && shape.dim <= max_head_dim, "merge's first out has head size ",
          shape.dim, "; expected 1 to ", max_head_dim);
  check_input("merge's second out", part.out, shape);
  check_per_row("merge's first lse", total.lse, shape);
  check_per_row("merge's second lse", part.lse, shape);
  check_apart({{"merge's first out", total.out}, {"merge's first lse", total.lse}},
              {{"its second out", part.out}, {"its second lse", part.lse}});
  if (is_empty(shape)) return;

  const Routines& simd = *engine.floats;
  const Index pitch = pitch_for(shape.dim);
  Buffer memory;
  Arena arena(memory.reserve(2 * panel_lanes * pitch * Index{sizeof(float)}));
  const Matrix sums = arena.matrix(panel_lanes, shape.dim);
  const Matrix rows = arena.matrix(panel_lanes, shape.dim);

  for (Index plane = 0; plane < shape.batch * shape.heads; ++plane) {
    const Index batch = plane / shape.heads;
    const Index head = plane % shape.heads;
    for (Index token = 0; token < shape.seq; token += panel_lanes) {
      const Index lanes = std::min(panel_lanes, shape.seq - token);
      const Panel panel{{head, head + 1}, {.index = token, .count = lanes}};
      const Index first = plane * shape.seq + token;
      PerLane<Denominator> both{};
      PerLane<float> shares{};
      for (Index lane = 0; lane < lanes; ++lane) {
        const float logs[] = {total.lse[first + lane], part.lse[first + lane]};
        both[to_size(lane)] = Denominator::of(logs);
      }

      zero(sums, lanes);
      for (const PartialResult* side : {&total, &part}) {
        simd.of(side->out.type).read(PanelRows(side->out, batch, panel), rows);
        for (Index lane = 0; lane < lanes; ++lane) {
          const float lse = side->lse[first + lane];
          shares[to_size(lane)] = both[to_size(lane)].share(lse);
          // A side that saw no key may hold anything.
          if (lse == -std::numeric_limits<float>::infinity()) zero({rows.row(lane), pitch}, 1);
        }
        simd.add_rows(rows, shares.data(), lanes, shape.dim, sums);
      }
      const float one = 1.0f;
      simd.of(total.out.type).write(sums, &one, 0, PanelRows(total.out, batch, panel));
      for (Index lane = 0; lane < lanes; ++lane)
        total.lse[first + lane] = both[to_size(lane)].log();
    }
  }
}

}  // namespace flashway::detail
