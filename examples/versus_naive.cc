// Error and speed beside naive attention, for the heads of two real models.
#include <flashway/flashway.h>
#include <flashway/reference.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "naive_attention.h"

namespace fw = flashway;

namespace {

template <class Function>
double best_milliseconds(const Function& function) {
  std::chrono::duration<double, std::milli> best = std::chrono::hours(1);
  for (int round = 0; round < 3; ++round) {
    const auto start = std::chrono::steady_clock::now();
    function();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

/// Returns whether both errors are within the tolerance.
bool compare(const char* model, fw::Index heads, fw::Index kv_heads, fw::Index dim,
             fw::Index v_dim) {
  const fw::Index tokens = 1024;
  const Eigen::VectorXf q = 2 * Eigen::VectorXf::Random(tokens * heads * dim);
  const Eigen::VectorXf k = 2 * Eigen::VectorXf::Random(tokens * kv_heads * dim);
  const Eigen::VectorXf v = 2 * Eigen::VectorXf::Random(tokens * kv_heads * v_dim);
  Eigen::VectorXf result(tokens * heads * v_dim);
  const fw::Inputs<float> in{fw::bshd(q.data(), 1, tokens, heads, dim),
                             fw::bshd(k.data(), 1, tokens, kv_heads, dim),
                             fw::bshd(v.data(), 1, tokens, kv_heads, v_dim)};
  const fw::View<float> out = fw::bshd(result.data(), 1, tokens, heads, v_dim);
  // The reference is slow, so it checks the first head.
  const auto error = [&] {
    return fw::reference::check_forward<float>(
               {in.q.slice_heads(0, 1), in.k.slice_heads(0, 1), in.v.slice_heads(0, 1)},
               {out.slice_heads(0, 1)}, fw::Causal{})
        .tensors.front();
  };

  const naive::Problem problem{.q = q.data(),
                               .k = k.data(),
                               .v = v.data(),
                               .out = result.data(),
                               .batch = 1,
                               .queries = tokens,
                               .keys = tokens,
                               .heads = heads,
                               .kv_heads = kv_heads,
                               .dim = dim,
                               .v_dim = v_dim,
                               .causal = true};
  const double naive_time = best_milliseconds([&] {
    fw::default_executor().run(problem.jobs(), [&](int job) { naive::attend(problem, job); });
  });
  const fw::reference::Difference naive_difference = error();
  const double time = best_milliseconds([&] { fw::forward(in, {out}, fw::Causal{}); });
  const fw::reference::Difference difference = error();
  std::printf("%-28s %8.1e %8.1e %8.1f %8.1f %7.1fx\n", model, difference.error,
              naive_difference.error, time, naive_time, naive_time / time);
  return difference.ok() && naive_difference.ok();
}

}  // namespace

int main() {
  std::printf("flashway runs on %s with %d threads\n\n", fw::active_target(),
              fw::default_executor().threads());
  std::printf("%-28s %17s %17s\n", "f32, causal, 1024 tokens", "error vs double", "milliseconds");
  std::printf("%-28s %8s %8s %8s %8s %8s\n", "", "flashway", "naive", "flashway", "naive",
              "speed-up");
  const bool llama = compare("Llama 3.2 1B (32 x 64)", 32, 8, 64, 64);
  const bool deepseek = compare("DeepSeek (16 x 192/128)", 16, 16, 192, 128);
  return llama && deepseek ? 0 : 1;
}
