// The threads that a call runs on.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <functional>
#include <memory>
#include <new>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <tuple>

#include "flashway/detail/helper_threads.h"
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

  /// Whether the threads are already running and wait for jobs, so that small calls are worth
  /// sharing too.
  virtual bool is_awake() const { return false; }

  /// Calls `job(i)` once for each i in [0, count), and returns when all have returned. Any order
  /// on any threads is right, one after another too. Jobs do not throw.
  virtual void run(int count, const std::function<void(int)>& job) = 0;
};

namespace detail {

inline constexpr int max_threads = 4096;

inline int default_thread_count() {
  if (const char* setting = std::getenv("FLASHWAY_NUM_THREADS"); setting && *setting != '\0') {
    const std::string_view text(setting);
    int count = 0;
    const char* parsed = std::from_chars(setting, setting + text.size(), count).ptr;
    require(*parsed == '\0' && count >= 1 && count <= max_threads, "FLASHWAY_NUM_THREADS is \"",
            text, "\"; expected a whole number from 1 to ", max_threads);
    return count;
  }
  const Index given = ProcessCpus().count();
  const Index cpus = given > 0 ? given : std::thread::hardware_concurrency();
  return static_cast<int>(std::clamp<Index>(std::min(cpus, cpu_quota()), 1, max_threads));
}

class DefaultPool final : public Executor {
 public:
  [[gnu::cold]] DefaultPool() {
    const auto unpin = [cpus = ProcessCpus()] { cpus.give_to_this_thread(); };
    for (int count = default_thread_count() - 1; helpers.count() < count;) {
      try {
        helpers.start(count, unpin);
      } catch (const std::exception&) {
        // Some limit is reached. Half of what fits leaves the program room for its own needs.
        count = helpers.count() / 2;
        helpers.stop();
      }
    }
  }

  int threads() const override { return helpers.count() + 1; }
  void run(int count, const std::function<void(int)>& job) override { helpers.run(count, job); }

  HelperThreads helpers;
};

}  // namespace detail

/// A pool of threads. Any number of threads may call it at once, from inside its own jobs too. In a
/// forked child it runs on the calling thread alone.
class ThreadPool final : public Executor {
 public:
  /// `threads` includes the calling thread, which works too. Throws std::system_error if the system
  /// cannot start them all.
  explicit ThreadPool(int threads) {
    detail::require(threads >= 1 && threads <= detail::max_threads, "ThreadPool was given ",
                    threads, " threads; expected 1 to ", detail::max_threads);
    try {
      helpers_->start(threads - 1, [] {});
    } catch (const std::system_error& error) {
      helpers_->stop();
      throw std::system_error(error.code(), "flashway: ThreadPool cannot start " +
                                                std::to_string(threads) + " threads");
    }
  }

  ~ThreadPool() override {
    if (helpers_->forked()) std::ignore = helpers_.release();  // Its threads cannot be joined.
  }

  int threads() const override { return helpers_->count() + 1; }
  void run(int count, const std::function<void(int)>& job) override { helpers_->run(count, job); }

 private:
  std::unique_ptr<detail::HelperThreads> helpers_ = std::make_unique<detail::HelperThreads>();
};

/// The pool of calls that name no executor. It is made on first use, with FLASHWAY_NUM_THREADS
/// threads, or else one for each CPU that the process was given and its container's quota allows.
inline Executor& default_executor() {
  // Its threads end when the program does, or the library that holds this code is unloaded. The
  // pool itself stays, so that later destructors of static objects can still make calls.
  alignas(detail::DefaultPool) static std::byte storage[sizeof(detail::DefaultPool)];
  static auto* const pool = new (storage) detail::DefaultPool;
  static const struct Stopper {
    ~Stopper() { pool->helpers.stop(); }
  } stopper;
  return *pool;
}

}  // namespace flashway
