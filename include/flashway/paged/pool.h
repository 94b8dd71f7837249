// One PagedCache's pages: how many it may have, and how many of its sequences hold each.
#pragma once

#include <cstring>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "flashway/detail/page_layout.h"
#include "flashway/paged/config.h"
#include "flashway/paged/memory.h"

namespace flashway::detail {

/// A copy holds the same pages, and has a limit of its own.
class PagePool {
 public:
  class Change;

  PagePool(Index max_tokens, Index page_bytes)
      : max_tokens_(max_tokens),
        page_bytes_(page_bytes),
        memory_(std::make_shared<PageMemory>(page_bytes)) {}

  PagePool(const PagePool& other)
      : max_tokens_(other.max_tokens_),
        page_bytes_(other.page_bytes_),
        memory_(other.memory_),
        held_(other.held_),
        pages_used_(other.pages_used_) {
    for_each_page([&](const std::byte* page) { memory_->hold(page); });
  }

  PagePool(PagePool&&) noexcept = default;

  PagePool& operator=(PagePool other) noexcept {
    std::swap(max_tokens_, other.max_tokens_);
    std::swap(page_bytes_, other.page_bytes_);
    std::swap(memory_, other.memory_);
    std::swap(held_, other.held_);
    std::swap(pages_used_, other.pages_used_);
    return *this;
  }

  ~PagePool() {
    for_each_page([&](std::byte* page) { memory_->let_go(page); });
  }

  /// For a new pool. If it has a limit, no change can lack memory after this.
  void reserve_all() { reserve(ceil_div(max_tokens_, page_tokens)); }

  Index page_bytes() const { return page_bytes_; }
  Index bytes_used() const { return pages_used_ * page_bytes_; }
  Index free_tokens() const {
    return max_tokens_ == 0 ? std::numeric_limits<Index>::max()
                            : round_up(max_tokens_, page_tokens) - pages_used_ * page_tokens;
  }

 private:
  struct Held {
    std::byte* page = nullptr;
    Index sequences = 0;
  };

  void reserve(Index free_pages) {
    memory_->reserve(free_pages);
    held_.resize(to_size(memory_->pages()));
  }

  template <class Visit>
  void for_each_page(const Visit& visit) {
    if (memory_ == nullptr) return;
    const std::scoped_lock lock(memory_->mutex);
    for (const Held& held : held_) {
      if (held.sequences > 0) visit(held.page);
    }
  }

  Index max_tokens_;
  Index page_bytes_;
  std::shared_ptr<PageMemory> memory_;
  std::vector<Held> held_;  ///< By the pages' numbers.
  Index pages_used_ = 0;
};

/// The only way to change a pool. A change that takes pages first goes through its steps with the
/// `will_` members, and calls make_room(). After that, nothing throws.
class PagePool::Change {
 public:
  explicit Change(PagePool& pool) : pool_(pool), memory_(*pool.memory_), lock_(memory_.mutex) {}

  void will_take(Index pages) {
    more_in_pool_ += pages;
    more_in_memory_ += pages;
  }

  void will_let_go(const std::byte* page) {
    if (++given_up_[page] < holders(page)) return;
    --more_in_pool_;
    more_in_memory_ -= Index{!memory_.is_shared(page)};
  }

  void will_make_own(const std::byte* page) {
    if (!memory_.is_shared(page) && (holders(page) == 1 || holders(page) - given_up_[page] == 1))
      return;
    will_take(1);
    will_let_go(page);
  }

  void make_room() {
    if (more_in_pool_ > pool_.free_tokens() / page_tokens) {
      throw CacheFull("flashway: the PagedCache lacks room for " +
                      std::to_string(more_in_pool_ * page_tokens - pool_.free_tokens()) +
                      " tokens, with max_tokens " + std::to_string(pool_.max_tokens_));
    }
    pool_.reserve(more_in_memory_);
  }

  /// The page's bytes are left as they were.
  std::byte* take() {
    std::byte* const page = memory_.take();
    pool_.held_[memory_.number_of(page)] = {page, 1};
    ++pool_.pages_used_;
    return page;
  }

  std::byte* take_zeroed() {
    return static_cast<std::byte*>(std::memset(take(), 0, to_size(pool_.page_bytes_)));
  }

  /// For a page that the pool has already.
  void hold(const std::byte* page) { ++holders(page); }

  void let_go(std::byte* page) {
    if (--holders(page) > 0) return;
    --pool_.pages_used_;
    memory_.let_go(page);
  }

  /// Before a write: replaces a page that another sequence or cache holds too by a copy.
  void make_own(std::byte*& page) {
    if (holders(page) == 1 && !memory_.is_shared(page)) return;
    void* const copy = std::memcpy(take(), page, to_size(pool_.page_bytes_));
    let_go(std::exchange(page, static_cast<std::byte*>(copy)));
  }

 private:
  Index& holders(const std::byte* page) { return pool_.held_[memory_.number_of(page)].sequences; }

  PagePool& pool_;
  PageMemory& memory_;
  std::scoped_lock<std::mutex> lock_;
  Index more_in_pool_ = 0;
  Index more_in_memory_ = 0;  ///< A page that a copy of the cache holds does not come back.
  std::map<const std::byte*, Index> given_up_;
};

}  // namespace flashway::detail
