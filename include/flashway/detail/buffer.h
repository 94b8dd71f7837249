// Memory that starts on a cache line, so that no vector straddles two.
#pragma once

#include <cstddef>
#include <memory>

#include "flashway/index.h"

namespace flashway::detail {

inline constexpr Index cache_line = 64;

struct alignas(cache_line) CacheLine {
  std::byte bytes[cache_line];
};

constexpr std::size_t lines_for(Index bytes) { return to_size(ceil_div(bytes, cache_line)); }

/// Uninitialised, and only grows. Growing drops the contents.
class Buffer {
 public:
  std::byte* reserve(Index bytes) {
    if (bytes > size_) {
      lines_.reset();  // First, so that old and new are never held together.
      size_ = 0;
      lines_ = std::make_unique_for_overwrite<CacheLine[]>(lines_for(bytes));
      size_ = bytes;
    }
    return reinterpret_cast<std::byte*>(lines_.get());
  }

  Index size() const { return size_; }

 private:
  std::unique_ptr<CacheLine[]> lines_;
  Index size_ = 0;
};

}  // namespace flashway::detail
