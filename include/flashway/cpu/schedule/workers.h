// Runs a plan's tasks on its threads.
#pragma once

#include <atomic>
#include <exception>
#include <functional>

#include "flashway/cpu/schedule/plan.h"
#include "flashway/cpu/schedule/scratch.h"

namespace flashway::detail {

/// Where the scratch of a call lies: what its `Worker`s share, then each one's own.
/// Both are built by constructors that only take arrays from an Arena.
template <class Worker>
class Crew {
  using Shared = typename Worker::Shared;

 public:
  /// Does all of the call's allocation, so that a failure comes before anything is written.
  template <class... Arguments>
  Crew(const Plan& plan, Buffer& memory, const Arguments&... arguments)
      : plan_(plan), arena_(reserve(memory, arguments...)), shared_(plan, arena_, arguments...) {}

  Shared& shared() { return shared_; }

  /// Tasks are claimed in order, so one that waits for an earlier one waits for a running thread.
  void run() {
    if (plan_.tasks.empty()) return;
    own_memory_ = arena_.take<std::byte>(own_bytes_, plan_.workers);
    if (plan_.workers == 1) {
      work(0);
    } else {
      plan_.executor->run(static_cast<int>(plan_.workers), [this](int worker) { work(worker); });
    }
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  template <class... Arguments>
  std::byte* reserve(Buffer& memory, const Arguments&... arguments) {
    Arena all;
    Shared shared(plan_, all, arguments...);
    Arena own;
    [[maybe_unused]] const Worker worker(plan_, own, shared);
    own_bytes_ = own.used();
    all.take<std::byte>(own_bytes_, plan_.workers);
    return memory.reserve(all.used());
  }

  void work(Index number) noexcept {
    const FloatMode mode;
    try {
      Arena arena(own_memory_ + number * own_bytes_);
      Worker worker(plan_, arena, shared_);
      for (Index task = next_.fetch_add(plan_.run); task < std::ssize(plan_.tasks) && !failed_;) {
        worker.run(task);
        if (++task % plan_.run == 0) task = next_.fetch_add(plan_.run);
      }
    } catch (...) {  // From the user's mask.
      if (!failed_.exchange(true)) failure_ = std::current_exception();
      if constexpr (requires { shared_.abandon(); }) shared_.abandon();
    }
  }

  const Plan& plan_;
  Index own_bytes_ = 0;
  Arena arena_;
  Shared shared_;
  std::byte* own_memory_ = nullptr;
  std::atomic<Index> next_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
};

}  // namespace flashway::detail
