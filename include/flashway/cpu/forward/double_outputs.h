// The older part of a long row's output, in double. See tiles_between_flushes.
#pragma once

#include <algorithm>

#include "flashway/cpu/schedule/plan.h"
#include "flashway/cpu/schedule/scratch.h"
#include "flashway/cpu/tile/running_softmax.h"

namespace flashway::detail {

class DoubleOutputs {
 public:
  DoubleOutputs(const Plan& plan, Arena& arena)
      : width_(plan.call.v_dim()),
        sums_(arena.take<double>(
            plan.blocks >= tiles_between_flushes ? plan.panels * panel_lanes : 0, width_)) {}

  /// Adds a panel's `recent` output, [lane][channel], and leaves the whole of it there.
  void flush_to_double(Index panel, Index lanes, RunningSoftmax& softmax, Matrix recent) const {
    double* sums = sums_ + panel * panel_lanes * width_;
    if (softmax.flushes() == 0) std::fill_n(sums, lanes * width_, 0.0);
    const PerLane<double> factors = softmax.flush_to_double(lanes);
    for (Index lane = 0; lane < lanes; ++lane, sums += width_) {
      float* const row = recent.row(lane);
      for (Index c = 0; c < width_; ++c) {
        sums[c] = sums[c] * factors[to_size(lane)] + row[c];
        row[c] = static_cast<float>(sums[c]);
      }
    }
  }

 private:
  Index width_;
  double* sums_;
};

}  // namespace flashway::detail
