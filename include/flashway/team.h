// Runs calls on an engine's own threads, where all of them enter each operation together.
#pragma once

#include <concepts>
#include <functional>
#include <thread>

#include "flashway/executor.h"

namespace flashway {

/// What one thread knows of its team.
struct TeamMember {
  int number = 0;  ///< From 0, and different for each member.
  int members = 1;
  /// Returns once every member has called it, and makes their earlier writes visible to all.
  std::function<void()> barrier{};
  /// Room for one pointer, the same for all members. It needs no initial value.
  void** shared = nullptr;
};

namespace detail {

/// It lives on the stack of member 0, which writes to it only while the others wait at the barrier.
class TeamExecutor final : public Executor {
 public:
  explicit TeamExecutor(const TeamMember& leader) : leader_(leader) {}

  int threads() const override { return leader_.members; }
  bool is_awake() const override { return true; }

  void run(int count, const std::function<void(int)>& job) override {
    // Only member 0 may come to the barrier, and not from inside a job.
    if (std::this_thread::get_id() != leaders_thread_ || job_ != nullptr || count <= 1) {
      for (int number = 0; number < count; ++number) job(number);
      return;
    }
    job_ = &job;
    count_ = count;
    leader_.barrier();
    do_share_of(leader_);
    job_ = nullptr;
  }

  /// For the other members, once they have passed the first barrier. Returns what dismiss() got.
  bool serve(const TeamMember& member) const {
    for (; job_ != nullptr; member.barrier()) do_share_of(member);
    const bool succeeded = succeeded_;
    member.barrier();
    return succeeded;
  }

  /// The second barrier keeps this object, and the shared pointer, until all have read them.
  void dismiss(bool succeeded) {
    succeeded_ = succeeded;
    leader_.barrier();
    leader_.barrier();
  }

 private:
  void do_share_of(const TeamMember& member) const {
    for (Index number = member.number; number < count_; number += member.members) {
      (*job_)(static_cast<int>(number));
    }
    member.barrier();
  }

  const TeamMember& leader_;
  std::thread::id leaders_thread_ = std::this_thread::get_id();
  const std::function<void(int)>* job_ = nullptr;
  int count_ = 0;
  bool succeeded_ = false;
};

}  // namespace detail

/// Every member of a team calls this at the same point. Member 0 then calls `lead` with an Executor
/// of the whole team, for any number of calls, and the others work for it until `lead` returns.
/// If `lead` throws, member 0 gets the exception and the others get false.
template <std::invocable<Executor&> Lead>
bool run_on_team(const TeamMember& member, const Lead& lead) {
  detail::require(1 <= member.members && member.members <= detail::max_threads &&
                      0 <= member.number && member.number < member.members,
                  "TeamMember is number ", member.number, " of ", member.members,
                  "; expected 1 to ", detail::max_threads, " members, numbered from 0");
  detail::require(member.barrier != nullptr && member.shared != nullptr,
                  "TeamMember needs a barrier, and room for a shared pointer");
  if (member.number != 0) {
    member.barrier();
    return static_cast<const detail::TeamExecutor*>(*member.shared)->serve(member);
  }
  detail::TeamExecutor team(member);
  *member.shared = &team;
  try {
    lead(static_cast<Executor&>(team));
  } catch (...) {
    team.dismiss(false);
    throw;
  }
  team.dismiss(true);
  return true;
}

}  // namespace flashway
