// All that flashway asks of the operating system and the CPU, apart from Highway's targets.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "flashway/index.h"

#ifndef _WIN32
#include <unistd.h>
#endif
#ifdef __linux__
#include <sched.h>
#include <sys/mman.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
#endif

namespace flashway::detail {

/// A hint for memory that is streamed through, which then takes fewer address translations.
inline void ask_for_huge_pages([[maybe_unused]] std::byte* start, [[maybe_unused]] Index bytes) {
#ifdef __linux__
  constexpr std::size_t huge = std::size_t{2} << 20;
  void* aligned = start;
  std::size_t room = to_size(bytes);
  if (std::align(huge, huge, aligned, room) != nullptr)
    madvise(aligned, room / huge * huge, MADV_HUGEPAGE);
#endif
}

/// While it lives, the thread rounds to nearest, keeps subnormals and traps nothing. Then it gets
/// its own mode and flags back.
class WholeFloatMode {
 public:
  WholeFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  WholeFloatMode(const WholeFloatMode&) = delete;
  WholeFloatMode& operator=(const WholeFloatMode&) = delete;
  ~WholeFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

#if defined(__x86_64__) && !defined(_WIN32)

/// The same for the kernels, without the x87 unit, which takes 300 ns to save. Only MinGW's exp and
/// log use that, and the compiler's scalar conversions to f16.
class FloatMode {
 public:
  FloatMode() { set(0x1f80); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;
  ~FloatMode() { set(saved_); }

 private:
  static void set(unsigned mode) {
    std::atomic_signal_fence(std::memory_order_seq_cst);  // No load or store moves across.
    _mm_setcsr(mode);
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }

  unsigned saved_ = _mm_getcsr();
};

#else
using FloatMode = WholeFloatMode;
#endif

enum class CpuMaker { amd, other_x86, apple, other_arm };

/// From the first word of CPUID's vendor name.
constexpr CpuMaker x86_maker(unsigned name) {
  return name == 0x68747541 ? CpuMaker::amd : CpuMaker::other_x86;  // "Auth"
}

/// From the register MIDR_EL1.
constexpr CpuMaker arm_maker(std::uint64_t id) {
  return (id >> 24 & 0xff) == 0x61 ? CpuMaker::apple : CpuMaker::other_arm;
}

inline CpuMaker cpu_maker() {
#ifdef __x86_64__
  unsigned name = 0;
  __get_cpuid_max(0, &name);
  return x86_maker(name);
#elif defined(__APPLE__)
  return CpuMaker::apple;
#else
  std::uint64_t id = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1") >> std::hex >> id;
  return arm_maker(id);
#endif
}

/// For a CPU that is known to run AVX-512.
inline bool has_avx512_vnni() {
#ifdef __x86_64__
  static const bool has = [] {
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (c >> 11 & 1) != 0;
  }();
  return has;
#else
  return false;
#endif
}

/// One core's data caches in bytes, or 0 where the system does not tell.
struct CacheBytes {
  Index level1 = 0;
  Index level2 = 0;
};

inline CacheBytes reported_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  return {sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE)};
#elif defined(__APPLE__)
  const auto ask = [](const char* name) {
    Index bytes = 0;
    std::size_t size = sizeof bytes;
    return sysctlbyname(name, &bytes, &size, nullptr, 0) == 0 ? bytes : 0;
  };
  return {ask("hw.l1dcachesize"), ask("hw.l2cachesize")};
#else
  return {};
#endif
}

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
inline Index cpu_quota(const std::string& root = "") {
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
/// the process was started with. This asks before the program can do so.
inline const cpu_set_t cpus_at_start = []() noexcept {
  cpu_set_t cpus{};
  sched_getaffinity(getpid(), sizeof cpus, &cpus);
  return cpus;
}();

/// The CPUs that the process was given, whichever of its threads are pinned by now.
class ProcessCpus {
 public:
  ProcessCpus() {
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
