// Gives the decode kernels rows of whole, adjacent vectors: in place, or else through a copy.
#pragma once

#include <algorithm>
#include <cstring>

#include "flashway/cpu/kv/tensor_reader.h"

namespace flashway::detail {

/// The keys or values of a decode tile. Its lanes are `heads` groups of equal size.
struct CacheRows {
  std::byte* const* starts;  ///< For each key, the first KV head's row.
  Index width;               ///< Adjacent numbers in a row: a multiple of `widest_vector`.
  Index heads;
  Index head_bytes;
};

/// The type in which the decode kernels get a tensor of T. The rarer block formats are widened a
/// tile at a time, and so need no such kernels of their own.
template <class T>
using DecodedAs =
    std::conditional_t<Element<T> || std::same_as<T, q8_0> || std::same_as<T, q4_0>, T, float>;

class WholeVectorReader {
 public:
  WholeVectorReader(const Plan& plan, Arena& arena, const TensorReader& reader)
      : call_(plan.call),
        reader_(reader),
        tensor_(reader.tensor()),
        type_(visit_stored(tensor_.type, []<class T>(T) { return element_type<DecodedAs<T>>; })),
        starts_(arena.take<std::byte*>(copies() ? plan.key_block : 0)),
        copy_(arena.take<std::byte>(copies() ? plan.key_block * plan.decode_heads : 0,
                                    row_bytes())) {}

  /// Whether read() copies the rows, and fills them up with zeros.
  bool is_padded() const {
    return tensor_.strides.dim != 1 || tensor_.shape.dim % widest_vector != 0;
  }

  /// The size of one head of one key as read() gives it.
  Index row_bytes() const {
    return format_of(type_).bytes_for(round_up(tensor_.shape.dim, widest_vector));
  }

  /// The result is valid until the next call.
  CacheRows read(const Task& task, const Tokens& keys) const {
    const Index heads = task.kv_heads(call_).size();
    const Index head_bytes = tensor_.strides.heads * size_of(tensor_.type);
    const Rows rows = reader_.stored_rows(task, keys);
    const CacheRows stored{rows.starts, rows.width, heads, head_bytes};
    if (!copies()) return stored;

    is_padded() ? pad(stored, keys.count) : widen(stored, keys.count);
    for (Index key = 0; key < keys.count; ++key) starts_[key] = copy_ + key * heads * row_bytes();
    return {starts_, round_up(rows.width, widest_vector), heads, row_bytes()};
  }

 private:
  bool copies() const { return is_padded() || type_ != tensor_.type; }

  void pad(const CacheRows& rows, Index keys) const {
    const Index size = size_of(type_);
    const Index stride = tensor_.strides.dim;
    const Index run = stride == 1 ? rows.width : 1;
    const Index bytes = row_bytes();
    std::memset(copy_, 0, to_size(keys * rows.heads * bytes));
    std::byte* target = copy_;
    for (Index key = 0; key < keys; ++key) {
      for (Index head = 0; head < rows.heads; ++head, target += bytes) {
        const std::byte* const source = rows.starts[key] + head * rows.head_bytes;
        for (Index c = 0; c < rows.width; c += run) {
          std::memcpy(target + c * size, source + c * stride * size, to_size(run * size));
        }
      }
    }
  }

  void widen(const CacheRows& rows, Index keys) const {
    for (Index head = 0; head < rows.heads; ++head) {
      std::transform(rows.starts, rows.starts + keys, starts_,
                     [&](std::byte* start) { return start + head * rows.head_bytes; });
      reader_.widen_blocks(
          {starts_, keys, rows.width, 1},
          {reinterpret_cast<float*>(copy_) + head * rows.width, rows.heads * rows.width});
    }
  }

  const Call& call_;
  const TensorReader& reader_;
  const Tensor& tensor_;
  ElementType type_;
  std::byte** starts_;
  std::byte* copy_;
};

}  // namespace flashway::detail
