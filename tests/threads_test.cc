// Calls in the places where thread pools hang. CTest's time-out catches one that does.
#include <sys/wait.h>

#include <atomic>
#include <thread>

#include "support/dense.h"

namespace flashway::test {
namespace {

/// Enough work for several threads, on one KV head.
constexpr Sizes large{
    .queries = 600, .keys = 600, .heads = 2, .kv_heads = 1, .dim = 32, .v_dim = 32};

/// Whether a call on `executor` gives the bits of a call on one thread.
bool works_on(Executor* executor) {
  ThreadPool single(1);
  Dense want(large);
  Dense got(large);
  want.run(Causal{}, {.executor = &single});
  got.run(Causal{}, {.executor = executor});
  return same_bits(got.out, want.out) && same_bits(got.d_k, want.d_k);
}

TEST(Threads, ManyCallersShareOnePool) {
  ThreadPool pool(3);
  std::vector<std::jthread> callers;
  callers.reserve(8);
  for (int i = 0; i < 8; ++i) {
    callers.emplace_back([&, i] { EXPECT_TRUE(works_on(i % 2 == 0 ? &pool : nullptr)); });
  }
}

TEST(Threads, ACallFromInsideAJobFinishes) {
  ThreadPool pool(3);
  std::atomic<int> right = 0;
  pool.run(6, [&](int /*job*/) { right += works_on(&pool) ? 1 : 0; });
  EXPECT_EQ(right, 6);
}

TEST(Threads, AnExecutorMayRunItsJobsInAnyOrderOnOneThread) {
  struct Backwards final : Executor {
    int threads() const override { return 5; }
    void run(int count, const std::function<void(int)>& job) override {
      for (jobs += count; count > 0;) job(--count);
    }
    int jobs = 0;
  } executor;
  EXPECT_TRUE(works_on(&executor));
  EXPECT_EQ(executor.jobs, 10);
  Dense().run({}, {.executor = &executor});
  EXPECT_EQ(executor.jobs, 10);  // A small call stays on the calling thread.
}

TEST(Threads, AForkedChildCanCallAndExit) {
  auto pool = std::make_unique<ThreadPool>(4);
  ASSERT_TRUE(works_on(pool.get()) && works_on(nullptr));
  const pid_t child = fork();
  if (child == 0) {
    const bool right = works_on(pool.get()) && works_on(nullptr);
    pool.reset();
    _exit(right ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(ThreadsDeathTest, AStaticDestructorCanCall) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  struct CallsAtExit {
    // NOLINTNEXTLINE(bugprone-exception-escape): that would fail the test, as it should.
    ~CallsAtExit() { std::fputs(works_on(nullptr) ? "right at exit" : "wrong", stderr); }
  };
  const auto program = [] {
    static const CallsAtExit older_than_the_pool;
    std::exit(works_on(nullptr) ? 0 : 1);
  };
  EXPECT_EXIT(program(), testing::ExitedWithCode(0), "right at exit");
}

TEST(Threads, TheThreadCountSettingIsHonouredOrRefused) {
  setenv("FLASHWAY_NUM_THREADS", "3", 1);
  EXPECT_EQ(detail::default_thread_count(), 3);
  for (const char* bad : {"0", "-2", "many", "2x", "99999999999"}) {
    setenv("FLASHWAY_NUM_THREADS", bad, 1);
    EXPECT_THAT(detail::default_thread_count, is_refused("FLASHWAY_NUM_THREADS"));
  }
  unsetenv("FLASHWAY_NUM_THREADS");
}

TEST(Threads, APredicatesExceptionReachesTheCaller) {
  ThreadPool pool(4);
  Workspace workspace;
  const Options options{.executor = &pool, .workspace = &workspace};
  Dense p(large);
  for (const Index fatal_query : {0, 300, 599}) {
    p.run({}, options);
    const Predicate mask([=](Index /*batch*/, Index /*head*/, Index query, Index key) {
      return query == fatal_query && key == 200 ? throw std::domain_error("from the mask") : true;
    });
    EXPECT_THROW(backward(p.in, p.result, p.d, mask, options), std::domain_error);
    EXPECT_THROW(forward(p.in, p.result, mask, options), std::domain_error);
  }
  EXPECT_TRUE(p.is_right({}, options));
}

TEST(Threads, AWorkspaceServesOneCallAtATime) {
  Workspace workspace;
  Dense first({.queries = 1, .keys = 1, .heads = 1, .kv_heads = 1});
  Dense second;
  const Predicate calls_meanwhile([&](Index, Index, Index, Index) {
    const std::jthread other([&] {
      EXPECT_THAT([&] { second.run({}, {.workspace = &workspace}); },
                  is_refused("in use by another call"));
    });
    return true;
  });
  forward(first.in, first.result, calls_meanwhile, {.workspace = &workspace});
  EXPECT_THAT(second.out, testing::Each(testing::IsNan()));
  EXPECT_TRUE(second.is_right({}, {.workspace = &workspace}));
}

TEST(Threads, ManyShortSequencesAreClaimedWhole) {
  ThreadPool single(1);
  ThreadPool many(3);
  Dense p({.batch = 101, .queries = 20, .keys = 20, .heads = 6, .kv_heads = 3});
  const std::vector<float> bias = normals(400, 1);
  std::vector<float> d_bias = bias;
  p.in.bias = bhqk(bias.data(), 1, 1, 20, 20);
  p.d.bias = bhqk(d_bias.data(), 1, 1, 20, 20);
  EXPECT_TRUE(p.is_right(Causal{}, {.executor = &many}));
  const std::vector<float> together = d_bias;
  p.run(Causal{}, {.executor = &single});
  EXPECT_TRUE(same_bits(d_bias, together));
}

TEST(Threads, ABroadcastBiasGradientIsSummedInOrder) {
  ThreadPool single(1);
  ThreadPool many(8);
  for (const PairAxes& s :
       {PairAxes{1, 1, 300, 300}, {1, 4, 1, 300}, {3, 1, 300, 1}, {1, 1, 1, 1}}) {
    Dense p({.batch = 3, .queries = 300, .keys = 300});
    const std::vector<float> bias = normals(s.batch * s.heads * s.queries * s.keys, 1);
    std::vector<float> d_bias = bias;
    p.in.bias = bhqk(bias.data(), s.batch, s.heads, s.queries, s.keys);
    p.d.bias = bhqk(d_bias.data(), s.batch, s.heads, s.queries, s.keys);
    EXPECT_TRUE(p.is_right({}, {.executor = &single}));
    const std::vector<float> alone = d_bias;
    p.run({}, {.executor = &many});
    EXPECT_TRUE(same_bits(d_bias, alone)) << s;
  }
}

}  // namespace
}  // namespace flashway::test
