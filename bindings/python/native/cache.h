// What flashway/_api/paged_cache.py calls. That holds a lock, so calls on a cache never overlap.
#pragma once

#include "array_reader.h"
#include "flashway/paged/calls.h"
#include "flashway/paged/load.h"
#include "flashway/paged/save.h"
#include "steps.h"
#include "torch_threads.h"

namespace flashway::python {

using Cache = detail::HeldSequences*;
using Numbers = std::vector<Index>;

template <>
inline Cache from_python<Cache>(PyObject* object) {
  void* const cache = PyCapsule_GetPointer(object, "flashway cache");
  if (cache == nullptr) throw PythonError();
  return static_cast<Cache>(cache);
}

template <>
inline Reals from_python<Reals>(PyObject* object) {
  const auto reals = from_python<std::vector<double>>(object);
  return {reals.at(0), reals.at(1), reals.at(2)};
}

namespace cache {

/// Freeing takes a lock that a cache shares with its copies, so it keeps the GIL to keep a fork
/// away.
inline Object capsule_of(detail::HeldSequences held) {
  return owned(PyCapsule_New(new detail::HeldSequences(std::move(held)), "flashway cache",
                             [](PyObject* capsule) { delete from_python<Cache>(capsule); }));
}

inline Object create(Index kv_heads, Index dim, Index v_dim, Index max_tokens, Index window,
                     Index roll_back_depth, Index keys, Index values) {
  return capsule_of(
      detail::HeldSequences({kv_heads, dim, v_dim, static_cast<CacheType>(keys),
                             static_cast<CacheType>(values), max_tokens, window, roll_back_depth}));
}

inline Object copy(Cache held) { return capsule_of(*held); }
inline Index add_sequence(Cache held) { return held->add({}); }
inline Index fork(Cache held, Index id) { return held->add((*held)[id]); }
inline void release(Cache held, Index id) { held->release(id); }
inline void roll_back(Cache held, Index id, Index tokens) { held->roll_back(id, tokens); }
inline void keep(Cache held, Index id, Index from, const Numbers& kept) {
  held->keep(id, from, kept);
}
inline Index length(Cache held, Index id) { return (*held)[id].length; }
inline Index first_held(Cache held, Index id) { return (*held)[id].first_token(); }
inline Index free_tokens(Cache held) { return held->pool().free_tokens(); }
inline Index bytes_used(Cache held) { return held->pool().bytes_used(); }

/// The types to which it may round: those that it was made with, or has loaded.
inline Object stated_types(Cache held) {
  const auto [keys, values] = held->stated();
  return owned(Py_BuildValue("ii", static_cast<int>(keys), static_cast<int>(values)));
}

/// One sequence, or for None all of them with their ids.
inline Object save(Cache held, PyObject* id) {
  auto writer = id == Py_None ? detail::CacheWriter(*held)
                              : detail::CacheWriter(*held, from_python<Index>(id));
  Object saved = bytes_of(nullptr, writer.size());
  auto* const bytes = reinterpret_cast<std::byte*>(PyBytes_AsString(saved.get()));
  without_gil([&] { writer.write_to({bytes, writer.size()}); });
  return saved;
}

inline Index load(Cache held, const Array& saved) {
  return without_gil(
      [&] { return detail::CacheReader(*held, saved.span<const std::byte>()).add_sequence(); });
}

inline void restore(Cache held, const Array& saved) {
  without_gil([&] { detail::CacheReader(*held, saved.span<const std::byte>()).restore(); });
}

inline void append(const Numbers& ids, const Numbers& counts, bool heads_first, Cache held,
                   const Array& k, const Array& v) {
  without_gil([&] {
    detail::append_tokens(*held, ids, counts, k.tensor(heads_first), v.tensor(heads_first),
                          threads_for(k));
  });
}

inline void read(Cache held, Index id, Index from, const Array& k, const Array& v) {
  without_gil([&] { detail::read_tokens(*held, id, from, k.tensor(false), v.tensor(false)); });
}

/// Runs Step::forward or Step::weights, for a serialised call that has q in the place of k and v.
inline void attend(Cache held, const Numbers& ids, const Numbers& counts, Index step,
                   const Numbers& code, const Reals& reals, const std::vector<Array>& arrays) {
  without_gil([&] {
    const KernelCall counted;
    CallReader reader(code, reals, arrays);
    Request request(reader);
    detail::Call& call = request.call;
    call.k = call.v = {};
    call.options.executor = threads_for(arrays[0]);
    const ThreadScratch scratch(call.options);
    if (static_cast<Step>(step) == Step::weights) {
      request.read_lse(reader);
      const detail::PairTensor result = reader.array().pairs();
      return detail::attend_to_cache(*held, ids, counts, call, request.mask, &result);
    }
    request.read_results(reader);
    detail::attend_to_cache(*held, ids, counts, call, request.mask);
  });
}

}  // namespace cache
}  // namespace flashway::python
