// Carves a call's scratch memory out of a Workspace.
#pragma once

#include <cstddef>

#include "flashway/blocks.h"
#include "flashway/cpu/simd/routines.h"
#include "flashway/workspace.h"

namespace flashway::detail {

/// Holds the caller's Workspace, or one of its own, for the length of a call.
class WorkspaceLease {
 public:
  explicit WorkspaceLease(Workspace* given)
      : state_(Access::state(given != nullptr ? *given : own_)) {
    require(!state_.in_use.exchange(true),
            "the Workspace is in use by another call; expected one for each concurrent call");
  }
  WorkspaceLease(const WorkspaceLease&) = delete;
  WorkspaceLease& operator=(const WorkspaceLease&) = delete;
  ~WorkspaceLease() { state_.in_use = false; }

  WorkspaceState* operator->() const { return &state_; }

 private:
  Workspace own_;
  WorkspaceState& state_;
};

/// An odd number of cache lines, so that the rows of a block spread over all cache sets.
constexpr Index pitch_for(Index words) { return round_up(words, widest_vector) | widest_vector; }

/// Equal blocks of scratch, one for each panel of a task.
struct Blocks {
  float* data;
  Index rows;
  Index pitch;

  Matrix operator[](Index number) const { return {data + number * rows * pitch, pitch}; }
};

/// Hands out aligned, uninitialised arrays. Without memory it hands out nulls and only measures, so
/// one constructor both sizes and lays out the scratch.
class Arena {
 public:
  explicit Arena(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(Index count, Index times = 1) {
    const Index bytes = checked_product({count, times, sizeof(T), 2}, "the scratch memory") / 2;
    T* const array = memory_ != nullptr ? reinterpret_cast<T*>(memory_ + used_) : nullptr;
    require(!__builtin_add_overflow(used_, round_up(bytes, cache_line), &used_),
            "the scratch memory overflows 63 bits");
    return array;
  }

  Blocks blocks(Index count, Index rows, Index words) {
    return {take<float>(count * rows, pitch_for(words)), rows, pitch_for(words)};
  }

  /// For rows that are only streamed through, and may be as many as a sequence's keys.
  Blocks dense_blocks(Index count, Index rows, Index words) {
    const Index pitch = round_up(words, widest_vector);
    return {take<float>(count * rows, pitch), rows, pitch};
  }

  Matrix matrix(Index rows, Index words) { return {blocks(1, rows, words).data, pitch_for(words)}; }

  /// [channel][lane] panels. The padding of the head size lies at the end of each, out of the way.
  Blocks panels(Index count, Index dim, Index per_word = 1) {
    const Index rows = padded_head_dim(dim) / per_word;
    return {take<float>(count * rows, panel_lanes), rows, panel_lanes};
  }

  /// A [key][lane] tile. Routines write whole groups of rows.
  float* tile(Index keys) { return take<float>(round_up(keys, widest_vector), panel_lanes); }

  Index used() const { return used_; }

 private:
  std::byte* memory_;
  Index used_ = 0;
};

}  // namespace flashway::detail
