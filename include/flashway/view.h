// Borrowed, strided views of four-axis tensors.
#pragma once

#include <ostream>
#include <type_traits>

#include "flashway/detail/convert.h"
#include "flashway/index.h"

namespace flashway {

/// The sizes, or the strides in elements, of a tensor of tokens.
struct Axes {
  Index batch = 0;
  Index seq = 0;
  Index heads = 0;
  Index dim = 0;

  friend bool operator==(const Axes&, const Axes&) = default;
  friend std::ostream& operator<<(std::ostream& stream, const Axes& axes) {
    return stream << "[batch " << axes.batch << ", seq " << axes.seq << ", heads " << axes.heads
                  << ", dim " << axes.dim << "]";
  }
};

/// The sizes, or the strides in elements, of a tensor with a value for each query and key.
struct PairAxes {
  Index batch = 0;
  Index heads = 0;
  Index queries = 0;
  Index keys = 0;

  friend bool operator==(const PairAxes&, const PairAxes&) = default;
  friend std::ostream& operator<<(std::ostream& stream, const PairAxes& axes) {
    return stream << "[batch " << axes.batch << ", heads " << axes.heads << ", queries "
                  << axes.queries << ", keys " << axes.keys << "]";
  }
};

/// A tensor of tokens with any strides, negative ones too. It does not own its memory. In a block
/// format the strides count blocks, and the head size still counts numbers.
template <class T>
class View {
 public:
  /// No tensor.
  View() = default;

  /// `data` is the element at index 0 of every axis.
  template <detail::ViewableAs<T> Stored>
  View(Stored* data, const Axes& shape, const Axes& strides)
      : data_(reinterpret_cast<T*>(data)), shape_(shape), strides_(strides) {}

  /// A writable view converts to a read-only one.
  template <class Writable>
    requires std::same_as<const Writable, T>
  View(const View<Writable>& other) : View(other.data(), other.shape(), other.strides()) {}

  T* data() const { return data_; }
  const Axes& shape() const { return shape_; }
  const Axes& strides() const { return strides_; }

  /// The address of one element, or of its block, unchecked.
  T* address(Index batch, Index token, Index head, Index channel = 0) const {
    return data_ + (batch * strides_.batch + token * strides_.seq + head * strides_.heads +
                    channel / detail::numbers_in<T> * strides_.dim);
  }

  /// `count` batch rows, tokens, heads or channels from `first` on. Throws if out of range.
  View slice_batch(Index first, Index count) const {
    return slice(&Axes::batch, "batch", first, count);
  }
  View slice_seq(Index first, Index count) const { return slice(&Axes::seq, "seq", first, count); }
  View slice_heads(Index first, Index count) const {
    return slice(&Axes::heads, "heads", first, count);
  }
  View slice_dim(Index first, Index count) const { return slice(&Axes::dim, "dim", first, count); }

 private:
  View slice(Index Axes::* axis, const char* name, Index first, Index count) const {
    detail::require(
        first >= 0 && count >= 0 && first <= shape_.*axis && count <= shape_.*axis - first,
        "slice_", name, "(", first, ", ", count, ") is outside the view ", shape_);
    const Index unit = axis == &Axes::dim ? detail::numbers_in<T> : 1;
    detail::require(first % unit == 0, "slice_dim starts at ", first, ", inside a block of ", unit);
    View part = *this;
    part.shape_.*axis = count;
    if (data_ != nullptr && count > 0) part.data_ += first / unit * strides_.*axis;
    return part;
  }

  T* data_ = nullptr;
  Axes shape_;
  Axes strides_;
};

/// A bias, its gradient or a dense mask. An axis of size 1 broadcasts. It does not own its memory.
template <class T>
class PairView {
 public:
  /// No tensor.
  PairView() = default;

  /// `data` is the element at index 0 of every axis.
  template <detail::ViewableAs<T> Stored>
  PairView(Stored* data, const PairAxes& shape, const PairAxes& strides)
      : data_(reinterpret_cast<T*>(data)), shape_(shape), strides_(strides) {}

  /// A writable view converts to a read-only one.
  template <class Writable>
    requires std::same_as<const Writable, T>
  PairView(const PairView<Writable>& other)
      : PairView(other.data(), other.shape(), other.strides()) {}

  T* data() const { return data_; }
  const PairAxes& shape() const { return shape_; }
  const PairAxes& strides() const { return strides_; }

  /// The address of one element, unchecked. An index along an axis of size 1 counts as 0.
  T* address(Index batch, Index head, Index query, Index key) const {
    const auto step = [](Index index, Index size, Index stride) {
      return size == 1 ? 0 : index * stride;
    };
    return data_ +
           (step(batch, shape_.batch, strides_.batch) + step(head, shape_.heads, strides_.heads) +
            step(query, shape_.queries, strides_.queries) + step(key, shape_.keys, strides_.keys));
  }

 private:
  T* data_ = nullptr;
  PairAxes shape_;
  PairAxes strides_;
};

namespace detail {

/// The element type of a view of `Stored`: `As` if the caller names one, with Stored's const.
template <class As, class Stored>
using Viewed = std::conditional_t<std::is_void_v<As>, typename SameBits<Stored>::type,
                                  std::conditional_t<std::is_const_v<Stored>, const As, As>>;

}  // namespace detail

/// A contiguous [batch, seq, heads, dim] tensor. For raw `uint16_t`, name the type: `bshd<bf16>`.
template <class As = void, class Stored>
View<detail::Viewed<As, Stored>> bshd(Stored* data, Index batch, Index seq, Index heads,
                                      Index dim) {
  const Index head = dim / detail::numbers_in<Stored>;
  const Index row = detail::checked_product({head, heads, seq}, "the size of a bshd view");
  return {data, {batch, seq, heads, dim}, {row, heads * head, head, 1}};
}

/// A contiguous [batch, heads, seq, dim] tensor.
template <class As = void, class Stored>
View<detail::Viewed<As, Stored>> bhsd(Stored* data, Index batch, Index heads, Index seq,
                                      Index dim) {
  const Index token = dim / detail::numbers_in<Stored>;
  const Index row = detail::checked_product({token, seq, heads}, "the size of a bhsd view");
  return {data, {batch, seq, heads, dim}, {row, token, seq * token, 1}};
}

/// A contiguous [batch, heads, queries, keys] tensor.
template <class As = void, class Stored>
PairView<detail::Viewed<As, Stored>> bhqk(Stored* data, Index batch, Index heads, Index queries,
                                          Index keys) {
  const Index row = detail::checked_product({keys, queries, heads}, "the size of a bhqk view");
  return {data, {batch, heads, queries, keys}, {row, queries * keys, keys, 1}};
}

}  // namespace flashway
