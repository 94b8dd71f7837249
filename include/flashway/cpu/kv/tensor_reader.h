// Finds the rows of K or V in a caller's tensor, through its strides and its page table if any.
#pragma once

#include <algorithm>

#include "flashway/cpu/schedule/plan.h"

namespace flashway::detail {

/// Queues `heads` rows of a tensor for each token. A token's first row lies at start_of(its
/// number).
template <class Start>
void prefetch_rows(const Tensor& tensor, Index tokens, Index heads, const Start& start_of,
                   PrefetchQueue& to) {
  if (tensor.strides.dim != 1) return;
  const Index together = tensor.strides.heads == tensor.shape.dim ? heads : 1;
  const Index size = size_of(tensor.type);
  const Index bytes = format_of(tensor.type).bytes_for(together * tensor.shape.dim);
  for (Index head = 0; head < heads; head += together) {
    const Index skip = head * tensor.strides.heads * size;
    for (Index token = 0; token < tokens; ++token) to.add(start_of(token) + skip, bytes);
  }
}

class TensorReader {
 public:
  TensorReader(const Plan& plan, Arena& arena, const Tensor& tensor)
      : call_(plan.call),
        tensor_(tensor),
        starts_(arena.take<std::byte*>(plan.key_block)),
        starts_ahead_(arena.take<std::byte*>(plan.key_block)) {}

  const Tensor& tensor() const { return tensor_; }

  /// A row of the task's first KV head for each key. It is valid until the next call.
  Rows rows(const Task& task, const Tokens& keys) const {
    find(task, keys, starts_);
    return {starts_, keys.count, tensor_.shape.dim, tensor_.strides.dim};
  }

  /// Whether matrix() may be called.
  bool is_float_matrix() const {
    return !call_.paged() && tensor_.strides.dim == 1 && tensor_.type == ElementType::f32;
  }

  Matrix matrix(const Task& task, const Tokens& keys) const {
    std::byte* const first =
        tensor_.address(task.sequence.batch, keys.index, task.kv_heads(call_).begin);
    return {reinterpret_cast<float*>(first), tensor_.strides.seq};
  }

  void prefetch(const Task& task, const Tokens& keys, PrefetchQueue& queue) const {
    find(task, keys, starts_ahead_);
    prefetch_rows(
        tensor_, keys.count, task.kv_heads(call_).size(),
        [&](Index key) { return starts_ahead_[key]; }, queue);
  }

 private:
  /// Where each key's row of the task's first KV head starts.
  void find(const Task& task, const Tokens& keys, std::byte** starts) const {
    const Index step = tensor_.strides.seq * size_of(tensor_.type);
    for (Index done = 0; done < keys.count;) {
      Index batch = task.sequence.batch;
      Index slot = keys.index + done;
      if (call_.paged()) {
        slot = page_slot(call_, task.sequence, slot);
        batch = page_at(call_, task.sequence, slot / tensor_.shape.seq);
        if (!is_page(call_, batch)) batch = 0;  // No query sees these keys, so any rows will do.
        slot %= tensor_.shape.seq;
      }
      std::byte* const first = tensor_.address(batch, slot, task.kv_heads(call_).begin);
      const Index run = std::min(keys.count - done, tensor_.shape.seq - slot);
      for (Index i = 0; i < run; ++i) starts[done++] = first + i * step;
    }
  }

  const Call& call_;
  const Tensor& tensor_;
  std::byte** starts_;
  std::byte** starts_ahead_;
};

}  // namespace flashway::detail
