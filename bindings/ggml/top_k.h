// GGML_OP_TOP_K on the indexer's shortlists. It uses only ggml's public header.
#pragma once

#include <ggml.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <utility>

#include "flashway/indexer.h"
#include "setting.h"
#include "tensors.h"

namespace flashway::ggml {

/// Each back end is built for one instruction set.
namespace kernels = detail::FLASHWAY_BUILD::baseline;

/// An indexer keeps hundreds of keys. Samplers keep fewer tokens, for which ggml's heap is quick,
/// and another order of them would change the token that a seed draws.
inline bool keeps_many(const ggml_tensor& top_k) { return top_k.ne[0] >= 64; }

inline void choose(kernels::Shortlist& list, const float* scores, Index keys,
                   std::int32_t* chosen) {
  constexpr Index tile = detail::word_bits;
  list.clear();
  alignas(64) std::array<float, tile> some{};  // An offer reads a whole, aligned tile.
  for (Index first = 0; first < keys; first += tile) {
    std::copy_n(scores + first, std::min(tile, keys - first), some.begin());
    list.offer(first, detail::low_bits(keys - first), some.data());
  }
  list.cut();
  std::ranges::copy(list.keys(), chosen);
}

/// ggml leaves the order and the ties open. Throws Error for an operation that it does not serve.
inline void top_k(const ggml_tensor& op, const Setting& /*setting*/, Executor& threads,
                  Workspace& workspace) {
  refuse_what_is_new(op, 1, 0);
  const ggml_tensor& scores = *op.src[0];
  const Index keys = scores.ne[0], count = op.ne[0], rows = ggml_nrows(&op);
  require(scores.type == GGML_TYPE_F32 && scores.nb[0] == sizeof(float) &&
              op.type == GGML_TYPE_I32 && ggml_is_contiguous(&op) && count <= keys &&
              rows == ggml_nrows(&scores) && std::in_range<std::int32_t>(keys),
          "top-k is not from contiguous rows of f32 to a contiguous tensor of i32");
  const auto row_at = [&](Index row) {
    const auto* start = static_cast<const std::byte*>(scores.data);
    for (int axis = 1; axis < GGML_MAX_DIMS; row /= scores.ne[axis++])
      start += row % scores.ne[axis] * static_cast<Index>(scores.nb[axis]);
    return reinterpret_cast<const float*>(start);
  };

  detail::Arena arena(&workspace);
  const Index workers = std::min<Index>(threads.threads(), rows);
  auto* const lists = kernels::take_shortlists(arena, workers, count, keys);
  std::atomic<Index> next = 0;
  const auto job = [&](int worker) noexcept {
    auto list = lists[worker];  // Neighbours in the array would share a cache line.
    for (Index row = next++; row < rows; row = next++)
      choose(list, row_at(row), keys, static_cast<std::int32_t*>(op.data) + row * count);
  };
  if (workers == 1) job(0);
  if (workers > 1) threads.run(static_cast<int>(workers), std::cref(job));
}

}  // namespace flashway::ggml
