// Which pages each sequence of a PagedCache holds. A change either happens whole or throws first.
#pragma once

#include <algorithm>
#include <span>
#include <unordered_map>
#include <vector>

#include "flashway/detail/page_entry.h"
#include "flashway/paged/config.h"
#include "flashway/paged/pool.h"

namespace flashway::detail {

struct HeldSequence {
  Index length = 0;
  Index first_page = 0;  ///< A window has freed those before it.
  std::vector<std::byte*> pages{};

  Index first_token() const { return first_page * page_tokens; }
  PageList list() const { return {pages.data(), first_page}; }
};

/// A sequence's part of a batch: where its tokens lie in the tensors.
struct BatchPart {
  Index id = 0;
  Index batch = 0;
  Range tokens{};
};

struct CacheTypes {
  CacheType keys, values;
};

class HeldSequences {
 public:
  explicit HeldSequences(const PagedCacheConfig& config)
      : config_(checked(config)),
        stated_{config.keys, config.values},
        layout_(layout_of(config_)),
        pool_(config.max_tokens, layout_.values.start + config.kv_heads * layout_.values.bytes()) {
    if (has_types()) pool_.reserve_all();
  }

  /// Its types are `as_given` only until the first tokens come.
  const PagedCacheConfig& config() const { return config_; }
  /// The types that the user has asked for, to which tokens may be rounded.
  const CacheTypes& stated() const { return stated_; }
  const CachedKeys& layout() const { return layout_; }
  const PagePool& pool() const { return pool_; }

  const std::unordered_map<Index, HeldSequence>& all() const { return sequences_; }
  Index next_id() const { return next_id_; }

  const HeldSequence& operator[](Index id) const {
    const auto found = sequences_.find(id);
    require(found != sequences_.end(), "the PagedCache has no sequence ", id,
            0 <= id && id < next_id_ ? ", which was released" : "");
    return found->second;
  }

  /// The first position whose query still has all of its window.
  Index first_whole_query(const HeldSequence& sequence) const {
    return sequence.first_page == 0 ? 0 : sequence.first_token() + config_.window - 1;
  }

  /// Calls change(HeldSequences&) once each type that is `as_given` has become the one in `given`.
  /// With `are_stated`, those count as the user's choice. If it throws, no type has changed.
  template <class Change>
  void with_types(const CacheTypes& given, bool are_stated, const Change& change) {
    if (has_types()) return change(*this);
    PagedCacheConfig config = config_;
    if (config.keys == CacheType::as_given) config.keys = given.keys;
    if (config.values == CacheType::as_given) config.values = given.values;
    HeldSequences typed(config);
    if (!are_stated) typed.stated_ = stated_;
    typed.sequences_ = sequences_;  // They are all empty.
    typed.next_id_ = next_id_;
    change(typed);
    *this = std::move(typed);
  }

  /// A copy shares its pages.
  Index add(const HeldSequence& contents) {
    PagePool::Change pool(pool_);
    for (const std::byte* page : sequences_.emplace(next_id_, contents).first->second.pages)
      pool.hold(page);
    return next_id_++;
  }

  /// Adds sequences on new pages, and uses up `ids` ids. Each gets its key plus next_id() as its
  /// id. fill(the pages) writes the pages, and points the sequences at them. It may throw.
  template <class Fill>
  void add_on_new_pages(std::unordered_map<Index, HeldSequence>& added, Index ids, Index page_count,
                        const Fill& fill) {
    PagePool::Change pool(pool_);
    pool.will_take(page_count);
    pool.make_room();
    sequences_.reserve(sequences_.size() + added.size());
    std::vector<std::byte*> pages(to_size(page_count));
    std::ranges::generate(pages, [&] { return pool.take(); });
    const auto let_go = [&] {
      std::for_each(pages.rbegin(), pages.rend(), [&](std::byte* page) { pool.let_go(page); });
    };
    try {
      fill(pages);
    } catch (...) {
      let_go();
      throw;
    }
    while (!added.empty()) {
      auto node = added.extract(added.begin());
      for (const std::byte* page : node.mapped().pages) pool.hold(page);
      node.key() += next_id_;
      sequences_.insert(std::move(node));
    }
    next_id_ += ids;
    let_go();
  }

  void release(Index id) {
    cut(at(id), 0);
    sequences_.erase(id);
  }

  void roll_back(Index id, Index tokens) {
    HeldSequence& sequence = at(id);
    const Index most = sequence.length - first_whole_query(sequence);
    require(0 <= tokens && tokens <= most, "sequence ", id, " cannot roll back ", tokens,
            " tokens; expected 0 to ", most);
    cut(sequence, sequence.length - tokens);
  }

  /// Makes room for new tokens, and returns their slots. The parts have different ids.
  std::vector<TokenRun> extend(std::span<const BatchPart> parts) {
    PagePool::Change pool(pool_);
    Index run_count = 0;
    for (const BatchPart& part : parts) {
      HeldSequence& sequence = at(part.id);
      if (part.tokens.size() == 0) continue;
      require(part.tokens.size() <= max_seq - sequence.length, "sequence ", part.id, " would pass ",
              max_seq, " tokens");
      for (std::byte* page : outside_window(sequence)) pool.will_let_go(page);
      if (sequence.length % page_tokens != 0) pool.will_make_own(sequence.pages.back());
      const Index added = ceil_div(sequence.length + part.tokens.size(), page_tokens) -
                          ceil_div(sequence.length, page_tokens);
      pool.will_take(added);
      run_count += added + 1;
    }
    pool.make_room();
    std::vector<TokenRun> runs;
    runs.reserve(to_size(run_count));
    for (const BatchPart& part : parts) {
      std::vector<std::byte*>& pages = at(part.id).pages;
      pages.reserve(std::bit_ceil(pages.size() + to_size(part.tokens.size() / page_tokens) + 1));
    }

    for (const BatchPart& part : parts) {
      if (part.tokens.size() > 0) free_outside_window(at(part.id), pool);
    }
    for (const BatchPart& part : parts) {
      HeldSequence& sequence = at(part.id);
      for (Index token = part.tokens.begin; token < part.tokens.end;) {
        const Index slot = sequence.length % page_tokens;
        slot == 0 ? sequence.pages.push_back(pool.take_zeroed())
                  : pool.make_own(sequence.pages.back());
        const Index count = std::min(page_tokens - slot, part.tokens.end - token);
        runs.push_back({part.batch, token, sequence.pages.back(), {slot, slot + count}});
        token += count;
        sequence.length += count;
      }
    }
    return runs;
  }

  void keep(Index id, Index from, Ints numbers) {
    HeldSequence& sequence = at(id);
    const Index earliest = first_whole_query(sequence);
    require(earliest <= from && from <= sequence.length, "keep starts at position ", from,
            "; expected ", earliest, " to ", sequence.length);
    Index unmoved = 0;
    for (Index i = 0; i < numbers.size(); ++i) {
      const Index least = i == 0 ? 0 : numbers[i - 1] + 1;
      require(least <= numbers[i] && numbers[i] < sequence.length - from, "keep was given number ",
              numbers[i], "; expected rising numbers below ", sequence.length - from);
      unmoved += Index{numbers[i] == i};
    }
    const Range moved{from + unmoved, from + numbers.size()};
    if (moved.size() > 0 && moved.begin % page_tokens == 0) {
      const Index gap = numbers[unmoved] - unmoved;
      if (gap % page_tokens == 0 && numbers[numbers.size() - 1] - (numbers.size() - 1) == gap) {
        drop_pages(sequence, moved.begin / page_tokens, gap / page_tokens);
        return cut(sequence, moved.end);
      }
    }
    TokenMover mover(layout_, config_.kv_heads);
    if (moved.size() > 0) {
      const auto written =
          std::span(sequence.pages)
              .first(to_size(ceil_div(moved.end, page_tokens) - sequence.first_page))
              .subspan(to_size(moved.begin / page_tokens - sequence.first_page));
      PagePool::Change pool(pool_);
      for (const std::byte* page : written) pool.will_make_own(page);
      pool.make_room();
      for (std::byte*& page : written) pool.make_own(page);
    }
    for (Index position = moved.begin; position < moved.end; ++position)
      mover.move(sequence.list(), from + numbers[position - from], position);
    cut(sequence, moved.end);
  }

 private:
  static PagedCacheConfig checked(PagedCacheConfig config) {
    const auto check = [](const char* name, Index value, Index lowest, Index highest) {
      require(lowest <= value && value <= highest, "the PagedCache's ", name, " is ", value,
              "; expected ", lowest, " to ", highest);
    };
    if (config.v_dim == 0) config.v_dim = config.dim;
    check("kv_heads", config.kv_heads, 1, max_seq);
    check("dim", config.dim, 1, max_head_dim);
    check("v_dim", config.v_dim, 1, max_head_dim);
    for (const CacheType type : {config.keys, config.values})
      check("CacheType", static_cast<Index>(type), -1, 4);
    check("max_tokens", config.max_tokens, 0, max_seq);
    check("window", config.window, 0, max_seq);
    check("roll_back_depth", config.roll_back_depth, 0, max_seq);
    return config;
  }

  /// A cache without its types has no pages, so any layout serves its empty sequences.
  static CachedKeys layout_of(const PagedCacheConfig& config) {
    const SlabLayout keys{std::max(config.keys, CacheType::f32), config.dim, true};
    return {keys,
            {std::max(config.values, CacheType::f32), config.v_dim, false,
             config.kv_heads * keys.bytes()}};
  }

  bool has_types() const { return std::min(config_.keys, config_.values) != CacheType::as_given; }

  HeldSequence& at(Index id) { return const_cast<HeldSequence&>((*this)[id]); }

  /// The pages that neither the next query nor one after a roll-back can see.
  std::span<std::byte* const> outside_window(const HeldSequence& sequence) const {
    const Index unseen = sequence.length - config_.roll_back_depth - (config_.window - 1);
    const Index count = config_.window == 0 ? 0 : unseen / page_tokens - sequence.first_page;
    return {sequence.pages.data(), to_size(std::max<Index>(0, count))};
  }

  void free_outside_window(HeldSequence& sequence, PagePool::Change& pool) const {
    const Index count = std::ssize(outside_window(sequence));
    for (std::byte* page : outside_window(sequence)) pool.let_go(page);
    sequence.pages.erase(sequence.pages.begin(), sequence.pages.begin() + count);
    sequence.first_page += count;
  }

  /// Closes a gap of whole pages, which moves no token within its page.
  void drop_pages(HeldSequence& sequence, Index first, Index count) {
    PagePool::Change pool(pool_);
    const auto begin = sequence.pages.begin() + (first - sequence.first_page);
    std::for_each(begin, begin + count, [&](std::byte* page) { pool.let_go(page); });
    sequence.pages.erase(begin, begin + count);
  }

  void cut(HeldSequence& sequence, Index length) {
    const Index pages = std::max<Index>(0, ceil_div(length, page_tokens) - sequence.first_page);
    PagePool::Change pool(pool_);
    for (; std::ssize(sequence.pages) > pages; sequence.pages.pop_back())
      pool.let_go(sequence.pages.back());
    sequence.length = length;
  }

  PagedCacheConfig config_;
  CacheTypes stated_;
  CachedKeys layout_;
  PagePool pool_;
  std::unordered_map<Index, HeldSequence> sequences_;
  Index next_id_ = 0;
};

}  // namespace flashway::detail
