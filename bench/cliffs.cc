// Ordinary calls that a plan from their shape alone would make slow, each against a plain twin.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>

#include "contest.h"

namespace flashway::bench {
namespace {

using Change = std::function<void(Workload&)>;

Side calls_of(const Shape& shape, const Change& change, Pass pass = Pass::forward,
              Type type = Type::f32) {
  const auto workload = Workload::make(shape, type);
  change(*workload);
  return [=] { return workload->run(pass), 1.0; };
}

/// The ratio is that of the times, so the yardstick is the contest's subject.
void add_cliff(const std::string& name, const std::function<Side()>& cliff,
               const std::function<Side()>& yardstick) {
  add_contest("cliff/" + name, "calls", "times_the_yardstick",
              [=] { return Contest{yardstick(), cliff()}; });
}

void add_windows_in_a_long_cache() {
  for (const Index window : {128, 4096}) {
    const auto decode = [=](Index keys) {
      return [=] {
        return calls_of(
            {"", 1, 32, 8, keys, 128, Masking::none, 0, 1},
            [=](Workload& w) { w.mask = Window::causal(window); }, Pass::forward, Type::bf16);
      };
    };
    add_cliff("decode_window_" + std::to_string(window), decode(131072), decode(window));
  }
}

void add_a_bias_that_hides() {
  const auto hiding = [](bool as_bias) {
    return [=] {
      return calls_of({"", 1, 8, 8, 16384, 64, Masking::none, 0, 128}, [=](Workload& w) {
        auto& values = w.own(
            std::vector<float>(std::size_t{128} * 16384, -std::numeric_limits<float>::infinity()));
        std::vector<std::uint8_t> shown(values.size());
        for (std::size_t at = 0; at < values.size(); ++at) {
          if (at % 16384 >= 1024) continue;
          values[at] = 0;
          shown[at] = 1;
        }
        if (as_bias) w.bias = bhqk(values.data(), 1, 1, 128, 16384);
        if (!as_bias) w.mask = DenseMask(bhqk(shown.data(), 1, 1, 128, 16384));
      });
    };
  };
  add_cliff("bias_hides_15_of_16", hiding(true), hiding(false));
}

void add_shuffled_ids() {
  for (const Index tokens : {131072, 524288}) {
    const auto documents = [=](bool shuffled) {
      return [=] {
        return calls_of({"", 1, 1, 1, tokens, 64}, [=](Workload& w) {
          std::vector<int> names(detail::to_size(tokens / 200 + 1));
          std::iota(names.begin(), names.end(), 0);
          if (shuffled) std::shuffle(names.begin(), names.end(), std::mt19937(1));
          auto& ids = w.own(std::vector<int>(detail::to_size(tokens)));
          for (std::size_t token = 0; token < ids.size(); ++token) ids[token] = names[token / 200];
          w.mask = Causal{} & Segments{ids, ids};
        });
      };
    };
    add_cliff("shuffled_ids/" + std::to_string(tokens), documents(true), documents(false));
  }
}

void add_a_column_major_mask() {
  const auto build = [](Index query_stride, Index key_stride) {
    return [=]() -> Side {
      constexpr Index tokens = 8192;
      std::vector<std::uint8_t> bytes(detail::to_size(tokens * tokens));
      const PairView<std::uint8_t> view(bytes.data(), {1, 1, tokens, tokens},
                                        {0, 0, query_stride, key_stride});
      for (Index query = 0; query < tokens; ++query) {
        for (Index key = query / 1000 * 1000; key <= query; ++key)
          *view.address(0, 0, query, key) = 1;
      }
      return [view, bytes = std::make_shared<decltype(bytes)>(std::move(bytes))] {
        return DenseMask(view), 1.0;
      };
    };
  };
  add_cliff("column_major_mask", build(1, 8192), build(8192, 1));
}

/// Notes how long the threads of the last call worked, which leaves out its planning.
struct TimedThreads final : Executor {
  double seconds = 0;

  int threads() const override { return default_executor().threads(); }
  void run(int count, const std::function<void(int)>& job) override {
    seconds = detail::seconds_for([&] { default_executor().run(count, job); });
  }
};

void tiny_sequences(benchmark::State& state) {
  std::vector<Index> starts{0};
  for (std::mt19937 generator(1); starts.size() <= 100000;) {
    starts.push_back(starts.back() + 1 + static_cast<Index>(generator() % 8));
  }
  const auto workload =
      Workload::make({"", 1, 2, 2, starts.back(), 64, Masking::causal}, Type::f32);
  TimedThreads threads;
  workload->lengths = Lengths::packed(starts, starts);
  workload->options.executor = &threads;
  workload->run(Pass::forward);
  double whole = 0;
  double in_threads = 0;
  for ([[maybe_unused]] const auto iteration : state) {
    whole += detail::seconds_for([&] { workload->run(Pass::forward); });
    in_threads += threads.seconds;
  }
  state.counters["times_the_threads_part"] = whole / in_threads;
}

void add_small_windows() {
  const Shape windows{"", 2048, 3, 3, 49, 32};
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    add_contest("cliff/windows_of_49/" + name_of(pass), "GFLOP/s", "of_usual_speed", [=] {
      const auto workload = Workload::make(windows, Type::f32);
      workload->add_bias({1, 3, 49, 49}, /*with_gradient=*/false);
      return Contest{operations_of(workload, pass),
                     operations_of(Workload::make(suite_shape("bert"), Type::f32), pass)};
    });
  }
  const auto on_threads = [=](int threads) {
    return [=] {
      return calls_of(
          windows,
          [=](Workload& w) {
            w.add_bias({1, 3, 49, 49}, /*with_gradient=*/true);
            w.options.executor = w.own(std::make_unique<ThreadPool>(threads)).get();
          },
          Pass::backward);
    };
  };
  for (const int threads : {8, 64}) {
    add_cliff("shared_bias_gradient/" + std::to_string(threads) + "_threads", on_threads(threads),
              on_threads(2));
  }
}

}  // namespace

void add_cliffs() {
  add_windows_in_a_long_cache();
  add_a_bias_that_hides();
  add_shuffled_ids();
  add_a_column_major_mask();
  benchmark::RegisterBenchmark("cliff/tiny_sequences", tiny_sequences)
      ->Iterations(5)
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
  add_small_windows();
}

}  // namespace flashway::bench
