// A PagedCache's calls on tensors, with their types erased, for the class and for the bindings.
#pragma once

#include <algorithm>
#include <vector>

#include "flashway/detail/layout_checks.h"
#include "flashway/mask/operators.h"
#include "flashway/mask/window.h"
#include "flashway/paged/sequences.h"

namespace flashway::detail {

/// Finds each sequence's tokens in a tensor. See CacheInputs.
inline std::vector<BatchPart> parts_of(const char* name, const Axes& shape, Ints ids, Ints counts) {
  const bool in_rows = counts.empty() && shape.batch == ids.size();
  require(counts.empty() || counts.size() == ids.size(), "there are ", counts.size(),
          " counts for ", ids.size(), " sequences");
  require(in_rows || shape.batch == 1, name, " has ", shape.batch,
          " batch rows; expected 1, or without counts one for each of ", ids.size(), " sequences");
  std::vector<BatchPart> parts(to_size(ids.size()));
  Index end = 0;
  for (Index i = 0; i < ids.size(); ++i) {
    const Index count = counts.empty() ? 1 : counts[i];
    require(0 <= count && count <= max_seq, "a count of tokens is ", count, "; expected 0 to ",
            max_seq);
    parts[to_size(i)] =
        in_rows ? BatchPart{ids[i], i, {0, shape.seq}} : BatchPart{ids[i], 0, {end, end + count}};
    end += count;
  }
  require(in_rows || end == shape.seq, name, " has ", shape.seq,
          " tokens, but its sequences' counts add up to ", end);
  return parts;
}

inline void check_tokens(const PagedCacheConfig& config, const Tensor& k, const Tensor& v) {
  const auto check = [&](const char* name, const Tensor& tensor, Index channels) {
    const Axes expected{k.shape.batch, k.shape.seq, config.kv_heads, channels};
    require(tensor.shape == expected, name, " has shape ", tensor.shape, "; expected ", expected);
    require(!is_block_format(tensor.type), name, " is ", format_of(tensor.type).name,
            "; expected f32, bf16 or f16");
    check_layout(name, tensor.data, tensor.shape, tensor.strides, size_of(tensor.type));
  };
  check("k", k, config.dim);
  check("v", v, config.v_dim);
}

/// A cache rounds only to a type that was asked for.
inline void check_lossless(const char* name, CacheType stated, CacheType held, CacheType given) {
  if (stated != CacheType::as_given || held == CacheType::f32 || held == given) return;
  refuse("the PagedCache keeps its ", name, " in ", format_of(held).name,
         ", the type of its first ones, and would round these of ", format_of(given).name,
         "; convert them, or state the cache's types");
}

inline void append_tokens(HeldSequences& held, Ints ids, Ints counts, const Tensor& k,
                          const Tensor& v, Executor* executor) {
  check_tokens(held.config(), k, v);
  std::vector<BatchPart> parts = parts_of("k", k.shape, ids, counts);
  std::ranges::sort(parts, {}, &BatchPart::id);
  const auto repeat = std::ranges::adjacent_find(parts, {}, &BatchPart::id);
  if (repeat != parts.end()) refuse("sequence ", repeat->id, " is appended to twice in one call");
  const Index tokens = k.shape.batch * k.shape.seq;
  if (tokens == 0) return static_cast<void>(held.extend(parts));  // That checks the ids.
  const CacheTypes given{static_cast<CacheType>(k.type), static_cast<CacheType>(v.type)};
  held.with_types(given, /*are_stated=*/false, [&](HeldSequences& typed) {
    check_lossless("keys", typed.stated().keys, typed.config().keys, given.keys);
    check_lossless("values", typed.stated().values, typed.config().values, given.values);
    PageCopier copier(typed.layout(), k, v, tokens, executor);
    const std::vector<TokenRun> runs = typed.extend(parts);
    try {
      copier.store(runs);
    } catch (...) {  // The caller's executor has failed.
      for (const BatchPart& part : parts) typed.roll_back(part.id, part.tokens.size());
      throw;
    }
  });
}

inline void read_tokens(const HeldSequences& held, Index id, Index from, const Tensor& k,
                        const Tensor& v) {
  check_tokens(held.config(), k, v);
  validate_read(k, v);
  const HeldSequence& sequence = held[id];
  const Index count = k.shape.seq;
  require(sequence.first_token() <= from && from <= sequence.length - count, "read asks for ",
          count, " tokens from position ", from, ", but sequence ", id, " holds those from ",
          sequence.first_token(), " up to ", sequence.length);
  std::vector<TokenRun> runs;
  for (Index token = 0; token < count; token += runs.back().in_page.size()) {
    const Index slot = (from + token) % page_tokens;
    runs.push_back({0,
                    token,
                    sequence.list().of_token(from + token),
                    {slot, std::min(page_tokens, slot + count - token)}});
  }
  PageCopier(held.layout(), k, v, 0, nullptr).load(runs);
}

/// Completes a call that has its queries, results and options, and runs it: forward, or else for
/// these `weights`.
template <Mask M>
void attend_to_cache(const HeldSequences& held, Ints ids, Ints counts, Call call, const M& given,
                     const PairTensor* weights = nullptr) {
  const PagedCacheConfig& config = held.config();
  require(
      Access::state(call.options.positions).kind == PositionsState::Kind::unstated,
      "a PagedCache was given Options::positions, but its queries are each sequence's last tokens");
  require(!call.k.given() && !call.v.given() && !call.lengths.given() && call.page_table.empty() &&
              !call.pages_per_row,
          "a PagedCache was given keys, values, lengths or pages, but it has its own");
  require(call.blocks == BlockSizes{},
          "a PagedCache was given block sizes, but its blocks are its pages");
  require(call.q.shape.dim == config.dim, "q has head size ", call.q.shape.dim,
          "; expected the PagedCache's ", config.dim);
  const std::vector<BatchPart> parts = parts_of("q", call.q.shape, ids, counts);
  std::vector<PageList> pages;
  std::vector<Index> query_starts{0}, key_begins, key_ends;
  for (const BatchPart& part : parts) {
    const HeldSequence& sequence = held[part.id];
    const Index most = sequence.length - held.first_whole_query(sequence);
    require(part.tokens.size() <= most, "sequence ", part.id, " has ", part.tokens.size(),
            " queries; expected at most ", most,
            sequence.first_page > 0 ? ", as its window has freed older keys" : ", its length");
    pages.push_back(sequence.list());
    query_starts.push_back(part.tokens.end);
    key_begins.push_back(sequence.first_token());
    key_ends.push_back(sequence.length);
  }
  const CachedKeys cache{held.layout().keys, held.layout().values, pages.data()};
  const Index longest = parts.empty() ? 0 : std::ranges::max(key_ends);
  const auto sizes = [&](Index channels) {
    return erase(&cache, call.q.type, Axes{call.q.shape.batch, longest, config.kv_heads, channels},
                 Axes{});
  };
  const bool packed = call.q.shape.batch != ids.size();
  require(
      weights == nullptr || !packed || ids.size() < 2 || weights->shape.queries == call.q.shape.seq,
      "these weights would be summed over the queries of several sequences; expected a row for "
      "each query, or for each sequence a batch row of its own");
  call.cache = &cache;
  call.k = sizes(config.dim);
  call.v = sizes(config.v_dim);
  call.lengths = {{packed ? Ints(query_starts) : Ints()}, {key_begins, key_ends}, packed};
  call.options.positions = Positions::bottom_right(key_begins);

  const MaskExtent extent =
      weights != nullptr ? validate_weights(call, *weights) : validate_forward(call);
  const Window window{.left = config.window > 0 ? config.window - 1 : Window::unbounded};
  using Both = Combination<Visibility::hidden, Window, decltype(prepared(given, extent))>;
  const ErasedMaskFor<Both> mask({window, prepared(given, extent)});
  weights != nullptr ? run_weights_on_cache(call, *weights, mask)
                     : run_forward_on_cache(call, mask);
}

}  // namespace flashway::detail
