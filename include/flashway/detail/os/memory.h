// What flashway asks the system about memory.
#pragma once

#include <cstddef>
#include <memory>

#include "flashway/index.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace flashway::detail {

/// A hint for memory that is streamed through, which then takes fewer address translations.
inline void ask_for_huge_pages([[maybe_unused]] std::byte* start, [[maybe_unused]] Index bytes) {
#ifdef __linux__
  constexpr std::size_t huge = std::size_t{2} << 20;
  void* aligned = start;
  std::size_t room = to_size(bytes);
  if (std::align(huge, huge, aligned, room) != nullptr)
    madvise(aligned, room / huge * huge, MADV_HUGEPAGE);
#endif
}

}  // namespace flashway::detail
