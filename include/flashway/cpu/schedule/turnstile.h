// Makes tasks add to shared sums in task order, so that the bits do not depend on the threads.
//
// Every task walks its keys upward and says how far it has come. Before adding to some keys, a task
// waits until the earlier tasks that share them have moved on. It follows them a block behind, so
// all threads stay busy even on one sequence with one KV head.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <limits>
#include <mutex>

#include "flashway/cpu/schedule/scratch.h"

namespace flashway::detail {

class Turnstile {
 public:
  static constexpr Index past_all_keys = std::numeric_limits<Index>::max();

  Turnstile(Index tasks, Arena& arena) : reached_(arena.take_filled<Index>(tasks, 0)) {}

  /// Says that `task` will add to no key before `key`.
  void advance(Index task, Index key) {
    const std::scoped_lock lock(mutex_);
    reached_[task] = key;
    moved_.notify_all();
  }

  /// Waits until each earlier task for which `shares(its number)` holds is past the keys before
  /// `end`.
  template <class Shares>
  void wait(Index task, Index end, const Shares& shares) {
    std::unique_lock lock(mutex_);
    while (oldest_ < task && reached_[oldest_] == past_all_keys) ++oldest_;
    for (Index earlier = oldest_; earlier < task; ++earlier) {
      if (reached_[earlier] >= end || !shares(earlier)) continue;
      moved_.wait(lock, [&] { return abandoned_ || reached_[earlier] >= end; });
      if (abandoned_) throw Abandoned();
    }
  }

  /// Releases all who wait, after a task has failed.
  void abandon() {
    const std::scoped_lock lock(mutex_);
    abandoned_ = true;
    moved_.notify_all();
  }

 private:
  /// Unwinds a waiting task. The caller gets the failure that caused it.
  struct Abandoned : std::exception {};

  Index* reached_;
  Index oldest_ = 0;  ///< All tasks before this one are done.
  bool abandoned_ = false;
  std::mutex mutex_;
  std::condition_variable moved_;
};

}  // namespace flashway::detail
