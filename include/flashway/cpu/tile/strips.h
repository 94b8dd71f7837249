// Walks a whole tensor in pieces that fit on the stack.
#pragma once

#include <algorithm>
#include <array>

#include "flashway/cpu/tile/rows.h"

namespace flashway::detail {

/// Up to 64 rows of up to 64 channels, at the same place in tensors of one shape.
class Strip {
 public:
  Strip(Index batch, const Panel& panel, Range channels)
      : batch_(batch), panel_(panel), channels_(channels) {}

  Index rows() const { return panel_.lanes(); }
  Index width() const { return channels_.size(); }
  Matrix scratch(std::size_t number) { return {scratch_[number].data(), panel_lanes}; }

  void read(const Kernels& simd, const Tensor& tensor, Matrix to) const {
    simd.of(tensor.type).read(PanelRows(cut(tensor), batch_, panel_), to);
  }

  void write(const Kernels& simd, Matrix from, const Tensor& tensor) const {
    const float one = 1.0f;
    simd.of(tensor.type).write(from, &one, 0, PanelRows(cut(tensor), batch_, panel_));
  }

 private:
  Tensor cut(Tensor tensor) const {
    tensor.data = tensor.address(0, 0, 0, channels_.begin);
    tensor.shape.dim = channels_.size();
    return tensor;
  }

  alignas(64) std::array<float, panel_lanes * panel_lanes> scratch_[2];
  Index batch_;
  Panel panel_;
  Range channels_;
};

/// Calls visit(batch row, panel). A panel has one head, or all tokens of several.
template <class Visit>
void for_each_panel(const Axes& shape, const Visit& visit) {
  if (is_empty(shape)) return;
  const Index heads = std::max<Index>(1, panel_lanes / shape.seq);
  for (Index batch = 0; batch < shape.batch; ++batch) {
    for (Index token = 0; token < shape.seq; token += panel_lanes) {
      const Tokens tokens{.index = token, .count = std::min(panel_lanes, shape.seq - token)};
      for (Index head = 0; head < shape.heads; head += heads) {
        visit(batch, Panel{{head, std::min(head + heads, shape.heads)}, tokens});
      }
    }
  }
}

/// Calls visit(Strip&) over the `dim` channels of a panel.
template <class Visit>
void for_each_strip(Index batch, const Panel& panel, Index dim, const Visit& visit) {
  for (Index channel = 0; channel < dim; channel += panel_lanes) {
    Strip strip(batch, panel, {channel, std::min(channel + panel_lanes, dim)});
    visit(strip);
  }
}

}  // namespace flashway::detail
