// The memory of pages, which a PagedCache shares with its copies.
#pragma once

#include <algorithm>
#include <functional>
#include <mutex>
#include <vector>

#include "flashway/detail/buffer.h"
#include "flashway/detail/os/memory.h"

namespace flashway::detail {

/// Copies of a cache may change on different threads, so every call here needs `mutex` held.
class PageMemory {
 public:
  explicit PageMemory(Index page_bytes) : page_bytes_(page_bytes) {}

  std::mutex mutex;

  Index pages() const { return std::ssize(caches_holding_); }

  /// Makes sure of this many free pages. It grows by doubling, and touches no page, so the system
  /// commits each only when it is first taken.
  void reserve(Index free_pages) {
    if (free_pages <= std::ssize(free_)) return;
    const Index added = std::max(free_pages - std::ssize(free_), pages());
    Chunk chunk{.first_number = pages()};
    chunk.start =
        chunk.buffer.reserve(checked_product({added, page_bytes_, 2}, "the cache's memory") / 2);
    ask_for_huge_pages(chunk.start, chunk.buffer.size());
    chunks_.reserve(chunks_.size() + 1);
    free_.reserve(to_size(pages() + added));
    caches_holding_.resize(to_size(pages() + added));
    free_.insert(free_.begin(), to_size(added), nullptr);
    for (Index page = 0; page < added; ++page)
      free_[to_size(added - 1 - page)] = chunk.start + page * page_bytes_;
    const auto place = chunk_after(chunk.start);
    chunks_.insert(place, std::move(chunk));
  }

  /// The rest allocate nothing. The page that was freed last goes first, as it is committed.
  std::byte* take() {
    std::byte* const page = free_.back();
    free_.pop_back();
    hold(page);
    return page;
  }

  void hold(const std::byte* page) { ++caches_holding_[number_of(page)]; }

  void let_go(std::byte* page) {
    if (--caches_holding_[number_of(page)] == 0) free_.push_back(page);
  }

  bool is_shared(const std::byte* page) const { return caches_holding_[number_of(page)] > 1; }

  /// Below pages().
  std::size_t number_of(const std::byte* page) const {
    const Chunk& chunk = *std::prev(chunk_after(page));
    return to_size(chunk.first_number + (page - chunk.start) / page_bytes_);
  }

 private:
  struct Chunk {
    Buffer buffer{};
    std::byte* start = nullptr;
    Index first_number = 0;
  };

  std::vector<Chunk>::const_iterator chunk_after(const std::byte* address) const {
    return std::ranges::upper_bound(chunks_, address, std::less<>(), &Chunk::start);
  }

  Index page_bytes_;
  std::vector<Chunk> chunks_;  ///< In the order of their addresses.
  std::vector<Index> caches_holding_;
  std::vector<std::byte*> free_;
};

}  // namespace flashway::detail
