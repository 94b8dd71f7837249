// Scratch memory that calls can reuse.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <new>

#include "flashway/index.h"

namespace flashway {
namespace detail {

inline constexpr Index cache_line = 64;

/// Uninitialised, cache-aligned memory that only grows. Growing drops the contents.
class Buffer {
 public:
  std::byte* reserve(Index bytes) {
    if (bytes > size_) {
      memory_.reset();  // First, so that old and new are never held together.
      size_ = 0;
      memory_.reset(static_cast<std::byte*>(::operator new(to_size(bytes), alignment)));
      size_ = bytes;
    }
    return memory_.get();
  }

  Index size() const { return size_; }

 private:
  static constexpr std::align_val_t alignment{cache_line};
  struct Free {
    void operator()(std::byte* memory) const { ::operator delete(memory, alignment); }
  };

  std::unique_ptr<std::byte, Free> memory_;
  Index size_ = 0;
};

struct WorkspaceState {
  Buffer tasks;
  Buffer scratch;
  std::atomic<bool> in_use = false;
};

}  // namespace detail

/// Keeps scratch memory between calls, so that a repeated call does not allocate it again.
/// It serves one call at a time, and refuses a second one.
class Workspace {
 public:
  /// The memory that it holds now.
  Index bytes() const { return state_.tasks.size() + state_.scratch.size(); }

 private:
  friend detail::Access;
  detail::WorkspaceState state_;
};

}  // namespace flashway
