// Runs a plan's tasks on its threads.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>

#include "flashway/cpu/schedule/plan.h"
#include "flashway/detail/os/amx.h"

namespace flashway::detail {

/// A `Worker` for each thread, which has the thread's scratch and a `run(task number)`.
template <class Worker>
class Workers {
 public:
  /// Does the last of the call's allocation, so that a failure comes before anything is written.
  template <class... Shared>
  Workers(const Plan& plan, Arena& arena, Shared&... shared)
      : plan_(plan), workers_(arena.take<Worker*>(plan.workers)) {
    for (Index number = 0; number < plan.workers; ++number) {
      workers_[number] = std::construct_at(arena.take<Worker>(1), plan, arena, shared...);
    }
  }

  /// Tasks are claimed in order, so one that waits for an earlier one waits for a running thread.
  /// If a task throws, `on_failure()` has to end all such waiting.
  template <class OnFailure>
  void run(const OnFailure& on_failure) {
    const auto job = [this, &on_failure](int number) noexcept {
      const FloatMode mode;
      const amx::KeptConfiguration registers(plan_.matmul.arithmetic.on_amx);
      try {
        work(*workers_[number]);
      } catch (...) {  // From the user's mask.
        if (!failed_.exchange(true)) failure_ = std::current_exception();
        on_failure();
      }
    };
    if (plan_.workers == 1) job(0);
    if (plan_.workers > 1) plan_.executor->run(static_cast<int>(plan_.workers), std::cref(job));
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void work(Worker& worker) {
    for (Range claimed = claim(); claimed.size() > 0; claimed = claim()) {
      for (Index task = claimed.begin; task < claimed.end && !failed_; ++task) worker.run(task);
    }
  }

  /// Empty when no task is left.
  Range claim() {
    Range tasks{next_, 0};
    do {
      if (tasks.begin == std::ssize(plan_.tasks) || failed_) return {};
      tasks.end = plan_.claim_end(tasks.begin);
    } while (!next_.compare_exchange_weak(tasks.begin, tasks.end));
    return tasks;
  }

  const Plan& plan_;
  Worker** workers_;
  std::atomic<Index> next_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
};

}  // namespace flashway::detail
