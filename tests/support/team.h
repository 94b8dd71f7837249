// Threads that all enter an operation, as an engine's do.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "flashway/team.h"

namespace flashway::test {

/// ThreadSanitizer does not follow the std::barrier of libstdc++ 12.
class Barrier {
 public:
  explicit Barrier(int members) : members_(members) {}

  void wait() {
    std::unique_lock lock(mutex_);
    const int round = arrivals_++ / members_;
    if (arrivals_ % members_ == 0) all_came_.notify_all();
    all_came_.wait(lock, [&] { return arrivals_ / members_ > round; });
  }

 private:
  int members_;
  int arrivals_ = 0;
  std::mutex mutex_;
  std::condition_variable all_came_;
};

/// Calls body(TeamMember) on so many threads. Member 0 is the caller.
template <class Body>
void on_each_member(int members, const Body& body) {
  Barrier barrier(members);
  void* shared = nullptr;
  const auto enter = [&](int number) {
    body(TeamMember{number, members, [&] { barrier.wait(); }, &shared});
  };
  std::vector<std::thread> others;
  for (int number = 1; number < members; ++number) others.emplace_back(enter, number);
  enter(0);
  for (std::thread& other : others) other.join();
}

}  // namespace flashway::test
