// K or V, wherever it is stored.
#pragma once

#include "flashway/cpu/kv/slab_reader.h"
#include "flashway/cpu/kv/tensor_reader.h"

namespace flashway::detail {

/// The kernels that turn K or V into floats. Each is null unless the call needs it.
struct Wideners {
  WidenBlocks blocks = nullptr;
  LoadToken cached_token = nullptr;
};

class KvReader {
 public:
  static KvReader of_keys(const Plan& plan, Arena& arena, Wideners widen = {}) {
    return {plan, arena, plan.call.k, widen, &CachedKeys::keys};
  }
  static KvReader of_values(const Plan& plan, Arena& arena, Wideners widen = {}) {
    return {plan, arena, plan.call.v, widen, &CachedKeys::values};
  }

  TensorReader of_tensor;  ///< For a caller's tensor or pages.
  SlabReader of_cache;     ///< For a PagedCache.

  bool is_cached() const { return is_cached_; }

  /// For a PagedCache, this gives only the sizes.
  const Tensor& tensor() const { return of_tensor.tensor(); }

  void prefetch(const Task& task, const Tokens& keys, PrefetchQueue& queue) const {
    is_cached_ ? of_cache.prefetch(task, keys, queue) : of_tensor.prefetch(task, keys, queue);
  }

 private:
  [[gnu::noinline]] KvReader(const Plan& plan, Arena& arena, const Tensor& tensor, Wideners widen,
                             SlabLayout CachedKeys::* side)
      : of_tensor(plan, arena, tensor, widen.blocks),
        of_cache(plan, arena, plan.call.cache != nullptr ? &(plan.call.cache->*side) : nullptr,
                 widen.cached_token),
        is_cached_(plan.call.cache != nullptr) {}

  bool is_cached_;
};

}  // namespace flashway::detail
