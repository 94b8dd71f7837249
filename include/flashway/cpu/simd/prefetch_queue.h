// Memory that is needed soon. The matmuls fetch a few lines of it between their multiply-adds, so
// that it arrives while they compute.
#pragma once

#include <algorithm>
#include <cstdint>

#include "flashway/index.h"

namespace flashway::detail {

class PrefetchQueue {
 public:
  /// Evenly spaced rows. The addresses are integers, because a prefetch may pass a tensor's end,
  /// where a pointer may not point.
  struct Region {
    std::uintptr_t begin;  ///< Of the first row that is left.
    std::uintptr_t bytes;
    std::uintptr_t pitch;
    Index rows;
  };

  PrefetchQueue(Region* storage, Index capacity, Index pace)
      : regions_(storage), capacity_(capacity), pace_(pace) {}

  void clear() {
    count_ = next_ = bytes_ = 0;
    at_ = end_;
  }

  bool empty() const { return at_ >= end_ && next_ == count_; }

  /// A full queue drops the request.
  void add(const void* start, Index bytes, Index rows = 1, Index pitch = 0) {
    const auto begin = reinterpret_cast<std::uintptr_t>(start);
    bytes_ += rows * bytes;
    if (rows > 1 && pitch != bytes) {
      return push({begin, to_size(bytes), static_cast<std::uintptr_t>(pitch), rows});
    }
    Region* const last = count_ > next_ ? regions_ + count_ - 1 : nullptr;
    if (last != nullptr && last->begin + last->bytes == begin && last->rows == 1) {
      last->bytes += to_size(rows * bytes);
    } else {
      push({begin, to_size(rows * bytes), 0, 1});
    }
  }

  /// How often burst() has ever been called.
  Index bursts() const { return bursts_; }

  /// Sets the pace, within bounds, at which all has arrived a little before this many bursts.
  void spread_over(Index bursts, Index least_pace, Index most_pace) {
    pace_ = std::clamp(ceil_div(bytes_ + bytes_ / 4, Index{line} * std::max<Index>(1, bursts)),
                       least_pace, most_pace);
  }

  /// Requests a line of each memory page at once, so that their address translations overlap.
  void touch_pages() const {
    for (const Region* region = regions_ + next_; region != regions_ + count_; ++region) {
      for (std::uintptr_t row = 0; row < to_size(region->rows); ++row) {
        for (std::uintptr_t byte = 0; byte < region->bytes; byte += page) {
          fetch(region->begin + row * region->pitch + byte);
        }
      }
    }
  }

  /// Requests exactly this many lines, if any are left, whether or not the row ends before.
  template <int Lines>
  [[gnu::always_inline]] void step() {
    if (at_ >= end_ && !begin_row()) return;
#pragma GCC unroll 4
    for (int i = 0; i < Lines; ++i, at_ += line) fetch(at_);
  }

  /// Requests about `pace` lines.
  void burst() {
    ++bursts_;
    if (!empty()) request_pace();
  }

 private:
  /// Not inlined, as each GEMM of each instruction set would have several copies.
  [[gnu::noinline]] void request_pace() {
    PrefetchQueue local = *this;  // The stores to the regions cannot alias a copy.
    for (Index lines = 0; lines < pace_; lines += 2) local.step<2>();
    *this = local;
  }

  void push(const Region& region) {
    if (count_ < capacity_) regions_[count_++] = region;
  }

  /// Into the second-level cache: the lines would crowd the first.
  [[gnu::always_inline]] static void fetch(std::uintptr_t address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }

  [[gnu::always_inline]] bool begin_row() {
    if (next_ == count_) return false;
    Region& region = regions_[next_];
    at_ = region.begin / line * line;
    end_ = region.begin + region.bytes;
    if (region.rows == 1) {
      ++next_;
    } else {
      region.begin += region.pitch;
      --region.rows;
    }
    return true;
  }

  static constexpr std::uintptr_t line = 64;
  static constexpr std::uintptr_t page = 4096;

  Region* regions_ = nullptr;
  Index capacity_ = 0;
  Index pace_ = 0;
  Index count_ = 0;
  Index next_ = 0;
  Index bytes_ = 0;
  Index bursts_ = 0;
  std::uintptr_t at_ = 0;  ///< What is left of the row at hand.
  std::uintptr_t end_ = 0;
};

}  // namespace flashway::detail
