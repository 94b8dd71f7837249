// Memory that is needed soon. The matmuls fetch a few lines of it between their multiply-adds, so
// that it arrives while they compute.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "flashway/index.h"

namespace flashway::detail {

class PrefetchQueue {
 public:
  /// Integers, because a prefetch may pass a tensor's end, where a pointer may not point.
  struct Region {
    std::uintptr_t begin;
    std::uintptr_t end;
  };

  PrefetchQueue(Region* storage, Index capacity, Index pace)
      : regions_(storage), capacity_(capacity), pace_(pace) {}

  void clear() { *this = {regions_, capacity_, pace_}; }
  bool empty() const { return current_.begin >= current_.end && next_ == count_; }

  /// A full queue drops the request.
  void add(const void* start, Index bytes) {
    const auto begin = reinterpret_cast<std::uintptr_t>(start);
    const std::uintptr_t end = begin + to_size(bytes);
    if (count_ > next_ && regions_[count_ - 1].end == begin) {
      regions_[count_ - 1].end = end;
    } else if (count_ < capacity_) {
      regions_[count_++] = {begin / line * line, end};
    }
  }

  /// Requests a line of each memory page at once, so that their address translations overlap.
  void touch_pages() const {
    for (const Region* region = regions_ + next_; region != regions_ + count_; ++region) {
      for (std::uintptr_t at = region->begin; at < region->end; at += page) fetch(at);
    }
  }

  /// Requests exactly this many lines, if any are left, whether or not the region ends before.
  template <int Lines>
  [[gnu::always_inline]] void step() {
    if (!find_region()) return;
#pragma GCC unroll 4
    for (int i = 0; i < Lines; ++i, current_.begin += line) fetch(current_.begin);
  }

  /// Requests up to `pace` lines of one region.
  [[gnu::always_inline]] void burst() {
    if (!find_region()) return;
    const std::uintptr_t end = std::min(current_.end, current_.begin + to_size(pace_) * line);
    for (std::uintptr_t at = std::exchange(current_.begin, end); at < end; at += line) fetch(at);
  }

 private:
  /// Into the second-level cache: the lines would crowd the first.
  [[gnu::always_inline]] static void fetch(std::uintptr_t address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }

  [[gnu::always_inline]] bool find_region() {
    if (current_.begin < current_.end) return true;
    if (next_ == count_) return false;
    current_ = regions_[next_++];
    return true;
  }

  static constexpr std::uintptr_t line = 64;
  static constexpr std::uintptr_t page = 4096;

  Region* regions_ = nullptr;
  Index capacity_ = 0;
  Index pace_ = 0;
  Index count_ = 0;
  Index next_ = 0;
  Region current_{};
};

}  // namespace flashway::detail
