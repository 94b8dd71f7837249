// Test tensors with random layouts, in memory that faults or shows it if a call strays outside.
#pragma once

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <array>
#include <cstring>
#include <new>
#include <vector>

#include "flashway/view.h"
#include "support/choices.h"

namespace flashway::test {

/// Bytes that end at an inaccessible page, or start right after one.
class GuardedMemory {
 public:
  GuardedMemory(std::size_t size, bool at_end) : size_(size) {
    constexpr std::size_t page = 65536;  // A multiple of every system's.
    const std::size_t usable = (size + page) / page * page;
    mapped_size_ = usable + 2 * page;
#ifdef _WIN32
    mapped_ = VirtualAlloc(nullptr, mapped_size_, MEM_RESERVE, PAGE_NOACCESS);
    data_ = static_cast<std::byte*>(mapped_) + page;
    if (!mapped_ || !VirtualAlloc(data_, usable, MEM_COMMIT, PAGE_READWRITE))
      throw std::bad_alloc();
#else
    mapped_ = mmap(nullptr, mapped_size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped_ == MAP_FAILED) throw std::bad_alloc();
    data_ = static_cast<std::byte*>(mapped_) + page;
    if (mprotect(data_, usable, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
#endif
    if (at_end) data_ += usable - size;
  }
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
#ifdef _WIN32
  ~GuardedMemory() { VirtualFree(mapped_, 0, MEM_RELEASE); }
#else
  ~GuardedMemory() { munmap(mapped_, mapped_size_); }
#endif

  std::span<std::byte> bytes() const { return {data_, size_}; }

 private:
  std::size_t size_;
  std::size_t mapped_size_;
  void* mapped_;
  std::byte* data_;
};

using Four = std::array<Index, 4>;

/// Axes in any order, with gaps and reversals. It starts with all bits set, which is a NaN.
template <class T>
class StridedTensor {
 public:
  StridedTensor(Choices& choices, const Four& sizes)
      : sizes_(sizes), memory_(lay_out(choices), choices.one_in(2)) {
    poison();
  }

  T* data() const { return reinterpret_cast<T*>(memory_.bytes().data()) + origin_; }
  const Four& sizes() const { return sizes_; }
  View<T> view() const { return {data(), as<Axes>(sizes_), as<Axes>(strides_)}; }
  PairView<T> pairs() const { return {data(), as<PairAxes>(sizes_), as<PairAxes>(strides_)}; }
  std::span<const std::byte> bytes() const { return memory_.bytes(); }

  T& operator[](const Four& at) const {
    return data()[at[0] * strides_[0] + at[1] * strides_[1] + at[2] * strides_[2] +
                  at[3] * strides_[3]];
  }

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (Four at{}; at[0] < sizes_[0]; ++at[0]) {
      for (at[1] = 0; at[1] < sizes_[1]; ++at[1]) {
        for (at[2] = 0; at[2] < sizes_[2]; ++at[2]) {
          for (at[3] = 0; at[3] < sizes_[3]; ++at[3]) visit(at, (*this)[at]);
        }
      }
    }
  }

  void poison() const { std::ranges::fill(memory_.bytes(), poison_byte); }

  bool untouched() const { return is_poison(bytes()); }

  bool gaps_untouched() const {
    std::vector<std::byte> copy(bytes().begin(), bytes().end());
    for_each([&](const Four& /*at*/, T& element) {
      std::fill_n(copy.begin() + (reinterpret_cast<std::byte*>(&element) - bytes().data()),
                  sizeof(T), poison_byte);
    });
    return is_poison(copy);
  }

 private:
  static constexpr std::byte poison_byte{0xff};

  static bool is_poison(std::span<const std::byte> bytes) {
    return std::ranges::all_of(bytes, [](std::byte each) { return each == poison_byte; });
  }

  template <class Shape>
  static Shape as(const Four& four) {
    return {four[0], four[1], four[2], four[3]};
  }

  /// Sets the strides, and returns the bytes from the lowest element to the end of the highest.
  std::size_t lay_out(Choices& choices) {
    std::array<std::size_t, 4> innermost_first{3, 2, 1, 0};
    if (choices.one_in(2)) std::swap(innermost_first[1], innermost_first[2]);
    const bool unusual = choices.one_in(4);
    if (unusual) {
      std::swap(innermost_first[0], innermost_first[detail::to_size(choices.between(0, 3))]);
    }
    Index step = 1;
    Index last = 0;
    for (const std::size_t axis : innermost_first) {
      if (unusual && choices.one_in(3)) step += choices.between(1, 2);
      const Index reach = step * std::max<Index>(0, sizes_[axis] - 1);
      const bool reversed = unusual && choices.one_in(3);
      strides_[axis] = reversed ? -step : step;
      origin_ += reversed ? reach : 0;
      last += reach;
      step = last + 1;
    }
    return detail::to_size(last + 1) * sizeof(T);
  }

  Four sizes_;
  Four strides_{};
  Index origin_ = 0;
  GuardedMemory memory_;
};

}  // namespace flashway::test
