// Finds the rows of a caller's tensors of queries, through their strides, and zeroes unused ones.
#pragma once

#include <algorithm>
#include <cstring>

#include "flashway/cpu/schedule/task.h"
#include "flashway/cpu/simd/kernels.h"

namespace flashway::detail {

/// A row for each lane of a panel.
class PanelRows {
 public:
  PanelRows(const Tensor& tensor, Index batch, const Panel& panel)
      : rows_{starts_.data(), panel.lanes(), tensor.shape.dim, tensor.strides.dim} {
    const Index pitch = tensor.strides.seq * size_of(tensor.type);
    const Index queries = panel.queries.count;
    std::byte** next = starts_.data();
    for (Index head = panel.heads.begin; head < panel.heads.end; ++head) {
      std::byte* const first = tensor.address(batch, panel.queries.index, head);
      for (Index query = 0; query < queries; ++query) *next++ = first + query * pitch;
    }
  }

  /// The rows run along `keys`.
  PanelRows(const PairTensor& tensor, Index batch, const Panel& panel, const Tokens& keys)
      : rows_{starts_.data(), panel.lanes(), keys.count, tensor.strides.keys} {
    panel.for_each_lane([&](Index lane, Index head, Index query) {
      starts_[to_size(lane)] = tensor.address(batch, head, panel.queries.index + query, keys.index);
    });
  }

  PanelRows(const PanelRows&) = delete;
  PanelRows& operator=(const PanelRows&) = delete;

  operator const Rows&() const { return rows_; }

 private:
  PerLane<std::byte*> starts_;
  Rows rows_;
};

inline void zero(Matrix matrix, Index rows) { std::fill_n(matrix.data, rows * matrix.pitch, 0.0f); }

/// Zeroes the part of a tensor with the given index along its first axis and range along its
/// second.
template <class Shape>
void zero(const Erased<Shape>& tensor, Index first, Range second) {
  const auto sizes = as_array(tensor.shape);
  const Index run = as_array(tensor.strides)[3] == 1 ? sizes[3] : 1;
  for (Index i = second.begin; i < second.end; ++i) {
    for (Index j = 0; j < sizes[2]; ++j) {
      for (Index k = 0; k < sizes[3]; k += run) {
        std::memset(tensor.address(first, i, j, k), 0, to_size(run * size_of(tensor.type)));
      }
    }
  }
}

/// Calls visit(batch row, range) for the tokens of `tensor` that no task covers.
/// `side` is &Sequence::queries or &Sequence::keys.
template <class Visit>
void for_each_unused(const Call& call, const Tensor& tensor, Tokens Sequence::* side,
                     const Visit& visit) {
  if (is_empty(tensor.shape)) return;
  for (Index batch = 0; batch < tensor.shape.batch; ++batch) {
    const Range numbers =
        call.lengths.packed ? Range{0, call.sequences()} : Range{batch, batch + 1};
    Index covered = 0;
    for (Index number = numbers.begin; number < numbers.end && call.heads() > 0; ++number) {
      const Sequence sequence = sequence_at(call, number);
      if (sequence.queries.count == 0) continue;
      visit(batch, Range{covered, (sequence.*side).index});
      covered = (sequence.*side).index + (sequence.*side).count;
    }
    visit(batch, Range{covered, tensor.shape.seq});
  }
}

}  // namespace flashway::detail
