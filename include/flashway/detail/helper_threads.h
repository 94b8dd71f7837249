// Threads that help whoever calls run(). Eigen's pool and its like cannot recover from a thread
// that fails to start, nor go on without threads once a library is being unloaded.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "flashway/detail/os/process.h"

namespace flashway::detail {

class HelperThreads {
 public:
  HelperThreads() = default;
  HelperThreads(const HelperThreads&) = delete;
  HelperThreads& operator=(const HelperThreads&) = delete;
  ~HelperThreads() { stop(); }

  /// Throws if a thread cannot start, and keeps those that did. Each calls `prepare` first.
  template <class Prepare>
  void start(int count, const Prepare& prepare) {
    threads_.reserve(to_size(count));
    for (stopping_ = false; count_ < count; ++count_) {
      threads_.emplace_back([this, prepare] {
        prepare();
        help();
      });
    }
  }

  /// Lets each helper end its job. Calls of run() go on without them.
  void stop() {
    if (forked()) return;
    count_ = 0;
    std::unique_lock lock(mutex_);
    stopping_ = true;
    lock.unlock();
    has_jobs_.notify_all();
    for (std::thread& thread : std::exchange(threads_, {})) {
      thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
    }
  }

  /// A forked child has none of the threads, and may find the mutex locked for good.
  bool forked() const { return process_id() != process_; }
  int count() const { return forked() ? 0 : count_.load(); }

  /// The caller works too, and waits for the jobs and not for the helpers, which may be busy
  /// elsewhere. It allocates nothing.
  void run(int jobs, const std::function<void(int)>& job) {
    const int wanted = std::min(jobs - 1, count());
    if (wanted <= 0) {
      for (int index = 0; index < jobs; ++index) job(index);
      return;
    }
    Batch batch{.job = job, .count = jobs};
    std::unique_lock lock(mutex_);
    batch.older = newest_.exchange(&batch);
    for (int helper = 0; helper < wanted; ++helper) has_jobs_.notify_one();
    while (batch.claimed < batch.count) run_one(batch, lock);
    batch.all_finished.wait(lock, [&] { return batch.finished == batch.count; });
  }

 private:
  /// One call of run(). It is in the list while it has unclaimed jobs.
  struct Batch {
    const std::function<void(int)>& job;
    int count;
    int claimed = 0;
    int finished = 0;
    std::atomic<Batch*> older = nullptr;
    std::condition_variable all_finished{};
  };

  void run_one(Batch& batch, std::unique_lock<std::mutex>& lock) noexcept {
    const int index = batch.claimed++;
    if (batch.claimed == batch.count) {
      std::atomic<Batch*>* link = &newest_;
      while (*link != &batch) link = &link->load()->older;
      *link = batch.older.load();
    }
    lock.unlock();
    batch.job(index);
    lock.lock();
    if (++batch.finished == batch.count) batch.all_finished.notify_one();
  }

  void help() {
    using Clock = std::chrono::steady_clock;
    for (;;) {
      // About what sleeping and waking would take. Calls often follow each other that closely.
      const auto patience = Clock::now() + std::chrono::microseconds(50);
      while (newest_ == nullptr && Clock::now() < patience) std::this_thread::yield();
      std::unique_lock lock(mutex_);
      has_jobs_.wait(lock, [this] { return stopping_ || newest_ != nullptr; });
      if (stopping_) return;
      run_one(*newest_.load(), lock);
    }
  }

  Index process_ = process_id();
  std::vector<std::thread> threads_;
  std::atomic<int> count_ = 0;
  std::mutex mutex_;
  std::condition_variable has_jobs_;
  std::atomic<Batch*> newest_ = nullptr;
  bool stopping_ = false;
};

}  // namespace flashway::detail
