// Marks the call that model.py times. Its trace finds these two functions by name.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>

extern "C" [[gnu::noinline]] inline void begin_trace() { asm volatile("nop" ::: "memory"); }
extern "C" [[gnu::noinline]] inline void end_trace() { asm volatile("nop\nnop" ::: "memory"); }

/// The shortest of this many runs, in seconds.
template <class Work>
double best_time(int runs, const Work& work) {
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int run = 0; run < runs; ++run) {
    const auto start = std::chrono::steady_clock::now();
    work();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

/// Marks one call, after another that warms up. With `runs`, it also prints the call's real cycles.
template <class Call>
void trace(int runs, const Call& call) {
  call();
  begin_trace();
  call();
  end_trace();
  if (runs == 0) return;
  constexpr int additions = 200000;  // Each waits for the last, and so takes one cycle.
  const double clock = best_time(runs, [] {
    long sum = 0, term = 1;
    asm("" : "+r"(term));
#pragma GCC unroll 20
    for (int i = 0; i < additions; ++i) asm volatile("" : "=r"(sum) : "0"(sum + term));
  });
  std::printf("%.0f\n", best_time(runs, call) / clock * additions);
}
