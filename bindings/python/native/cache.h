// The calls on a cache that take a framework's arrays. The C interface serves the others.
#pragma once

#include "../../c/cache.h"
#include "steps.h"

namespace flashway::python {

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
    if (reader.has_arrays()) call.lse = reader.array().span<float>();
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

}  // namespace flashway::python
