// What _api/paged_cache.py asks of a cache.
#pragma once

#include "flashway/paged/calls.h"
#include "steps.h"

namespace flashway::python {

using codes::CacheAction;

inline PagedCacheConfig read_cache_config(CallReader& reader) {
  const auto next = [&] { return reader.number(); };
  return {next(), next(), next(), reader.choice<CacheType>(), reader.choice<CacheType>(),
          next(), next(), next()};
}

inline void attend(const detail::HeldSequences& held, CallReader& reader, Executor* threads,
                   bool for_weights) {
  const KernelCall counted;
  Request request(reader);
  detail::Call& call = request.call;
  call.k = call.v = {};  // The serialised call has q in their place.
  call.options.executor = threads;
  const Ints ids = reader.ints();
  const Ints counts = reader.optional_ints();
  if (for_weights) {
    request.read_lse(reader);
    const detail::PairTensor result = reader.array().pairs();
    detail::attend_to_cache(held, ids, counts, call, request.mask, &result);
  } else {
    call.out = request.next_tensor(reader);
    call.lse = reader.array().span<float>();
    detail::attend_to_cache(held, ids, counts, call, request.mask);
  }
}

inline void append(detail::HeldSequences& held, CallReader& reader, Executor* threads) {
  const bool heads_first = reader.flag();
  const Ints ids = reader.ints();
  const Ints counts = reader.optional_ints();
  const detail::Tensor k = reader.array().tensor(heads_first);
  detail::append_tokens(held, ids, counts, k, reader.array().tensor(heads_first), threads);
}

/// Returns the action's result, or 0.
inline Index act_on_cache(detail::HeldSequences& held, CacheAction action, CallReader& reader,
                          Executor* threads) {
  using enum CacheAction;
  if (action == add_sequence) return held.add({});
  if (action == free_tokens) return held.pool().free_tokens();
  if (action == bytes_used) return held.pool().bytes_used();
  if (action == append || action == attend || action == weights) {
    action == append ? python::append(held, reader, threads)
                     : python::attend(held, reader, threads, action == weights);
    return 0;
  }
  const Index id = reader.number();
  if (action == fork) return held.add(held[id]);
  if (action == length) return held[id].length;
  if (action == first_held) return held[id].first_token();
  if (action == release) {
    held.release(id);
  } else if (const Index number = reader.number(); action == roll_back) {
    held.roll_back(id, number);
  } else if (action == keep) {
    held.keep(id, number, reader.ints());
  } else {
    const detail::Tensor k = reader.array().tensor(false);
    detail::read_tokens(held, id, number, k, reader.array().tensor(false));
  }
  return 0;
}

}  // namespace flashway::python
