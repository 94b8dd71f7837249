// Joins attention over two sets of keys. Each side's share is its part of the joint denominator:
//
//   lse = log(exp(lse₁) + exp(lse₂))      O = exp(lse₁ - lse) · O₁ + exp(lse₂ - lse) · O₂
#pragma once

#include <limits>

#include "flashway/cpu/simd/kernels.h"
#include "flashway/cpu/tile/denominator.h"
#include "flashway/cpu/tile/strips.h"
#include "flashway/detail/validate.h"

namespace flashway::detail {

FLASHWAY_ENTRY void run_merge(const PartialResult& total, const PartialResult& part) {
  validate_merge(total, part);
  const FloatMode mode;
  const Kernels& simd = select_kernels();
  const Axes& shape = total.out.shape;
  for_each_panel(shape, [&](Index batch, const Panel& panel) {
    const Index first = (batch * shape.heads + panel.heads.begin) * shape.seq + panel.queries.index;
    const PartialResult* const sides[] = {&total, &part};
    PerLane<float> shares[2];
    PerLane<float> lse;
    for (Index lane = 0; lane < panel.lanes(); ++lane) {
      const float logs[] = {total.lse[first + lane], part.lse[first + lane]};
      Denominator both;
      float sums[] = {1, 1};
      for (const int side : {0, 1}) {
        const Span<float>& remainders = sides[side]->lse_remainders;
        if (!remainders.empty()) sums[side] = std::exp(remainders[first + lane]);
        both.merge({logs[side], sums[side]});
      }
      for (const int side : {0, 1})
        shares[side][to_size(lane)] = sums[side] * both.share(logs[side]);
      lse[to_size(lane)] = both.log();
      if (!total.lse_remainders.empty())
        total.lse_remainders[first + lane] = both.log_remainder(both.log());
    }

    for_each_strip(batch, panel, shape.dim, [&](Strip& strip) {
      const Matrix sums = strip.scratch(0);
      const Matrix rows = strip.scratch(1);
      zero(sums, strip.rows());
      for (const int side : {0, 1}) {
        strip.read(simd, sides[side]->out, rows);
        for (Index lane = 0; lane < strip.rows(); ++lane) {  // Without a key it may hold anything.
          if (sides[side]->lse[first + lane] == -std::numeric_limits<float>::infinity()) {
            zero(rows.from(lane), 1);
          }
        }
        simd.add_rows(rows, shares[side].data(), strip.rows(), strip.width(), sums);
      }
      strip.write(simd, sums, total.out);
    });
    std::copy_n(lse.begin(), panel.lanes(), &total.lse[first]);
  });
}

}  // namespace flashway::detail
