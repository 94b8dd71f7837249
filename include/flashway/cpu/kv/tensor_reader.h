// Finds the rows of K or V in a caller's tensor, through its strides and its page table if any.
#pragma once

#include <algorithm>
#include <span>

#include "flashway/cpu/schedule/plan.h"

namespace flashway::detail {

/// Queues `heads` rows of a tensor for each token of some runs. A run has `tokens` adjacent tokens,
/// and starts at one of `firsts`.
inline void prefetch_rows(const Tensor& tensor, std::span<std::byte* const> firsts, Index tokens,
                          Index heads, PrefetchQueue& to) {
  if (tensor.strides.dim != 1) return;
  const Index row_bytes = format_of(tensor.type).bytes_for(tensor.shape.dim);
  const Index head_bytes = tensor.strides.heads * size_of(tensor.type);
  const Index token_bytes = tensor.strides.seq * size_of(tensor.type);
  const Index together = head_bytes == row_bytes ? heads : 1;
  PrefetchQueue queue = to;  // A local copy, which the stores cannot alias.
  for (Index head = 0; head < heads; head += together) {
    for (const std::byte* const first : firsts) {
      queue.add(first + head * head_bytes, together * row_bytes, tokens, token_bytes);
    }
  }
  to = queue;
}

inline void prefetch_rows(const Tensor& tensor, Index batch, const Tokens& tokens, Range heads,
                          PrefetchQueue& to) {
  if (tokens.count == 0 || !tensor.given()) return;
  std::byte* const first = tensor.address(batch, tokens.index, heads.begin);
  prefetch_rows(tensor, {&first, 1}, tokens.count, heads.size(), to);
}

class TensorReader {
 public:
  /// `widen` is null unless the tensor is in a block format.
  TensorReader(const Plan& plan, Arena& arena, const Tensor& tensor, WidenBlocks widen)
      : call_(plan.call),
        tensor_(tensor),
        widen_blocks_(widen),
        starts_(arena.take<std::byte*>(plan.key_block)),
        starts_ahead_(arena.take<std::byte*>(plan.key_block)),
        widened_(
            arena.matrix(has_blocks() && plan.any_panels ? plan.key_block : 0, tensor.shape.dim)) {}

  const Tensor& tensor() const { return tensor_; }
  bool has_blocks() const { return widen_blocks_ != nullptr; }
  void widen_blocks(const Rows& from, Matrix to) const { widen_blocks_(from, to); }

  /// A row of the task's first KV head for each key, where it lies. What this and the next
  /// function return is valid until either is called again.
  Rows stored_rows(const Task& task, const Tokens& keys) const {
    find(task, keys, starts_);
    return {starts_, keys.count, tensor_.shape.dim, tensor_.strides.dim};
  }

  /// The same rows for a task of panels, as plain numbers of row_type().
  Rows rows(const Task& task, const Tokens& keys) const {
    const Rows found = stored_rows(task, keys);
    if (!has_blocks()) return found;
    widen_blocks(found, widened_);
    for (Index key = 0; key < keys.count; ++key) {
      starts_[key] = reinterpret_cast<std::byte*>(widened_.row(key));
    }
    return found;
  }

  ElementType row_type() const { return has_blocks() ? ElementType::f32 : tensor_.type; }

  void prefetch(const Task& task, const Tokens& keys, PrefetchQueue& queue) const {
    const Range heads = task.kv_heads(call_);
    if (!call_.paged() && task.gathered == nullptr)
      return prefetch_rows(tensor_, task.sequence.batch, keys, heads, queue);
    find(task, keys, starts_ahead_);
    prefetch_rows(tensor_, {starts_ahead_, to_size(keys.count)}, 1, heads.size(), queue);
  }

 private:
  /// Where each key's row of the task's first KV head starts.
  void find(const Task& task, const Tokens& keys, std::byte** starts) const {
    if (keys.count == 0) return;
    const Index step = tensor_.strides.seq * size_of(tensor_.type);
    const Index head = task.kv_heads(call_).begin;
    std::byte** const end = starts + keys.count;
    if (!call_.paged()) {
      std::byte* const first = tensor_.address(task.sequence.batch, 0, head);
      for (Index key = keys.index; starts != end; ++key)
        *starts++ = first + task.key_index(key) * step;
      return;
    }
    if (task.gathered != nullptr) {
      for (Index key = keys.index; starts != end; ++key) {
        const Index slot = page_slot(call_, task.sequence, task.key_index(key));
        const Index page = page_at(call_, task.sequence, slot / tensor_.shape.seq);
        *starts++ =
            tensor_.address(is_page(call_, page) ? page : 0, slot % tensor_.shape.seq, head);
      }
      return;
    }

    // A page may be a single token, so the loops have no division and read only local copies.
    const Index page_size = tensor_.shape.seq;
    const Index pages = tensor_.shape.batch;
    const Index page_step = tensor_.strides.batch * size_of(tensor_.type);
    std::byte* const first_page = tensor_.address(0, 0, head);
    const Index first = page_slot(call_, task.sequence, keys.index);
    const Index first_entry = page_entry(call_, task.sequence, first / page_size);
    with_typed_ints(Access::state(call_.page_table), [=](auto table) {
      // No query sees the keys of an entry that names no page, so any rows will do.
      const auto page_of = [&](Index entry) {
        const Index named = table[entry];
        return first_page + (named >= 0 && named < pages ? named : 0) * page_step;
      };
      std::byte** next = starts;
      Index entry = first_entry;
      while (page_size == 1 && next != end) *next++ = page_of(entry++);
      for (Index slot = first % page_size; next != end; slot = 0) {
        std::byte* const page = page_of(entry++);
        for (; slot < page_size && next != end; ++slot) *next++ = page + slot * step;
      }
    });
  }

  const Call& call_;
  const Tensor& tensor_;
  WidenBlocks widen_blocks_;
  std::byte** starts_;
  std::byte** starts_ahead_;
  Matrix widened_;
};

}  // namespace flashway::detail
