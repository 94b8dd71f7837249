// Copies a tensor into one of any type and strides, or adds it to that.
#pragma once

#include "flashway/cpu/simd/kernels.h"
#include "flashway/cpu/tile/strips.h"

namespace flashway::detail {

FLASHWAY_ENTRY void run_copy(const Tensor& from, const Tensor& to, bool add) {
  const FloatMode mode;
  const Kernels& simd = select_kernels();
  for_each_panel(from.shape, [&](Index batch, const Panel& panel) {
    for_each_strip(batch, panel, from.shape.dim, [&](Strip& strip) {
      strip.read(simd, from, strip.scratch(0));
      if (add) {
        strip.read(simd, to, strip.scratch(1));
        simd.add_rows(strip.scratch(1), nullptr, strip.rows(), strip.width(), strip.scratch(0));
      }
      strip.write(simd, strip.scratch(0), to);
    });
  });
}

}  // namespace flashway::detail
