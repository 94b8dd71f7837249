#include "contest.h"

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace flashway::bench {
namespace {

constexpr int opening_turns = 3;

/// The latest ratio of each benchmark, by group.
std::map<std::string, std::map<std::string, double>>& groups() {
  static std::map<std::string, std::map<std::string, double>> all;
  return all;
}

/// Best rates over all of Google Benchmark's trial runs, which also share the tensors.
struct Standing {
  std::string name;
  Contest contest;
  double subject = 0;
  double yardstick = 0;
};

double take_turn(const Side& side, double& best_rate) {
  double work = 0;
  const double seconds = detail::seconds_for([&] { work = side(); });
  best_rate = std::max(best_rate, work / seconds);
  return seconds;
}

}  // namespace

void add_contest(const std::string& name, const std::string& unit, const std::string& ratio,
                 const std::function<Contest()>& make, const std::string& group) {
  const auto body = [=](benchmark::State& state) {
    static Standing standing;
    if (standing.name != name) {
      standing = {};  // Frees the last tensors first.
      standing = {name, make()};
      // A slow case gets one iteration, and a first turn also pays for allocation.
      for (int turn = 0; turn < opening_turns; ++turn) {
        take_turn(standing.contest.yardstick, standing.yardstick);
        take_turn(standing.contest.subject, standing.subject);
      }
    }
    for ([[maybe_unused]] const auto iteration : state) {
      take_turn(standing.contest.yardstick, standing.yardstick);
      state.SetIterationTime(take_turn(standing.contest.subject, standing.subject));
    }
    state.counters[unit] = standing.subject / 1e9;
    state.counters[ratio] = standing.subject / standing.yardstick;
    if (!group.empty()) groups()[group + ", " + ratio][name] = state.counters[ratio];
  };
  // NOLINTNEXTLINE(readability-redundant-string-cstr): Google Benchmark 1.7 takes no string.
  benchmark::RegisterBenchmark(name.c_str(), body)->UseManualTime()->Unit(benchmark::kMillisecond);
}

Side operations_of(const std::shared_ptr<Workload>& workload, Pass pass) {
  return [=] {
    workload->run(pass);
    return workload->operations(pass);
  };
}

void print_geometric_means(std::ostream& stream) {
  for (const auto& [group, ratios] : groups()) {
    double logs = 0;
    for (const auto& [name, ratio] : ratios) logs += std::log(ratio);
    stream << "geometric mean of " << ratios.size() << ": " << group << " = "
           << std::exp(logs / static_cast<double>(ratios.size())) << '\n';
  }
}

}  // namespace flashway::bench
