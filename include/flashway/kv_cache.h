// An owning cache of one layer's keys and values, for decoding.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "flashway/attention.h"
#include "flashway/mask/window.h"
#include "flashway/workspace.h"

namespace flashway {

/// The shape of a KVCache.
struct CacheConfig {
  Index batch = 1;
  Index kv_heads = 0;
  Index dim = 0;
  Index v_dim = 0;     ///< 0 means the same as `dim`.
  Index window = 0;    ///< If not 0, queries see this many keys, and older ones are let go.
  Index capacity = 0;  ///< Tokens a row to make room for at once. It grows when needed.
};

/// A step is `cache.append(k, v)` and then
/// `forward(cache.inputs(q), result, cache.mask(), {.positions = cache.positions()})`.
/// What it hands out is valid until it is next changed.
template <Element T = float>
class KVCache {
 public:
  /// With a window, a row can always go back to this many tokens short of the longest it has been.
  static constexpr Index roll_back_depth = 64;

  explicit KVCache(const CacheConfig& config) : config_(config) {
    using detail::require;
    if (config_.v_dim == 0) config_.v_dim = config_.dim;
    require(config.batch >= 1 && config.kv_heads >= 1, "KVCache has a batch of ", config.batch,
            " and ", config.kv_heads, " KV heads; expected 1 or more of each");
    for (const Index dim : {config_.dim, config_.v_dim}) {
      require(1 <= dim && dim <= detail::max_head_dim, "KVCache has head size ", dim,
              "; expected 1 to ", detail::max_head_dim);
    }
    for (const Index tokens : {config.window, config.capacity}) {
      require(0 <= tokens && tokens <= detail::max_seq, "KVCache has a window or capacity of ",
              tokens, "; expected 0 to ", detail::max_seq);
    }
    held_.resize(detail::to_size(config.batch));
    dropped_ = held_;
    relocate(config.capacity);
  }

  /// Adds [batch, tokens, KV heads, dim] keys and values of any element type. If `counts` is given,
  /// row b takes only its first counts[b] tokens, and has that many queries.
  template <class K, class V>
  void append(const View<K>& k, const View<V>& v, Ints counts = {}) {
    const Index tokens = k.shape().seq;
    check_source("k", k, {config_.batch, tokens, config_.kv_heads, config_.dim});
    check_source("v", v, {config_.batch, tokens, config_.kv_heads, config_.v_dim});
    const PerRow added = counts.empty() ? PerRow(tokens) : PerRow(counts);
    detail::check_values("the count of appended tokens", added, config_.batch, 0, tokens);
    query_counts_.reserve(detail::to_size(counts.size()));
    // The arguments may be views of the old storage, so it lives until they are copied.
    [[maybe_unused]] const Storage old = make_room(added);

    query_counts_.clear();
    for (Index row = 0; row < config_.batch; ++row) {
      copy_tokens(k, row, {0, added[row]}, view_of(storage_.keys, config_.dim), held(row));
      copy_tokens(v, row, {0, added[row]}, view_of(storage_.values, config_.v_dim), held(row));
      held_[detail::to_size(row)] += added[row];
      if (!counts.empty()) query_counts_.push_back(added[row]);
    }
  }

  /// Forgets the last `tokens` of each row. With a window, the last append and `roll_back_depth`
  /// always can be; going further is refused if the next query would need keys that were let go.
  void roll_back(PerRow tokens) {
    detail::check_values("the count of tokens to roll back", tokens, config_.batch, 0,
                         detail::max_seq);
    for (Index row = 0; row < config_.batch; ++row) {
      const Index most = with_whole_windows(row);
      detail::require(tokens[row] <= most, "row ", row, " cannot roll back ", tokens[row],
                      " tokens; expected at most ", most);
    }
    for (Index row = 0; row < config_.batch; ++row) held_[detail::to_size(row)] -= tokens[row];
    query_counts_.clear();
  }

  /// Forgets everything, and keeps the memory.
  void clear() {
    std::fill(held_.begin(), held_.end(), 0);
    std::fill(dropped_.begin(), dropped_.end(), 0);
    query_counts_.clear();
  }

  /// All tokens that a row has had, which is the position of its next one.
  Index length(Index row = 0) const {
    detail::require(0 <= row && row < config_.batch, "KVCache has no row ", row, "; expected 0 to ",
                    config_.batch - 1);
    return dropped_[detail::to_size(row)] + held(row);
  }

  /// The tokens that a row has room for.
  Index capacity() const { return storage_.capacity; }

  /// [batch, capacity, KV heads, dim]
  View<const T> keys() const& { return view_of(storage_.keys, config_.dim); }

  /// [batch, capacity, KV heads, V dim]
  View<const T> values() const& { return view_of(storage_.values, config_.v_dim); }

  /// Which slots of each row are used, and the last append's counts as those of the queries.
  Lengths lengths() const& { return Lengths::padded(query_counts_, held_); }

  /// Makes the queries the last tokens of each row.
  Positions positions() const& { return Positions::bottom_right(dropped_); }

  /// Causal, within the window if there is one. The cache may hold more keys than the window.
  Window mask() const {
    return config_.window > 0 ? Window::causal(config_.window) : Window{.right = 0};
  }

  /// `q` with the cache's keys, values and lengths. With a window, queries from before the last
  /// append are refused if they would need keys that were let go.
  template <class Q>
  Inputs<std::remove_const_t<Q>, T> inputs(const View<Q>& q) const& {
    for (Index row = 0; row < config_.batch && query_counts_.empty(); ++row) {
      detail::require(!has_dropped(row) || q.shape().seq <= with_whole_windows(row), "q has ",
                      q.shape().seq,
                      " queries, but the KVCache has let go of keys that they need; ",
                      "expected at most ", with_whole_windows(row));
    }
    return {.q = q, .k = keys(), .v = values(), .lengths = lengths()};
  }

  // A temporary cache would be gone before the call.
  void keys() const&& = delete;
  void values() const&& = delete;
  void lengths() const&& = delete;
  void positions() const&& = delete;
  template <class Q>
  void inputs(const View<Q>& q) const&& = delete;

 private:
  /// Decoding is up to a third faster where no vector straddles two cache lines.
  struct Storage {
    Index capacity = 0;
    std::vector<detail::CacheLine> keys{};
    std::vector<detail::CacheLine> values{};
  };

  Index held(Index row) const { return held_[detail::to_size(row)]; }

  bool has_dropped(Index row) const { return dropped_[detail::to_size(row)] > 0; }

  /// How many of a row's last tokens still have all the keys that they see.
  Index with_whole_windows(Index row) const {
    return held(row) - (has_dropped(row) ? config_.window - 1 : 0);
  }

  /// Of a row's keys, those that later queries can see, after a roll-back too.
  Index needed(Index row) const {
    return config_.window > 0 ? std::min(held(row), config_.window - 1 + roll_back_depth)
                              : held(row);
  }

  template <class Lines>
  auto view_of(Lines& lines, Index dim) const {
    using Viewed = std::conditional_t<std::is_const_v<Lines>, const T, T>;
    return bshd(reinterpret_cast<Viewed*>(lines.data()), config_.batch, storage_.capacity,
                config_.kv_heads, dim);
  }

  template <class From>
  static void check_source(const char* name, const View<From>& source, const Axes& expected) {
    detail::require(source.shape() == expected, "the appended ", name, " has shape ",
                    source.shape(), "; expected ", expected);
    detail::check_layout(name, source.data(), source.shape(), source.strides(), sizeof(From));
  }

  template <class From>
  static void copy_tokens(const View<From>& from, Index row, detail::Range tokens,
                          const View<T>& to, Index slot) {
    const auto part = [&](const auto& view, Index first) {
      return detail::erase(view.slice_batch(row, 1).slice_seq(first, tokens.size()));
    };
    detail::run_copy(part(from, tokens.begin), part(to, slot));
  }

  /// Doubles the room, or with a window leaves as much spare as is kept, so a token is moved O(1)
  /// times.
  Storage make_room(const PerRow& added) {
    Index in_place = 0;
    Index least = 0;
    for (Index row = 0; row < config_.batch; ++row) {
      in_place = std::max(in_place, held(row) + std::min(added[row], detail::max_seq + 1));
      least = std::max(least, needed(row) + std::min(added[row], detail::max_seq + 1));
    }
    detail::require(least <= detail::max_seq, "the append would make a row of more than ",
                    detail::max_seq, " tokens");
    const Index roomy =
        config_.window > 0 ? least + std::min(least, config_.window + roll_back_depth) : 2 * least;
    const Index wanted = std::clamp(roomy, config_.capacity, detail::max_seq);
    // A long prompt must not leave a window with its memory for good.
    const bool oversized = config_.window > 0 && capacity() > 2 * wanted + 2 * config_.window;
    return in_place > capacity() || oversized ? relocate(wanted) : Storage();
  }

  /// Moves the keys that are still needed to the front of new storage, and returns the old.
  Storage relocate(Index capacity) {
    const auto allocate = [&](Index dim) {
      const Index bytes = detail::checked_product(
          {config_.batch, capacity, config_.kv_heads, dim, sizeof(T)}, "the size of the KVCache");
      return std::vector<detail::CacheLine>(detail::lines_for(bytes));
    };
    const View<const T> old_keys = keys();
    const View<const T> old_values = values();
    Storage old =
        std::exchange(storage_, {capacity, allocate(config_.dim), allocate(config_.v_dim)});
    for (Index row = 0; row < config_.batch; ++row) {
      const detail::Range kept{held(row) - needed(row), held(row)};
      copy_tokens(old_keys, row, kept, view_of(storage_.keys, config_.dim), 0);
      copy_tokens(old_values, row, kept, view_of(storage_.values, config_.v_dim), 0);
      dropped_[detail::to_size(row)] += kept.begin;
      held_[detail::to_size(row)] = kept.size();
    }
    return old;
  }

  CacheConfig config_;
  Storage storage_;
  std::vector<Index> held_;          ///< For each row, the slots in use.
  std::vector<Index> dropped_;       ///< For each row, the position of slot 0.
  std::vector<Index> query_counts_;  ///< The last append's counts, if it had any.
};

}  // namespace flashway
