// The one place that reads K and V: their pages, strides and element type, and their packing.
#pragma once

#include <algorithm>
#include <cstring>

#include "flashway/cpu/schedule/plan.h"

namespace flashway::detail {

/// Adds `heads` rows of a tensor for each token, whose first lies at start_of(its number).
template <class Start>
void prefetch_rows(const Tensor& tensor, Index tokens, Index heads, const Start& start_of,
                   PrefetchQueue& to) {
  if (tensor.strides.dim != 1) return;
  const Index together = tensor.strides.heads == tensor.shape.dim ? heads : 1;
  const Index size = size_of(tensor.type);
  const Index bytes = together * tensor.shape.dim * size;
  for (Index head = 0; head < heads; head += together) {
    const Index skip = head * tensor.strides.heads * size;
    for (Index token = 0; token < tokens; ++token) to.add(start_of(token) + skip, bytes);
  }
}

/// Along which axes a pass sums over K or V.
struct Sums {
  bool over_channels = false;
  bool over_keys = false;
};

/// Reads K or V, a block at a time. What it returns is valid until its next read.
class KeyReader {
 public:
  KeyReader(const Plan& plan, Arena& arena, const Tensor& tensor, Sums sums)
      : call_(plan.call),
        simd_(plan.simd),
        tensor_(tensor),
        starts_(arena.take<std::byte*>(plan.key_block)),
        starts_ahead_(arena.take<std::byte*>(plan.key_block)) {
    const Index keys = plan.any_panels && plan.bytes == nullptr ? plan.key_block : 0;
    const Index dim = tensor.shape.dim;
    if (sums.over_channels) packed_.by_channels = arena.matrix(keys, simd_.cells(dim));
    if (sums.over_keys) packed_.by_rows = arena.matrix(simd_.cells(keys), dim);
    if (call_.cache != nullptr && plan.any_panels && slabs().of_keys)
      by_token_ = arena.panels(1, dim)[0];
    if (is_padded()) copy_ = arena.take<std::byte>(plan.key_block * plan.decode_heads, row_bytes());
  }

  /// For the products with queries along the lanes. `may_stay` allows the rows to be used where
  /// they lie, if they can be.
  Operand operand(const Task& task, const Tokens& keys, bool may_stay = false) const {
    if (call_.cache != nullptr) return copy_of_slab(task, keys);
    if (may_stay && !call_.paged() && tensor_.strides.dim == 1 &&
        simd_.takes_as_it_is(tensor_.type)) {
      std::byte* const first =
          tensor_.address(task.sequence.batch, keys.index, kv_heads(task).begin);
      const Matrix rows{reinterpret_cast<float*>(first), tensor_.strides.seq};
      return {rows, rows};
    }
    find(task, keys, starts_);
    return simd_.of(tensor_.type)
        .pack({starts_, keys.count, tensor_.shape.dim, tensor_.strides.dim}, packed_);
  }

  /// As floats, with zeros up to a multiple of `widest_vector`.
  void read(const Task& task, const Tokens& keys, Matrix to) const {
    find(task, keys, starts_);
    if (tensor_.shape.dim % widest_vector != 0) std::fill_n(to.data, keys.count * to.pitch, 0.0f);
    simd_.of(tensor_.type).read({starts_, keys.count, tensor_.shape.dim, tensor_.strides.dim}, to);
  }

  /// For the decode products. Rows that are not whole, adjacent vectors go through a padded copy.
  CacheRows cache_rows(const Task& task, const Tokens& keys) const {
    const Index size = size_of(tensor_.type);
    const Index heads = kv_heads(task).size();
    const Index width = tensor_.shape.dim;
    const Axes& strides = tensor_.strides;
    find(task, keys, starts_);
    if (!is_padded()) return {starts_, width, heads, strides.heads * size};

    const Index run = strides.dim == 1 ? width : 1;
    std::memset(copy_, 0, to_size(keys.count * heads * row_bytes()));
    for (Index key = 0; key < keys.count; ++key) {
      std::byte* const row = copy_ + key * heads * row_bytes();
      for (Index head = 0; head < heads; ++head) {
        for (Index c = 0; c < width; c += run) {
          std::memcpy(row + head * row_bytes() + c * size,
                      starts_[key] + (head * strides.heads + c * strides.dim) * size,
                      to_size(run * size));
        }
      }
      starts_[key] = row;
    }
    return {starts_, row_bytes() / size, heads, row_bytes()};
  }

  void prefetch(const Task& task, const Tokens& keys, PrefetchQueue& queue) const {
    if (call_.cache != nullptr) {
      if (keys.count > 0) queue.add(slab_of(task, keys), slabs().word_bytes());
      return;
    }
    find(task, keys, starts_ahead_);
    prefetch_rows(
        tensor_, keys.count, kv_heads(task).size(), [&](Index key) { return starts_ahead_[key]; },
        queue);
  }

  const DecodeRoutines& decode_routines(const Engine& engine) const {
    return (*engine.decode)[static_cast<std::size_t>(tensor_.type)];
  }

  /// Whether cache_rows() fills rows up with zeros.
  bool is_padded() const {
    return tensor_.strides.dim != 1 || tensor_.shape.dim % widest_vector != 0;
  }

  /// Of one head of one key, in whole vectors.
  Index row_bytes() const {
    return round_up(tensor_.shape.dim, widest_vector) * size_of(tensor_.type);
  }

 private:
  Range kv_heads(const Task& task) const {
    return {task.heads.begin / call_.group(), ceil_div(task.heads.end, call_.group())};
  }

  const SlabLayout& slabs() const {
    return &tensor_ == &call_.k ? call_.cache->keys : call_.cache->values;
  }

  std::byte* slab_of(const Task& task, const Tokens& keys) const {
    return slabs().slab(call_.cache->sequences[task.sequence.number].of_token(keys.index),
                        kv_heads(task).begin);
  }

  /// The first keys of a PagedCache's page. Its words are copied as floats, but for those of f16.
  Operand copy_of_slab(const Task& task, const Tokens& keys) const {
    const ElementType word = slabs().type == CacheType::f16 ? ElementType::f16 : ElementType::f32;
    std::byte* const slab = slab_of(task, keys);
    const auto copy = [&](Index first, Index rows, Index width, Matrix to) {
      for (Index row = 0; row < rows; ++row)
        starts_[row] = slab + (first + row) * width * size_of(word);
      simd_.of(word).read({starts_, rows, width, 1}, to.from(first));
    };
    if (slabs().of_keys) {
      const Index cells = simd_.cells(tensor_.shape.dim);
      for (Index cell = 0; cell < cells; cell += keys.count)
        copy(cell, std::min(keys.count, cells - cell), page_tokens, by_token_);
      simd_.transpose(by_token_, cells, keys.count, packed_.by_channels);
      return packed_;
    }
    copy(0, simd_.cells(keys.count), slabs().width(), packed_.by_rows);
    // The other half of the last pair may be what a roll-back left, which a weight of 0 does not
    // hide.
    for (Index c = 0; keys.count % simd_.per_cell != 0 && c < slabs().width(); ++c) {
      store_float(0, reinterpret_cast<bf16*>(packed_.by_rows.row(keys.count / 2) + c) + 1);
    }
    return packed_;
  }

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
      std::byte* const first = tensor_.address(batch, slot, kv_heads(task).begin);
      const Index run = std::min(keys.count - done, tensor_.shape.seq - slot);
      for (Index i = 0; i < run; ++i) starts[done++] = first + i * step;
    }
  }

  const Call& call_;
  const Routines& simd_;
  const Tensor& tensor_;
  std::byte** starts_;
  std::byte** starts_ahead_;
  Operand packed_{};
  Matrix by_token_{};  ///< A slab of keys, before it is transposed.
  std::byte* copy_ = nullptr;
};

}  // namespace flashway::detail
