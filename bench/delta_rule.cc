// The gated delta rule with 16 heads of 128, against the float peak and against its own length.
#include "flashway/delta_rule.h"

#include <benchmark/benchmark.h>

#include <random>
#include <vector>

#include "contest.h"
#include "machine.h"

namespace flashway::bench {
namespace {

class DeltaWorkload {
 public:
  static constexpr Index heads = 16, dim = 128;

  /// With `tokens_innermost`, q, k and v lie as a convolution leaves them.
  explicit DeltaWorkload(Index tokens, Index gates = 1, bool tokens_innermost = false)
      : tokens_(tokens) {
    for (View<const float>* operand : {&in_.q, &in_.k, &in_.v}) {
      *operand = tensor(dim, -1, 2);
      if (tokens_innermost)
        *operand = {operand->data(), operand->shape(), {0, 1, dim * tokens, tokens}};
    }
    in_.g = tensor(gates, -0.1f, 0);
    in_.beta = tensor(1, 0, 1);
    result_.out = tensor(dim, -1, 1);
    d_ = {result_.out, {}, tensor(dim), tensor(dim), tensor(dim), tensor(gates), tensor(1)};
  }

  /// Counts the recurrence's own operations: three products with the state, and six for backward.
  double run(Pass pass) {
    const delta_rule::Options options{.normalise = true, .workspace = &workspace};
    if (pass == Pass::forward) {
      delta_rule::forward(in_, result_, options);
    } else {
      delta_rule::backward(in_, d_, options);
    }
    return (pass == Pass::forward ? 6 : 12) * static_cast<double>(tokens_ * heads * dim * dim);
  }

  Workspace workspace;

 private:
  View<float> tensor(Index channels, float lowest = 0, float highest = 1) {
    std::vector<float>& numbers = memory_.emplace_back(tokens_ * heads * channels);
    std::uniform_real_distribution<float> uniform(lowest, highest);
    for (float& number : numbers) number = uniform(random_);
    return bshd(numbers.data(), 1, tokens_, heads, channels);
  }

  Index tokens_;
  std::minstd_rand random_;
  std::vector<std::vector<float>> memory_;
  delta_rule::Inputs<float> in_;
  delta_rule::Outputs<float> result_;
  delta_rule::Gradients<float> d_;
};

template <class... Sizes>
Side delta_rule_side(Pass pass, Sizes... sizes) {
  return
      [pass, workload = std::make_shared<DeltaWorkload>(sizes...)] { return workload->run(pass); };
}

void delta_rule_memory(benchmark::State& state) {
  DeltaWorkload workload(state.range());
  for ([[maybe_unused]] const auto iteration : state) {
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      workload.run(pass);
      state.counters[name_of(pass) + "_MiB"] =
          static_cast<double>(workload.workspace.bytes()) / 0x1p20;
    }
  }
}

}  // namespace

void add_delta_rule() {
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    const auto usual = [=] { return delta_rule_side(pass, 2048); };
    const auto add = [&](const char* name, const char* ratio,
                         const std::function<Contest()>& make) {
      add_contest("delta_rule/" + name_of(pass) + "/" + name, "GFLOP/s", ratio, make);
    };
    add("gate_per_head", "of_peak",
        [=] { return Contest{usual(), [] { return multiply_add_at_peak(3e9, false); }}; });
    add("gate_per_channel", "of_gate_per_head",
        [=] { return Contest{delta_rule_side(pass, 2048, DeltaWorkload::dim), usual()}; });
    add("tokens_innermost", "of_channels_innermost",
        [=] { return Contest{delta_rule_side(pass, 2048, 1, true), usual()}; });
    add("ten_times_the_length", "of_a_tenth_speed",
        [=] { return Contest{delta_rule_side(pass, 20480), usual()}; });
  }
  benchmark::RegisterBenchmark("delta_rule/memory", delta_rule_memory)
      ->Arg(2048)
      ->Arg(20480)
      ->Iterations(1)
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

}  // namespace flashway::bench
