// The threads that a call runs on.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <condition_variable>
#include <cstdlib>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
#include <string_view>
#include <thread>
#include <unsupported/Eigen/CXX11/ThreadPool>

#include "flashway/error.h"

namespace flashway {

/// Implement this to run flashway on a thread pool of your own.
class Executor {
 public:
  Executor() = default;
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  virtual ~Executor() = default;

  /// How many jobs can run at once; at least 1.
  virtual int threads() const = 0;

  /// Calls `job(i)` once for each i in [0, count), and returns when all have returned. Any order
  /// on any threads is right, one after another too. Jobs do not throw.
  virtual void run(int count, const std::function<void(int)>& job) = 0;
};

/// An Executor over Eigen's thread pool. Any number of threads may call it at once, from inside
/// its own jobs too. In a forked child it runs on the calling thread alone.
class ThreadPool final : public Executor {
 public:
  /// `threads` includes the calling thread, which works too.
  explicit ThreadPool(int threads) : threads_(threads) {
    detail::require(threads >= 1 && threads <= max_threads, "ThreadPool was given ", threads,
                    " threads; expected 1 to ", max_threads);
    if (threads > 1) helpers_ = std::make_unique<Eigen::ThreadPool>(threads - 1);
  }

  ~ThreadPool() override {
    // A forked child has no helper threads, and joining them would never return.
    if (forked()) std::ignore = helpers_.release();
  }

  int threads() const override { return forked() ? 1 : threads_; }

  void run(int count, const std::function<void(int)>& job) override {
    // The caller waits for the jobs and not for the helpers, which may be busy elsewhere. One that
    // starts late finds no job left, so only the batch has to outlive this call.
    std::shared_ptr<Batch> batch;
    try {
      batch = std::make_shared<Batch>(count, &job);
      for (int helper = std::min(count, threads()) - 1; helper > 0; --helper) {
        helpers_->Schedule([batch] { batch->work(); });
      }
    } catch (const std::bad_alloc&) {
      // Results may be partly written, so the call has to go on: with the helpers that it has.
      if (batch == nullptr) return Batch(count, &job).work();
    }
    batch->work();
    batch->wait();
  }

 private:
  static constexpr int max_threads = 4096;

  class Batch {
   public:
    Batch(int count, const std::function<void(int)>* job) : count_(count), job_(job) {}

    void work() {
      for (int index = next_++; index < count_; index = next_++) {
        (*job_)(index);
        const std::scoped_lock lock(mutex_);
        if (++finished_ == count_) all_finished_.notify_one();
      }
    }

    void wait() {
      std::unique_lock lock(mutex_);
      all_finished_.wait(lock, [this] { return finished_ >= count_; });
    }

   private:
    int count_;
    const std::function<void(int)>* job_;
    std::atomic<int> next_ = 0;
    int finished_ = 0;
    std::mutex mutex_;
    std::condition_variable all_finished_;
  };

  bool forked() const { return getpid() != process_; }

  int threads_;
  pid_t process_ = getpid();
  std::unique_ptr<Eigen::ThreadPool> helpers_;
};

namespace detail {

inline int default_thread_count() {
  if (const char* setting = std::getenv("FLASHWAY_NUM_THREADS"); setting && *setting != '\0') {
    const std::string_view text(setting);
    int count = 0;
    const char* parsed = std::from_chars(setting, setting + text.size(), count).ptr;
    require(*parsed == '\0' && count >= 1, "FLASHWAY_NUM_THREADS is \"", text,
            "\"; expected a whole number from 1 up");
    return count;
  }
#ifdef __linux__
  if (cpu_set_t cpus; sched_getaffinity(getpid(), sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace detail

/// The pool of calls that name no executor. It is made on first use, with FLASHWAY_NUM_THREADS
/// threads, or else one for each CPU that the process may run on.
inline Executor& default_executor() {
  // Never destroyed, so that destructors of static objects can still make calls.
  static auto* const pool = new ThreadPool(detail::default_thread_count());
  return *pool;
}

}  // namespace flashway
