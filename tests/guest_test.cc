// Manners in other people's programs: floating-point modes, limits, pinning and quotas.
#include <sched.h>
#include <sys/resource.h>

#include <cfenv>
#include <filesystem>
#include <fstream>
#include <latch>

#include "flashway/cpu/simd/targets.h"
#include "flashway/kv_cache.h"
#include "flashway/reference.h"
#include "support/dense.h"
#include "support/new_process.h"
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace flashway::test {
namespace {

constexpr Sizes threaded{.queries = 600, .keys = 600, .heads = 2, .kv_heads = 1};

/// Rounds upward and, on x86, flushes subnormals.
void set_unusual_mode() {
  std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  _mm_setcsr(_mm_getcsr() | 0x8040);
#endif
}

bool is_unusual_mode() {
#ifdef __x86_64__
  return (_mm_getcsr() & 0xe040) == 0xc040;
#else
  return std::fegetround() == FE_UPWARD;
#endif
}

TEST(FloatMode, NoThreadsModeChangesTheBitsAndEachGetsItsOwnBack) {
  Dense want(threaded);
  Dense got(threaded);
  for (Dense<float>* p : {&want, &got}) multiply(1e-39f, p->v);
  ASSERT_TRUE(want.is_right(Causal{}));
  ThreadPool born_usual(2);
  set_unusual_mode();
  ThreadPool born_unusual(2);
  for (ThreadPool* pool : {&born_usual, &born_unusual}) {
    got.run(Causal{}, {.executor = pool});
    EXPECT_TRUE(same_bits(got.out, want.out) && same_bits(got.lse, want.lse) &&
                same_bits(got.d_k, want.d_k) && same_bits(got.d_v, want.d_v));
  }
  std::latch both(2);
  born_unusual.run(2, [&](int /*job*/) {
    both.arrive_and_wait();
    EXPECT_TRUE(is_unusual_mode());
  });
  std::fesetenv(FE_DFL_ENV);
}

TEST(FloatMode, FiniteInputsTrapNothingAndRaiseNoFlag) {
  Dense p(threaded);
  Dense part(threaded);
  multiply(1e5f, part.k);
  KVCache<f16> cache({.kv_heads = 1, .dim = 32, .v_dim = 16});
  const Options options{.positions = Positions::offset(-3)};  // Some rows see no key.
  std::feclearexcept(FE_ALL_EXCEPT);
  feenableexcept(FE_INVALID | FE_OVERFLOW | FE_DIVBYZERO | FE_UNDERFLOW);
  p.run(Causal{}, options);
  const bool right = reference::check_forward(p.in, p.result, Causal{}, options).tensors[0].ok();
  part.run(Causal{}, options);
  merge(p.result, part.result);
  cache.append(part.in.k, part.in.v);
  const int flags = std::fetestexcept(FE_ALL_EXCEPT);
  std::fesetenv(FE_DFL_ENV);
  EXPECT_TRUE(right);
  EXPECT_EQ(flags, 0);
}

TEST(DefaultPoolDeathTest, ThreadsThatCannotStartAreAnErrorOrAreDoneWithout) {
#ifdef FLASHWAY_SANITIZED
  GTEST_SKIP() << "sanitizers need more address space than the limit leaves";
#endif
  expect_in_a_new_process([] {
    Dense p(threaded);
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlim_t bytes = pages * static_cast<rlim_t>(sysconf(_SC_PAGESIZE)) + (300 << 20);
    const rlimit limit{bytes, bytes};
    setrlimit(RLIMIT_AS, &limit);
    try {
      const ThreadPool pool(4000);
      return false;
    } catch (const std::system_error& error) {
      if (!std::string(error.what()).starts_with("flashway: ThreadPool cannot start 4000"))
        return false;
    }
    setenv("FLASHWAY_NUM_THREADS", "4000", 1);
    const int threads = default_executor().threads();
    p.run();
    return 1 < threads && threads < 4000 && std::isfinite(p.d_k.back());
  });
}

int own_cpus() {
  cpu_set_t cpus;
  sched_getaffinity(0, sizeof cpus, &cpus);
  return CPU_COUNT(&cpus);
}

TEST(DefaultPoolDeathTest, APinnedFirstCallerDoesNotPinThePool) {
  if (own_cpus() == 1 || detail::cpu_quota() == 1) GTEST_SKIP() << "needs two CPUs";
  expect_in_a_new_process([] {
    const int given = own_cpus();
    cpu_set_t one{};
    CPU_SET(static_cast<std::size_t>(sched_getcpu()), &one);
    sched_setaffinity(0, sizeof one, &one);
    unsetenv("FLASHWAY_NUM_THREADS");
    if (default_executor().threads() != std::min<Index>(given, detail::cpu_quota())) return false;
    std::latch both(2);
    std::atomic<int> cpus = 0;
    default_executor().run(2, [&](int /*job*/) {
      both.arrive_and_wait();
      cpus += own_cpus();
    });
    return cpus == 1 + given;
  });
}

TEST(DefaultPool, FollowsTheQuotaOfItsControlGroups) {
  const std::filesystem::path root = testing::TempDir() + "flashway_" + std::to_string(getpid());
  const auto quota_with = [&](std::initializer_list<std::pair<const char*, const char*>> files) {
    for (const auto& [name, text] : files) {
      std::filesystem::create_directories((root / name).parent_path());
      std::ofstream(root / name) << text;
    }
    const Index quota = detail::cpu_quota(root);
    std::filesystem::remove_all(root);
    return quota;
  };
  constexpr Index none = std::numeric_limits<Index>::max();
  const char* const own = "proc/self/cgroup";
  EXPECT_EQ(quota_with({}), none);
  EXPECT_EQ(quota_with({{own, "0::/\n"}, {"sys/fs/cgroup/cpu.max", "max 100000\n"}}), none);
  EXPECT_EQ(quota_with({{own, "0::/\n"}, {"sys/fs/cgroup/cpu.max", "200000 100000\n"}}), 2);
  EXPECT_EQ(quota_with({{own, "0::/pod/box\n"},
                        {"sys/fs/cgroup/pod/box/cpu.max", "800000 100000\n"},
                        {"sys/fs/cgroup/pod/cpu.max", "250000 100000\n"}}),
            3);
  const char* const version_1 = "5:cpuset:/a\n4:cpu,cpuacct:/docker/box\n";
  for (const auto& [text, want] : {std::pair{"50000\n", Index{1}}, {"-1\n", none}}) {
    EXPECT_EQ(quota_with({{own, version_1},
                          {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", text},
                          {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}),
              want);
  }
}

TEST(Bf16Product, IsChosenByTheMakerOfTheCpu) {
  using detail::arm_maker, detail::x86_maker;
  const auto vendor = [](const char (&name)[13]) {
    return x86_maker(std::bit_cast<unsigned>(std::array{name[0], name[1], name[2], name[3]}));
  };
  const std::tuple<const char*, detail::CpuMaker, bool> table[] = {
      {"Zen 4 and 5", vendor("AuthenticAMD"), true},
      {"Sapphire Rapids", vendor("GenuineIntel"), false},
      {"Apple M2", arm_maker(0x611f0330), false},
      {"Neoverse V1", arm_maker(0x411fd401), true},
      {"Neoverse V2", arm_maker(0x410fd4f0), true}};
  for (const auto& [name, maker, is_faster] : table) {
    EXPECT_EQ(detail::bf16_product_is_faster(maker), is_faster) << name;
  }
}

}  // namespace
}  // namespace flashway::test
