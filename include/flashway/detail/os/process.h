// The CPUs that the process may use: its affinity and its container's quota.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <string>
#include <vector>

#include "flashway/index.h"

#ifndef _WIN32
#include <unistd.h>
#endif
#ifdef __linux__
#include <sched.h>
#endif

namespace flashway::detail {

/// Changes in a forked child.
inline Index process_id() {
#ifdef _WIN32
  return 0;
#else
  return getpid();
#endif
}

/// How many CPUs' worth of time the process's control groups allow, rounded up. `root` is for
/// tests.
[[gnu::cold]] inline Index cpu_quota(const std::string& root = "") {
  Index least = std::numeric_limits<Index>::max();
  std::ifstream groups(root + "/proc/self/cgroup");
  // Lines are "number:controllers:path", with no controllers in version 2.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    const std::string mount =
        root + (controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    // Any ancestor may set the limit, and a container sees its own group at the top.
    for (path += '/'; !path.empty(); path.resize(path.rfind('/') + 1)) {
      Index quota = 0;
      Index period = 0;
      std::ifstream(mount + path + "cpu.max") >> quota >> period;
      std::ifstream(mount + path + "cpu.cfs_quota_us") >> quota;
      std::ifstream(mount + path + "cpu.cfs_period_us") >> period;
      if (quota > 0 && period > 0) least = std::min(least, ceil_div(quota, period));
      path.pop_back();
    }
  }
  return least;
}

#ifdef __linux__

// Null unless the program has OpenMP.
extern "C" {
[[gnu::weak]] int flashway_openmp_places() __asm__("omp_get_num_places");
[[gnu::weak]] int flashway_openmp_place_size(int place) __asm__("omp_get_place_num_procs");
[[gnu::weak]] void flashway_openmp_place(int place, int* cpus) __asm__("omp_get_place_proc_ids");
}

/// Linux keeps CPUs for each thread and none for the process, so pinning the main thread hides what
/// the process was started with. The initialiser below asks before the program can do so.
inline constinit cpu_set_t cpus_at_start{};

// A library that may be opened on a CPU that it was not built for can run no code as it loads.
#ifndef FLASHWAY_NO_STATIC_INITIALIZER
inline const bool knows_cpus_at_start =
    sched_getaffinity(getpid(), sizeof cpus_at_start, &cpus_at_start) == 0;
#endif

/// The CPUs that the process was given, whichever of its threads are pinned by now.
class ProcessCpus {
 public:
  [[gnu::cold]] ProcessCpus() {
    sched_getaffinity(getpid(), sizeof cpus_, &cpus_);
    CPU_OR(&cpus_, &cpus_, &cpus_at_start);
    // OpenMP may pin the main thread even earlier. Its places are then cut from the first set.
    const bool binds = std::getenv("OMP_PROC_BIND") != nullptr ||
                       std::getenv("OMP_PLACES") != nullptr ||
                       std::getenv("GOMP_CPU_AFFINITY") != nullptr;
    const int places = binds && flashway_openmp_places != nullptr ? flashway_openmp_places() : 0;
    for (int place = 0; place < places; ++place) {
      std::vector<int> members(to_size(flashway_openmp_place_size(place)));
      flashway_openmp_place(place, members.data());
      for (const int cpu : members) CPU_SET(to_size(cpu), &cpus_);
    }
  }

  /// 0 if unknown.
  int count() const { return CPU_COUNT(&cpus_); }

  /// A new thread has only its creator's CPUs.
  void give_to_this_thread() const { sched_setaffinity(0, sizeof cpus_, &cpus_); }

 private:
  cpu_set_t cpus_{};
};

#else

struct ProcessCpus {
  static int count() { return 0; }
  static void give_to_this_thread() {}
};

#endif

}  // namespace flashway::detail
