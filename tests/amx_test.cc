// Which calls take AMX, and their manners towards its other users. The numerics tests cover its
// results. Most of these need a CPU with AMX, or ./run test-amx.
#if defined(__x86_64__) && defined(__linux__)

#include <sys/time.h>
#include <sys/wait.h>

#include <csignal>
#include <latch>

#include "flashway/paged_cache.h"
#include "support/dense.h"
#include "support/new_process.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

using TileConfiguration = std::array<std::uint8_t, 64>;

TileConfiguration tile_configuration() {
  TileConfiguration now{};
  asm volatile("sttilecfg (%0)" : : "r"(now.data()) : "memory");
  return now;
}

void load_tile_configuration(const TileConfiguration& wanted) {
  asm volatile("ldtilecfg (%0)" : : "r"(wanted.data()) : "memory");
}

/// Another library's: one register, of 3 rows of 8 bytes.
constexpr TileConfiguration foreign_configuration = [] {
  TileConfiguration bytes{1};
  bytes[16] = 8;
  bytes[48] = 3;
  return bytes;
}();

bool has_permission() {
  std::uint64_t granted = 0;
  syscall(SYS_arch_prctl, 0x1022, &granted);  // ARCH_GET_XCOMP_PERM
  return (granted >> 18 & 1) != 0;
}

/// Looks at AMX's first register between a tile's product and its softmax. Only products write it.
template <class Run>
bool products_run_on_amx(const Run& run) {
  bool saw_a_product = false;
  const ScoreFunction look(
      [&](float score, Index, Index, Index, Index) {
        if (saw_a_product || tile_configuration()[0] == 0) return score;
        std::array<float, 256> sums{};
        asm volatile("tilestored %%tmm0, (%0,%1)" : : "r"(sums.data()), "r"(Index{64}) : "memory");
        saw_a_product = sums[0] != 0;
        return score;
      },
      [](float, Index, Index, Index, Index) { return 1.0f; });
  ThreadPool alone(1);
  run(Options{.executor = &alone, .score = &look});
  return saw_a_product;
}

template <class T>
bool forward_runs_on_amx(const Sizes& sizes, Precision precision = Precision::tensor) {
  Dense<T> p(sizes);
  return products_run_on_amx([&](Options options) {
    options.positions = Positions::bottom_right();
    options.precision = precision;
    forward(p.in, p.result, Full{}, options);
  });
}

constexpr Sizes small_prompt{.queries = 40, .keys = 40, .heads = 1, .kv_heads = 1};
/// With enough work for three threads.
constexpr Sizes shared_prompt{.queries = 330, .keys = 330, .heads = 4, .kv_heads = 1};

class Amx : public testing::Test {
 protected:
  void SetUp() override {
    if (!multiplies_on_amx()) GTEST_SKIP() << "needs AMX; ./run test-amx emulates it";
  }
};
using AmxDeathTest = Amx;

TEST_F(Amx, TakesBf16TensorsAndPrecisionsAndNoOthers) {
  EXPECT_TRUE(forward_runs_on_amx<bf16>(small_prompt));
  EXPECT_TRUE(forward_runs_on_amx<float>(small_prompt, Precision::bf16));
  EXPECT_TRUE(forward_runs_on_amx<f16>(small_prompt, Precision::bf16));
  EXPECT_FALSE(forward_runs_on_amx<float>(small_prompt));
  EXPECT_FALSE(forward_runs_on_amx<f16>(small_prompt));
  EXPECT_FALSE(forward_runs_on_amx<bf16>(small_prompt, Precision::int16));

  Dense<bf16> p(small_prompt);
  p.run();
  EXPECT_TRUE(products_run_on_amx(
      [&](const Options& options) { backward(p.in, p.result, p.d, Full{}, options); }));
}

TEST_F(Amx, DecodesAGroupOfMoreThanEightRows) {
  for (const Index heads : {1, 8, 9, 16}) {
    const Sizes step{.queries = 1, .keys = 100, .heads = heads, .kv_heads = 1};
    EXPECT_EQ(forward_runs_on_amx<bf16>(step), heads > 8) << heads;

    Dense<bf16> p(step);
    for (const CacheType type : {CacheType::bf16, CacheType::f32}) {
      PagedCache cache(
          {.kv_heads = 1, .dim = step.dim, .v_dim = step.v_dim, .keys = type, .values = type});
      const Index sequence = cache.add_sequence();
      cache.append(sequence, p.in.k, p.in.v);
      const auto attend = [&](const Options& options) {
        cache.attend<bf16>({p.in.q, Ints(&sequence, 1)}, p.result, Full{}, options);
      };
      EXPECT_EQ(products_run_on_amx(attend), heads > 8 && type == CacheType::bf16) << heads;
    }
  }
}

TEST_F(Amx, EachThreadKeepsItsConfigurationAlsoAfterAnException) {
  constexpr int threads = 3;
  ThreadPool pool(threads);
  const auto on_each_thread = [&](const auto& job) {
    std::latch all(threads);
    pool.run(threads, [&](int /*number*/) {
      all.arrive_and_wait();
      job();
    });
  };
  Dense<bf16> p(shared_prompt);
  // Each thread waits for the others in its first tile, so that all have configured AMX.
  std::atomic<int> arrived = 0;
  bool throws = false;
  const auto meet = [&](float score, Index, Index, Index, Index) {
    if (arrived < threads) ++arrived;
    while (arrived < threads) std::this_thread::yield();
    if (throws) throw std::runtime_error("from the score function");
    return score;
  };
  const ScoreFunction score(meet, [](float, Index, Index, Index, Index) { return 1.0f; });
  const Options options{.executor = &pool, .score = &score};

  for (const TileConfiguration& own : {foreign_configuration, TileConfiguration{}}) {
    on_each_thread([&] { load_tile_configuration(own); });
    for (const bool fails : {false, true}) {
      for (const bool is_backward : {false, true}) {
        arrived = 0;
        throws = fails;
        const auto call = [&] {
          is_backward ? backward(p.in, p.result, p.d, Causal{}, options)
                      : forward(p.in, p.result, Causal{}, options);
        };
        if (fails) {
          EXPECT_THROW(call(), std::runtime_error);
        } else {
          call();
        }
        on_each_thread([&] { EXPECT_EQ(tile_configuration(), own) << fails << is_backward; });
      }
    }
  }
}

template <class T>
bool have_same_bits(const Dense<T>& a, const Dense<T>& b) {
  return same_bits(a.out, b.out) && same_bits(a.d_q, b.d_q) && same_bits(a.d_k, b.d_k) &&
         same_bits(a.d_v, b.d_v);
}

TEST_F(Amx, AMaskMayUseTheRegistersItself) {
  const Sizes sizes{.queries = 150, .keys = 150, .heads = 1, .kv_heads = 1};
  const auto sees = [](Index, Index, Index query, Index key) { return (query + key) % 5 != 0; };
  Dense<bf16> want(sizes), got(sizes);
  ASSERT_TRUE(want.is_right(Predicate(sees)));
  got.run(Predicate([&](Index batch, Index head, Index query, Index key) {
    if (query % 64 == 0) load_tile_configuration(foreign_configuration);
    return sees(batch, head, query, key);
  }));
  EXPECT_TRUE(have_same_bits(got, want));
}

TEST_F(Amx, TheBitsDoNotDependOnTheThreadsNorOnSignals) {
  Dense<bf16> want(shared_prompt), got(shared_prompt);
  ThreadPool one(1), three(3);
  want.run(Causal{}, {.executor = &one});

  static std::atomic<int> signals;
  std::vector<std::byte> memory(detail::to_size(SIGSTKSZ));
  const stack_t stack{.ss_sp = memory.data(), .ss_flags = 0, .ss_size = memory.size()};
  stack_t old_stack{};
  ASSERT_EQ(sigaltstack(&stack, &old_stack), 0);
  struct sigaction action{};
  action.sa_flags = SA_ONSTACK | SA_RESTART;
  action.sa_handler = [](int /*signal*/) {
    load_tile_configuration(foreign_configuration);
    ++signals;
  };
  sigaction(SIGALRM, &action, nullptr);
  const itimerval often{{0, 200}, {0, 200}}, never{};
  setitimer(ITIMER_REAL, &often, nullptr);
  while (signals < 20) {
    got.run(Causal{}, {.executor = &three});
    EXPECT_TRUE(have_same_bits(got, want));
  }
  setitimer(ITIMER_REAL, &never, nullptr);
  sigaltstack(&old_stack, nullptr);
}

TEST_F(Amx, AForkedChildGoesOnUsingIt) {
  ASSERT_TRUE(forward_runs_on_amx<bf16>(small_prompt));
  const pid_t child = fork();
  if (child == 0) _exit(forward_runs_on_amx<bf16>(small_prompt) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

/// The message with which a bf16 call is refused, before it writes anything.
std::string refusal_under(const char* setting) {
  setenv("FLASHWAY_AMX", setting, 1);
  Dense<bf16> p(small_prompt);
  const std::vector<bf16> before = p.out;
  try {
    p.run();
  } catch (const Error& error) {
    if (same_bits(p.out, before)) return error.what();
  }
  return "";
}

/// Of the size that C libraries gave as SIGSTKSZ before AMX.
bool set_small_signal_stack() {
  static std::byte memory[8192];
  const stack_t stack{.ss_sp = memory, .ss_flags = 0, .ss_size = sizeof memory};
  return sigaltstack(&stack, nullptr) == 0;
}

bool is_right_without_amx() {
  return Dense<bf16>(small_prompt).is_right(Causal{}) && !forward_runs_on_amx<bf16>(small_prompt) &&
         !has_permission();
}

TEST_F(AmxDeathTest, OnlyACallThatGainsAsksForPermission) {
  expect_in_a_new_process([] {
    Dense<float>(small_prompt).run();
    Dense<bf16>(small_prompt).run(Full{}, {.precision = Precision::int16});
    const bool had_permission = has_permission();
    Dense<bf16>(small_prompt).run();
    return !had_permission && has_permission();
  });
}

TEST_F(AmxDeathTest, FallsBackWhereLinuxRefuses) {
  expect_in_a_new_process([] { return set_small_signal_stack() && is_right_without_amx(); });
}

TEST_F(AmxDeathTest, CanBeForcedOffAndOn) {
  expect_in_a_new_process([] {
    return refusal_under("0").empty() && is_right_without_amx() && set_small_signal_stack();
  });
  expect_in_a_new_process(
      [] { return refusal_under("1").empty() && forward_runs_on_amx<bf16>(small_prompt); });
  expect_in_a_new_process([] {
    return set_small_signal_stack() &&
           refusal_under("1").ends_with("a thread's signal stack is too small for AMX's registers");
  });
}

TEST(AmxSettingDeathTest, IsHonouredOrRefused) {
  expect_in_a_new_process(
      [] { return refusal_under("on") == "flashway: FLASHWAY_AMX is \"on\"; expected 0 or 1"; });
  expect_in_a_new_process([] {
    return refusal_under("1").starts_with("flashway: FLASHWAY_AMX is 1, but ") !=
           multiplies_on_amx();
  });
  expect_in_a_new_process([] {
    detail::allowed_targets = -HWY_AVX2;
    return refusal_under("1").ends_with("only with AVX-512, on x86-64 Linux");
  });
}

}  // namespace
}  // namespace flashway::test

#endif
