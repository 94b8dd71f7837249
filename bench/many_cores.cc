// How much of 64 cores the schedule could keep busy. The cores are emulated: each thread sleeps in
// the mask for every tile, and the speed-up is the time slept over the time taken. That shows the
// tasks and their waiting, and nothing of memory or caches.
#include <benchmark/benchmark.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "contest.h"

namespace flashway::bench {
namespace {

/// Calls every visible tile partial, so that it is asked for each.
struct Sleeper {
  AnyMask inner;
  std::atomic<double>* slept;

  struct Prepared {
    decltype(AnyMask().prepare({})) inner;
    std::atomic<double>* slept;

    Visibility classify(const MaskTile& tile) const {
      return inner.classify(tile) == Visibility::hidden ? Visibility::hidden : Visibility::partial;
    }

    void fill(const MaskTile& tile, KeyBits bits) const {
      inner.fill(tile, bits);
      const auto nap = std::chrono::microseconds(tile.keys.count * 8000 / 64);
      *slept += detail::seconds_for([&] { std::this_thread::sleep_for(nap); });
    }
  };

  MaskTraits traits() const { return inner.traits(); }
  Prepared prepare(const MaskExtent& extent) const { return {inner.prepare(extent), slept}; }
};

/// Stands for a team of 64 whose threads are awake, and runs its jobs on any others.
struct AwakeTeam final : Executor {
  explicit AwakeTeam(int real_threads) : pool(real_threads) {}
  int threads() const override { return 64; }
  bool is_awake() const override { return true; }
  void run(int count, const std::function<void(int)>& job) override { pool.run(count, job); }

  ThreadPool pool;
};

struct Emulated {
  bool shares_a_bias = false;
  bool is_awake = false;
};

void add_emulation(const std::string& name, const Shape& shape, Pass pass, Emulated how = {}) {
  const auto body = [=](benchmark::State& state) {
    const auto workload = Workload::make(shape, Type::f32);
    if (how.shares_a_bias)
      workload->add_bias({1, shape.heads, shape.keys, shape.keys}, /*with_gradient=*/true);
    AwakeTeam team(64);
    workload->options.executor = how.is_awake ? static_cast<Executor*>(&team) : &team.pool;
    workload->run(pass);
    std::atomic<double> slept = 0;
    workload->mask = Sleeper{workload->mask, &slept};
    double taken = 0;
    for ([[maybe_unused]] const auto iteration : state)
      taken += detail::seconds_for([&] { workload->run(pass); });
    state.counters["emulated_speed_up_of_64"] = slept / taken;
  };
  // NOLINTNEXTLINE(readability-redundant-string-cstr): Google Benchmark 1.7 takes no string.
  benchmark::RegisterBenchmark(("emulated_cores/" + name + "/" + name_of(pass)).c_str(), body)
      ->Iterations(1)
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

}  // namespace

void add_many_cores() {
  using enum Masking;
  using enum Pass;
  add_emulation("causal_2048_8_heads", {"", 1, 8, 8, 2048, 64, causal}, forward);
  for (const Index tokens : {1024, 2048}) {
    for (const Index heads : {8, 32}) {
      add_emulation("causal_" + std::to_string(tokens) + "_" + std::to_string(heads) + "_heads",
                    {"", 1, heads, 8, tokens, 64, causal}, backward);
    }
  }
  add_emulation("one_head_of_4096", {"", 1, 1, 1, 4096, 64, causal}, backward);
  for (const Index queries : {64, 65}) {
    add_emulation(std::to_string(queries) + "_queries_16384_keys",
                  {"", 1, 1, 1, 16384, 64, none, 0, queries}, forward);
  }
  add_emulation("shared_bias_t5", {"", 4, 8, 8, 512, 64}, backward, {.shares_a_bias = true});
  add_emulation("shared_bias_swin", {"", 512, 3, 3, 49, 32}, backward, {.shares_a_bias = true});
  const Shape step{"", 1, 32, 8, 1024, 128, none, 0, 1};
  add_emulation("decode_1024_keys", step, forward);
  add_emulation("decode_1024_keys_on_a_team", step, forward, {.is_awake = true});
  // The emulation does not see that many small tasks are more work. This is one real core's speed
  // on the team's tasks, as a share of its speed on its own.
  add_contest("emulated_cores/decode_1024_keys_in_a_teams_tasks", "GFLOP/s", "of_own_speed", [=] {
    const auto cut = Workload::make(step, Type::f16);
    const auto whole = Workload::make(step, Type::f16);
    cut->options.executor = cut->own(std::make_shared<AwakeTeam>(1)).get();
    whole->options.executor = whole->own(std::make_shared<ThreadPool>(1)).get();
    return Contest{operations_of(cut), operations_of(whole)};
  });
}

}  // namespace flashway::bench
