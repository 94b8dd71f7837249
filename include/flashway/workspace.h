// Scratch memory that calls can reuse.
#pragma once

#include <atomic>
#include <vector>

#include "flashway/detail/buffer.h"

namespace flashway {
namespace detail {

struct WorkspaceState {
  std::vector<Buffer> chunks;
  std::atomic<bool> in_use = false;
};

}  // namespace detail

/// Keeps scratch memory between calls, so that a repeated call does not allocate it again.
/// It serves one call at a time, and refuses a second one.
class Workspace {
 public:
  /// The memory that it holds now.
  Index bytes() const {
    Index all = 0;
    for (const detail::Buffer& chunk : state_.chunks) all += chunk.size();
    return all;
  }

 private:
  friend detail::Access;
  detail::WorkspaceState state_;
};

}  // namespace flashway
