// Makes tasks add to shared sums in task order, so that the bits do not depend on the threads.
//
// Every task walks its keys upward and says how far it has come. Before adding to some keys, a task
// waits until the earlier tasks that share them have moved on. It follows them a block behind, so
// all threads stay busy even on one sequence with one KV head.
#pragma once

#include <condition_variable>
#include <exception>
#include <limits>
#include <mutex>

#include "flashway/cpu/schedule/scratch.h"

namespace flashway::detail {

class OrderedReduction {
 public:
  /// Two places after the last key. Between them a task adds what belongs to no key.
  static constexpr Index finished = std::numeric_limits<Index>::max();
  static constexpr Index past_all_keys = finished - 1;

  OrderedReduction(Index tasks, Arena& arena) : reached_(arena.take_filled<Index>(tasks, 0)) {}

  /// Says that `task` will add to no key before `key`, and wakes those who waited for just that.
  void advance(Index task, Index key) {
    const std::scoped_lock lock(mutex_);
    reached_[task] = key;
    release([&](const Waiter& waiter) { return waiter.earlier == task && waiter.end <= key; });
  }

  /// Waits until each earlier task for which `shares(its number)` holds is past the keys before
  /// `end`.
  template <class Shares>
  void wait(Index task, Index end, const Shares& shares) {
    wait(task, end, shares, oldest_);
  }

  /// The same among the tasks from `oldest` on, which it moves past those that have finished.
  template <class Shares>
  void wait(Index task, Index end, const Shares& shares, Index& oldest) {
    std::unique_lock lock(mutex_);
    while (oldest < task && reached_[oldest] == finished) ++oldest;
    // The latest first: it has mostly waited for the others, so one sleep is enough.
    for (Index earlier = task - 1; earlier >= oldest && !abandoned_; --earlier) {
      if (reached_[earlier] >= end || !shares(earlier)) continue;
      Waiter waiter{earlier, end, waiters_};
      waiters_ = &waiter;
      waiter.wakes.wait(lock, [&] { return waiter.released; });
    }
    if (abandoned_) throw Abandoned();
  }

  /// Releases all who wait, after a task has failed.
  void abandon() {
    const std::scoped_lock lock(mutex_);
    abandoned_ = true;
    release([](const Waiter& /*waiter*/) { return true; });
  }

 private:
  /// Unwinds a waiting task. The caller gets the failure that caused it.
  struct Abandoned : std::exception {};

  /// A waiting task. It lives on its thread's stack, and is in the list until it is released.
  struct Waiter {
    Index earlier;
    Index end;
    Waiter* next;
    bool released = false;
    std::condition_variable wakes{};
  };

  template <class MayGo>
  void release(const MayGo& may_go) {
    for (Waiter** link = &waiters_; *link != nullptr;) {
      Waiter& waiter = **link;
      if (!may_go(waiter)) {
        link = &waiter.next;
        continue;
      }
      *link = waiter.next;
      waiter.released = true;
      waiter.wakes.notify_one();
    }
  }

  Index* reached_;
  Index oldest_ = 0;  ///< All tasks before this one are finished.
  bool abandoned_ = false;
  std::mutex mutex_;
  Waiter* waiters_ = nullptr;
};

}  // namespace flashway::detail
