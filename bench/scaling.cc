// How time grows with threads and length, and memory with length.
#include <benchmark/benchmark.h>
#include <sched.h>

#include "contest.h"

namespace flashway::bench {
namespace {

Side on_pool(const Shape& shape, Pass pass, int threads) {
  const auto workload = Workload::make(shape, Type::f32);
  const auto pool = std::make_shared<ThreadPool>(threads);
  workload->options.executor = pool.get();
  return [pool, side = operations_of(workload, pass)] { return side(); };
}

void add_two_threads(const std::string& name, const Shape& shape, Pass pass) {
  add_contest("threads/two/" + name + "/" + name_of(pass), "GFLOP/s", "times_one_thread",
              [=] { return Contest{on_pool(shape, pass, 2), on_pool(shape, pass, 1)}; });
}

#ifdef __linux__
/// Keeps the calling thread, and the threads that it starts meanwhile, on one core.
class OneCore {
 public:
  OneCore() {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(static_cast<std::size_t>(sched_getcpu()), &one);
    detail::require(sched_getaffinity(0, sizeof before_, &before_) == 0 &&
                        sched_setaffinity(0, sizeof one, &one) == 0,
                    "the CPU affinity could not be set");
  }
  OneCore(const OneCore&) = delete;
  OneCore& operator=(const OneCore&) = delete;
  ~OneCore() { sched_setaffinity(0, sizeof before_, &before_); }

 private:
  cpu_set_t before_{};
};

void add_crowded_core(Pass pass) {
  add_contest("threads/eight_on_one_core/" + name_of(pass), "GFLOP/s", "times_one_thread", [=] {
    const auto core = std::make_shared<OneCore>();
    return Contest{[core, side = on_pool(suite_shape("gemma"), pass, 8)] { return side(); },
                   on_pool(suite_shape("gemma"), pass, 1)};
  });
}
#endif

/// One causal head of size 64. The Workspace holds all that the calls allocate.
void scratch_memory(benchmark::State& state) {
  const auto workload =
      Workload::make({"", 1, 1, 1, state.range(), 64, Masking::causal}, Type::f32);
  for ([[maybe_unused]] const auto iteration : state) {
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      workload->run(pass);
      state.counters[name_of(pass) + "_MiB"] =
          static_cast<double>(workload->workspace.bytes()) / 0x1p20;
    }
  }
}

}  // namespace

void add_scaling() {
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    add_two_threads("long", suite_shape("long"), pass);
    add_two_threads("one_head", {"", 1, 1, 1, 8192, 128, Masking::causal}, pass);
#ifdef __linux__
    add_crowded_core(pass);
#endif
  }
  add_two_threads("decode_one_kv_head", {.kv_heads = 1, .keys = 16384, .queries = 1},
                  Pass::forward);

  add_contest("length/window_over_1M", "GFLOP/s", "of_a_tenth_speed", [] {
    const auto side = [](Index tokens) {
      return operations_of(Workload::make({"", 1, 1, 1, tokens, 64, Masking::window}, Type::f32));
    };
    return Contest{side(1048576), side(104858)};
  });
  benchmark::RegisterBenchmark("length/memory", scratch_memory)
      ->RangeMultiplier(4)
      ->Range(2048, 131072)
      ->Iterations(1)
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

}  // namespace flashway::bench
