// Gives the decode kernels rows of whole, adjacent vectors: in place, or else through a padded
// copy.
#pragma once

#include <cstring>

#include "flashway/cpu/kv/tensor_reader.h"

namespace flashway::detail {

/// The keys or values of a decode tile. Its lanes are `heads` groups of equal size.
struct CacheRows {
  std::byte* const* starts;  ///< For each key, the first KV head's row.
  Index width;               ///< Adjacent elements in a row: a multiple of `widest_vector`.
  Index heads;
  Index head_bytes;
};

class WholeVectorReader {
 public:
  WholeVectorReader(const Plan& plan, Arena& arena, const TensorReader& reader)
      : call_(plan.call),
        reader_(reader),
        tensor_(reader.tensor()),
        starts_(arena.take<std::byte*>(is_padded() ? plan.key_block : 0)),
        copy_(arena.take<std::byte>(is_padded() ? plan.key_block * plan.decode_heads : 0,
                                    row_bytes())) {}

  /// Whether read() copies the rows, and fills them up with zeros.
  bool is_padded() const {
    return tensor_.strides.dim != 1 || tensor_.shape.dim % widest_vector != 0;
  }

  /// The size of one head of one key, in whole vectors.
  Index row_bytes() const {
    return format_of(tensor_.type).bytes_for(round_up(tensor_.shape.dim, widest_vector));
  }

  /// The result is valid until the next call.
  CacheRows read(const Task& task, const Tokens& keys) const {
    const Index size = size_of(tensor_.type);
    const Index heads = task.kv_heads(call_).size();
    const Axes& strides = tensor_.strides;
    const Rows rows = reader_.rows(task, keys);
    if (!is_padded()) return {rows.starts, rows.width, heads, strides.heads * size};

    const Index bytes = row_bytes();
    const Index run = strides.dim == 1 ? rows.width : 1;
    std::memset(copy_, 0, to_size(keys.count * heads * bytes));
    for (Index key = 0; key < keys.count; ++key) {
      starts_[key] = copy_ + key * heads * bytes;
      for (Index head = 0; head < heads; ++head) {
        for (Index c = 0; c < rows.width; c += run) {
          std::memcpy(starts_[key] + head * bytes + c * size,
                      rows.starts[key] + (head * strides.heads + c * strides.dim) * size,
                      to_size(run * size));
        }
      }
    }
    return {starts_, round_up(rows.width, widest_vector), heads, bytes};
  }

 private:
  const Call& call_;
  const TensorReader& reader_;
  const Tensor& tensor_;
  std::byte** starts_;
  std::byte* copy_;
};

}  // namespace flashway::detail
