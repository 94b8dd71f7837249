// What _paged_cache.py asks of a cache.
#pragma once

#include "flashway/paged/calls.h"
#include "steps.h"

namespace flashway::python {

/// `_Action` in _paged_cache.py.
enum class CacheAction {
  add_sequence,
  fork,
  release,
  roll_back,
  keep,
  append,
  attend,
  read,
  length,
  first_held,
  free_tokens,
  bytes_used,
  weights
};

inline PagedCacheConfig read_cache_config(Program& program) {
  const auto next = [&] { return program.number(); };
  return {next(), next(), next(), program.choice<CacheType>(), program.choice<CacheType>(),
          next(), next(), next()};
}

inline void attend(const detail::HeldSequences& held, Program& program, Executor* threads,
                   bool for_weights) {
  Request request(program);
  detail::Call& call = request.call;
  call.k = call.v = {};  // The program has q in their place.
  call.options.executor = threads;
  const Ints ids = program.ints();
  const Ints counts = program.optional_ints();
  if (for_weights) {
    request.read_lse(program);
    const detail::PairTensor result = program.array().pairs();
    detail::attend_to_cache(held, ids, counts, call, request.mask, &result);
  } else {
    call.out = request.next_tensor(program);
    call.lse = program.array().span<float>();
    detail::attend_to_cache(held, ids, counts, call, request.mask);
  }
  count_kernel_call();
}

inline void append(detail::HeldSequences& held, Program& program, Executor* threads) {
  const bool heads_first = program.flag();
  const Ints ids = program.ints();
  const Ints counts = program.optional_ints();
  const detail::Tensor k = program.array().tensor(heads_first);
  detail::append_tokens(held, ids, counts, k, program.array().tensor(heads_first), threads);
}

/// Returns the action's result, or 0.
inline Index act_on_cache(detail::HeldSequences& held, CacheAction action, Program& program,
                          Executor* threads) {
  using enum CacheAction;
  if (action == add_sequence) return held.add({});
  if (action == free_tokens) return held.pool().free_tokens();
  if (action == bytes_used) return held.pool().bytes_used();
  if (action == append || action == attend || action == weights) {
    action == append ? python::append(held, program, threads)
                     : python::attend(held, program, threads, action == weights);
    return 0;
  }
  const Index id = program.number();
  if (action == fork) return held.add(held[id]);
  if (action == length) return held[id].length;
  if (action == first_held) return held[id].first_token();
  if (action == release) {
    held.release(id);
  } else if (const Index number = program.number(); action == roll_back) {
    held.roll_back(id, number);
  } else if (action == keep) {
    held.keep(id, number, program.ints());
  } else {
    const detail::Tensor k = program.array().tensor(false);
    detail::read_tokens(held, id, number, k, program.array().tensor(false));
  }
  return 0;
}

}  // namespace flashway::python
