// Borrowed lists. Unlike std::span, they refuse a temporary container at compile time.
#pragma once

#include <concepts>
#include <cstdint>
#include <cstring>
#include <ranges>
#include <type_traits>

#include "flashway/index.h"

namespace flashway {
namespace detail {

/// A contiguous range whose elements outlive the expression that names it.
template <class R>
concept Borrowable = std::ranges::contiguous_range<R> && std::ranges::sized_range<R> &&
                     std::ranges::borrowed_range<R>;

template <class R>
using RangeElement = std::remove_reference_t<std::ranges::range_reference_t<R>>;

template <class T>
concept WideInteger = std::integral<T> && (sizeof(T) == 4 || sizeof(T) == 8);

template <class R>
concept BorrowableInts = Borrowable<R> && WideInteger<RangeElement<R>>;

struct IntsState {
  const void* data = nullptr;
  Index size = 0;
  std::uint8_t element_bytes = 0;  ///< 0 if no list was given, not even an empty one.
  bool is_signed = true;
};

/// The memory may hold another integer type of the same size.
template <class T>
struct TypedInts {
  const void* data;

  Index operator[](Index index) const {
    T value;
    std::memcpy(&value, static_cast<const T*>(data) + index, sizeof value);
    return value;
  }
};

/// Calls visit(TypedInts), so that a loop over a long list asks for its type once.
template <class Visit>
auto with_typed_ints(const IntsState& list, const Visit& visit) {
  if (list.element_bytes == 8) return visit(TypedInts<std::int64_t>{list.data});
  if (list.is_signed) return visit(TypedInts<std::int32_t>{list.data});
  return visit(TypedInts<std::uint32_t>{list.data});
}

}  // namespace detail

/// A borrowed list of `T`, made from a vector, an array or a std::span.
template <class T>
class Span {
 public:
  Span() = default;
  Span(T* data, Index size) : data_(data), size_(size) {}

  template <detail::Borrowable R>
    requires std::convertible_to<detail::RangeElement<R>*, T*>
  Span(R&& range) : Span(std::ranges::data(range), std::ranges::ssize(range)) {}

  T* data() const { return data_; }
  Index size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  T& operator[](Index index) const { return data_[index]; }

 private:
  T* data_ = nullptr;
  Index size_ = 0;
};

}  // namespace flashway

template <class T>
inline constexpr bool std::ranges::enable_borrowed_range<flashway::Span<T>> = true;

namespace flashway {

/// A borrowed list of 32- or 64-bit integers: ids, lengths, offsets or a page table.
class Ints {
 public:
  Ints() = default;

  template <detail::WideInteger T>
  Ints(const T* data, Index size) : state_{data, size, sizeof(T), std::is_signed_v<T>} {
    detail::require(size == 0 || (size > 0 && data != nullptr), "a list of ", size,
                    " integers needs a size from 0 up and a pointer that is not null");
  }

  template <detail::BorrowableInts R>
  Ints(R&& range) : Ints(std::ranges::data(range), std::ranges::ssize(range)) {}

  Index size() const { return state_.size; }
  bool empty() const { return state_.size == 0; }

  Index operator[](Index index) const {
    return detail::with_typed_ints(state_, [&](auto values) { return values[index]; });
  }

 private:
  friend detail::Access;
  detail::IntsState state_;
};

/// One integer for all batch rows, or a borrowed list with one for each.
class PerRow {
 public:
  constexpr PerRow(Index value = 0) : state_{.value = value} {}
  PerRow(Ints values) : state_{.values = values, .listed = true} {}

  /// A bool or a real would be read as another number.
  template <class T>
    requires std::same_as<T, bool> || std::floating_point<T>
  PerRow(T) = delete;

  template <detail::BorrowableInts R>
  PerRow(R&& range) : PerRow(Ints(range)) {}

  Index operator[](Index row) const { return state_.listed ? state_.values[row] : state_.value; }

 private:
  friend detail::Access;
  struct State {
    Index value = 0;
    Ints values{};
    bool listed = false;
  };
  State state_;
};

namespace detail {

/// Throws unless there is a value from `lowest` to `highest` for each of `rows` rows.
inline void check_values(const char* name, const PerRow& values, Index rows, Index lowest,
                         Index highest) {
  const auto& state = Access::state(values);
  require(!state.listed || state.values.size() == rows, name, " has ", state.values.size(),
          " entries; expected ", rows, ", one for each sequence");
  for (Index row = 0; row < (state.listed ? rows : 1); ++row) {
    require(values[row] >= 0 || Access::state(state.values).is_signed, name, " is ",
            static_cast<std::uint64_t>(values[row]), "; expected at most ", highest);
    require(lowest <= values[row] && values[row] <= highest, name, " is ", values[row],
            "; expected ", lowest, " to ", highest);
  }
}

}  // namespace detail
}  // namespace flashway
