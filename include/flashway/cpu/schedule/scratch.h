// Carves a call's scratch memory out of a Workspace.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>

#include "flashway/blocks.h"
#include "flashway/cpu/schedule/tuning.h"
#include "flashway/workspace.h"

namespace flashway::detail {

/// An odd number of cache lines, so that the rows of a block spread over all cache sets.
constexpr Index pitch_for(Index cells) { return round_up(cells, widest_vector) | widest_vector; }

/// Equal matrices, one after another.
struct Matrices {
  float* data;
  Index rows;
  Index pitch;

  Matrix operator[](Index number) const { return {data + number * rows * pitch, pitch}; }
};

/// Hands out aligned, uninitialised arrays from the caller's Workspace, or from one of its own,
/// which it holds for the length of a call. A repeated call finds all chunks as it needs them.
class Arena {
 public:
  explicit Arena(Workspace* given) : state_(Access::state(given != nullptr ? *given : own_)) {
    require(!state_.in_use.exchange(true),
            "the Workspace is in use by another call; expected one for each concurrent call");
  }
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() { state_.in_use = false; }

  /// Null for an empty array.
  template <class T>
  T* take(Index count, Index times = 1) {
    static_assert(std::is_trivially_destructible_v<T>);
    return reinterpret_cast<T*>(take_bytes(count, times, sizeof(T)));
  }

  template <class T>
  T* take_filled(Index count, const T& value) {
    T* const array = take<T>(count);
    std::uninitialized_fill_n(array, count, value);
    return array;
  }

  [[gnu::noinline]] Matrices matrices(Index count, Index rows, Index cells) {
    return {take<float>(count * rows, pitch_for(cells)), rows, pitch_for(cells)};
  }

  /// For rows that are only streamed through, and may be as many as a sequence's keys.
  Matrices dense_matrices(Index count, Index rows, Index cells) {
    const Index pitch = round_up(cells, widest_vector);
    return {take<float>(count * rows, pitch), rows, pitch};
  }

  Matrix matrix(Index rows, Index cells) { return matrices(1, rows, cells)[0]; }

  /// [channel][lane] panels. The padding of the head size lies at the end of each, out of the way.
  Matrices panels(Index count, Index dim) { return panels_of(count, padded_head_dim(dim)); }
  Matrices panels_of(Index count, Index rows) {
    return {take<float>(count * rows, panel_lanes), rows, panel_lanes};
  }

  /// A [key][lane] tile. Kernels write whole groups of rows, and may spill over by a vector.
  [[gnu::noinline]] float* tile(Index keys) {
    return take<float>(keys > 0 ? round_up(keys, widest_vector) * panel_lanes + widest_vector : 0);
  }

 private:
  /// Not inlined, as the matmuls that call it are compiled for each instruction set.
  [[gnu::noinline]] std::byte* take_bytes(Index count, Index times, Index size) {
    // The factor 2 leaves room to round up.
    const Index bytes =
        round_up(checked_product({count, times, size, 2}, "the scratch memory") / 2, cache_line);
    if (bytes == 0) return nullptr;
    if (bytes > left_) {
      if (next_chunk_ == state_.chunks.size()) state_.chunks.emplace_back();
      Buffer& chunk = state_.chunks[next_chunk_++];
      const Index step =
          std::clamp(2 * held_, tuning::first_chunk_bytes, tuning::largest_chunk_step);
      free_ = chunk.reserve(bytes > chunk.size() ? std::max(bytes, step) : bytes);
      left_ = chunk.size();
      held_ += left_;
    }
    left_ -= bytes;
    return std::exchange(free_, free_ + bytes);
  }

  Workspace own_;
  WorkspaceState& state_;
  std::size_t next_chunk_ = 0;
  std::byte* free_ = nullptr;
  Index left_ = 0;
  Index held_ = 0;
};

}  // namespace flashway::detail
