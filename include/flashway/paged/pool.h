// The pages of a PagedCache: their memory, and how many sequences hold each.
#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "flashway/detail/layout_checks.h"
#include "flashway/detail/os/memory.h"
#include "flashway/detail/page_layout.h"

namespace flashway::detail {

class PagePool {
 public:
  /// It touches a page's memory only when that is first taken, so the system commits none before.
  PagePool(Index pages, Index page_bytes)
      : page_bytes_(page_bytes),
        first_(memory_.reserve(checked_product({pages, page_bytes, 2}, "the cache's memory") / 2)),
        holders_(to_size(pages)),
        free_(to_size(pages)) {
    ask_for_huge_pages(first_, memory_.size());
    for (Index page = 0; page < pages; ++page)
      free_[to_size(page)] = first_ + (pages - 1 - page) * page_bytes;
  }

  Index free_pages() const { return std::ssize(free_); }
  Index free_tokens() const { return free_pages() * page_tokens; }
  Index bytes_used() const { return (std::ssize(holders_) - free_pages()) * page_bytes_; }
  Index holders(const std::byte* page) const { return holders_[number_of(page)]; }

  /// The rest allocate nothing. The page that was freed last goes first, as it is committed.
  std::byte* take(const std::byte* contents = nullptr) {
    std::byte* const page = free_.back();
    free_.pop_back();
    hold(page);
    contents != nullptr ? std::memcpy(page, contents, to_size(page_bytes_))
                        : std::memset(page, 0, to_size(page_bytes_));
    return page;
  }

  void hold(const std::byte* page) { ++holders_[number_of(page)]; }

  void let_go(std::byte* page) {
    if (--holders_[number_of(page)] == 0) free_.push_back(page);
  }

  /// Before a write: replaces a page that others hold too by a copy.
  void make_own(std::byte*& page) {
    if (holders(page) > 1) let_go(std::exchange(page, take(page)));
  }

 private:
  std::size_t number_of(const std::byte* page) const {
    return to_size((page - first_) / page_bytes_);
  }

  Index page_bytes_;
  Buffer memory_;
  std::byte* first_;
  std::vector<Index> holders_;
  std::vector<std::byte*> free_;
};

/// Goes through a change to a pool without making it, to learn whether there is room.
class PoolRehearsal {
 public:
  explicit PoolRehearsal(const PagePool& pool) : pool_(pool), free_pages_(pool.free_pages()) {}

  /// Negative if some are missing.
  Index free_pages() const { return free_pages_; }

  void take(Index pages) { free_pages_ -= pages; }
  void let_go(const std::byte* page) {
    free_pages_ += Index{++given_up_[page] == pool_.holders(page)};
  }

  void make_own(const std::byte* page) {
    if (pool_.holders(page) == 1 || pool_.holders(page) - given_up_[page] == 1) return;
    take(1);
    let_go(page);
  }

 private:
  const PagePool& pool_;
  Index free_pages_;
  std::map<const std::byte*, Index> given_up_;
};

/// Copies one head of a token, as it is stored.
inline void move_token(const SlabLayout& layout, std::byte* from, Index slot, std::byte* to,
                       Index new_slot) {
  const Index bits = layout.bits();
  for (Index channel = 0; channel < layout.width(); ++channel) {
    const Index source = layout.bit_of(slot, channel);
    const Index target = layout.bit_of(new_slot, channel);
    if (bits >= 8) {
      std::copy_n(from + source / 8, bits / 8, to + target / 8);
    } else {
      const std::byte nibble = from[source / 8] >> source % 8 & std::byte{15};
      to[target / 8] = (to[target / 8] & std::byte{0xf0} >> target % 8) | nibble << target % 8;
    }
  }
  const std::uint64_t flag = layout.not_finite(from) >> slot & 1;
  layout.not_finite(to) =
      (layout.not_finite(to) & ~(std::uint64_t{1} << new_slot)) | flag << new_slot;
  if (!layout.is_quantised()) return;
  layout.scales(to).scale[to_size(new_slot)] = layout.scales(from).scale[to_size(slot)];
  layout.scales(to).offset[to_size(new_slot)] = layout.scales(from).offset[to_size(slot)];
}

}  // namespace flashway::detail
