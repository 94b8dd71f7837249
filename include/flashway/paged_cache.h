// A cache of one layer's keys and values that owns its pages, for serving many sequences.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "flashway/attention.h"
#include "flashway/paged/calls.h"
#include "flashway/paged/load.h"
#include "flashway/paged/save.h"

#ifndef FLASHWAY_COMPILED
#include "flashway/cpu/page_definitions.h"
#endif

namespace flashway {

/// The queries of one step, which are the last tokens of their sequences.
///
/// With `counts`, the sequences' tokens lie end to end in a batch of 1. Without, each sequence has
/// a batch row of its own, or else one token of a single row.
template <class T = float>
struct CacheInputs {
  View<const T> q{};
  Ints sequences{};
  Ints counts{};
  /// Its key axis, like a mask's, counts positions, up to the longest of the sequences.
  Bias bias{};
  Sinks sinks{};
};

/// Any number of threads may call its const members at once. If a member throws, nothing has
/// changed. An id is never used again, and one that was released is refused.
///
/// A copy has the same ids, and shares each page until one side writes to it. Copies may be used on
/// different threads, and each has `max_tokens` to itself.
class PagedCache {
 public:
  explicit PagedCache(const PagedCacheConfig& config) : state_(config) {}

  /// A type that was left `as_given` is the real one here, once the cache has had tokens.
  const PagedCacheConfig& config() const { return state_.config(); }

  /// Returns the id of an empty sequence.
  Index add_sequence() { return state_.add({}); }

  /// Returns the id of a copy. The two share their pages, until one of them writes to one.
  Index fork(Index sequence) { return state_.add(state_[sequence]); }

  void release(Index sequence) { state_.release(sequence); }

  /// Adds [1, tokens, KV heads, dim] keys and values. It rounds them only to a type that was stated
  /// or loaded, and refuses them otherwise. May throw CacheFull.
  template <class K, class V>
  void append(Index sequence, const View<K>& k, const View<V>& v, Executor* executor = nullptr) {
    append(Ints(&sequence, 1), {}, k, v, executor);
  }

  /// The same for several sequences, whose tokens lie as in CacheInputs.
  template <class K, class V>
  void append(Ints sequences, Ints counts, const View<K>& k, const View<V>& v,
              Executor* executor = nullptr) {
    detail::append_tokens(state_, sequences, counts, detail::erase(k), detail::erase(v), executor);
  }

  /// forward() on the cached keys and values. It sets `Options::positions` itself.
  template <class T = float, Mask M = Full>
  void attend(const CacheInputs<T>& in, const Outputs<T>& result, const M& mask = {},
              const Options& options = {}) const {
    run(in, result, mask, options);
  }

  /// The same with a float output for 16-bit queries.
  template <detail::HalfElement T, Mask M = Full>
  void attend(const CacheInputs<T>& in, const Outputs<float>& result, const M& mask = {},
              const Options& options = {}) const {
    run(in, result, mask, options);
  }

  /// flashway::weights() for an `attend` that wrote this `lse`. The key axis is like a bias's.
  template <class T = float, Mask M = Full>
  void weights(const CacheInputs<T>& in, Span<const float> lse, const PairView<float>& result,
               const M& mask = {}, const Options& options = {}) const {
    const detail::PairTensor pairs = detail::erase(result);
    run(in, Outputs<const T>{.lse = lse}, mask, options, &pairs);
  }

  /// Forgets the last `tokens`. With a window, it refuses to go where keys are missing.
  void roll_back(Index sequence, Index tokens) { state_.roll_back(sequence, tokens); }

  /// Of the tokens from position `from` on, keeps those with these rising `numbers`, counted from
  /// there, and closes the gaps. May throw CacheFull, if it has to copy pages that are shared.
  void keep(Index sequence, Index from, Ints numbers) { state_.keep(sequence, from, numbers); }

  /// Fills [1, tokens, KV heads, dim] tensors with what is stored from position `from` on.
  template <Element K, Element V>
  void read(Index sequence, Index from, const View<K>& k, const View<V>& v) const {
    detail::read_tokens(state_, sequence, from, detail::erase(k), detail::erase(v));
  }

  /// A sequence as bytes, from which load() resumes it bit for bit, on any CPU.
  std::vector<std::byte> save(Index sequence) const {
    return detail::CacheWriter(state_, sequence).to_vector();
  }

  /// Adds a sequence that a cache of the same shape, types and window saved, and returns its id.
  /// May throw CacheFull.
  Index load(std::span<const std::byte> bytes) {
    return detail::CacheReader(state_, bytes).add_sequence();
  }

  /// The position of a sequence's next token.
  Index length(Index sequence) const { return state_[sequence].length; }

  /// The position of the first token that it still holds: 0 without a window.
  Index first_held(Index sequence) const { return state_[sequence].first_token(); }

  /// The tokens that fit the free pages: the largest Index, without `max_tokens`.
  Index free_tokens() const { return state_.pool().free_tokens(); }

  /// Of the pages that sequences hold.
  Index bytes_used() const { return state_.pool().bytes_used(); }

 private:
  friend struct detail::Access;

  template <class T, class Out, Mask M>
  void run(const CacheInputs<T>& in, const Outputs<Out>& result, const M& mask,
           const Options& options, const detail::PairTensor* pairs = nullptr) const {
    const Inputs<T> queries{.q = in.q, .bias = in.bias, .sinks = in.sinks};
    detail::attend_to_cache(state_, in.sequences, in.counts,
                            detail::describe(queries, result, mask, options, {}), mask, pairs);
  }

  detail::HeldSequences state_;
};

}  // namespace flashway
