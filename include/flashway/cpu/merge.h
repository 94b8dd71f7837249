// Joins partial results: outputs over different keys by their lse, and gradients by addition.
#pragma once

#include <algorithm>
#include <limits>

#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/tile/denominator.h"
#include "flashway/cpu/tile/rows.h"
#include "flashway/detail/validate.h"

namespace flashway::detail {

/// Calls visit(batch row, panel, two matrices of scratch for its rows) over a whole tensor.
template <class Visit>
void for_each_panel(const Axes& shape, Buffer& memory, const Visit& visit) {
  if (is_empty(shape)) return;
  Arena arena(memory.reserve(2 * panel_lanes * pitch_for(shape.dim) * Index{sizeof(float)}));
  const Blocks scratch = arena.blocks(2, panel_lanes, shape.dim);
  for (Index batch = 0; batch < shape.batch; ++batch) {
    for (Index token = 0; token < shape.seq; token += panel_lanes) {
      const Tokens tokens{.index = token, .count = std::min(panel_lanes, shape.seq - token)};
      for (Index head = 0; head < shape.heads; ++head) {
        visit(batch, Panel{{head, head + 1}, tokens}, scratch[0], scratch[1]);
      }
    }
  }
}

FLASHWAY_ENTRY void run_copy(const Tensor& from, const Tensor& to, bool add, Buffer& scratch,
                             const Engine& engine) {
  const FloatMode mode;
  const Routines& simd = *engine.floats;
  for_each_panel(from.shape, scratch,
                 [&](Index batch, const Panel& panel, Matrix sums, Matrix rows) {
                   const PanelRows target(to, batch, panel);
                   simd.of(from.type).read(PanelRows(from, batch, panel), sums);
                   if (add) {
                     simd.of(to.type).read(target, rows);
                     simd.add_rows(rows, nullptr, panel.lanes(), from.shape.dim, sums);
                   }
                   const float one = 1.0f;
                   simd.of(to.type).write(sums, &one, 0, target);
                 });
}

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

  const FloatMode mode;
  const Routines& simd = *engine.floats;
  Buffer scratch;
  for_each_panel(shape, scratch, [&](Index batch, const Panel& panel, Matrix sums, Matrix rows) {
    const Index lanes = panel.lanes();
    const Index first = (batch * shape.heads + panel.heads.begin) * shape.seq + panel.queries.index;
    PerLane<Denominator> both{};
    for (Index lane = 0; lane < lanes; ++lane) {
      const float logs[] = {total.lse[first + lane], part.lse[first + lane]};
      both[to_size(lane)] = Denominator::of(logs);
    }

    zero(sums, lanes);
    for (const PartialResult* side : {&total, &part}) {
      simd.of(side->out.type).read(PanelRows(side->out, batch, panel), rows);
      PerLane<float> shares{};
      for (Index lane = 0; lane < lanes; ++lane) {
        const float lse = side->lse[first + lane];
        shares[to_size(lane)] = both[to_size(lane)].share(lse);
        // A side that saw no key may hold anything.
        if (lse == -std::numeric_limits<float>::infinity()) zero(rows.from(lane), 1);
      }
      simd.add_rows(rows, shares.data(), lanes, shape.dim, sums);
    }
    const float one = 1.0f;
    simd.of(total.out.type).write(sums, &one, 0, PanelRows(total.out, batch, panel));
    for (Index lane = 0; lane < lanes; ++lane) total.lse[first + lane] = both[to_size(lane)].log();
  });
}

}  // namespace flashway::detail
