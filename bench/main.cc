// ./run bench [--avx2] [Google Benchmark's flags, such as --benchmark_filter=suite/long]
#include <benchmark/benchmark.h>
#include <hwy/targets.h>

#include <algorithm>
#include <iostream>
#include <string_view>

#include "contest.h"
#include "flashway/cpu/simd/targets.h"

int main(int argc, char** argv) {
  namespace bench = flashway::bench;
  benchmark::Initialize(&argc, argv);
  const auto* const end = std::remove(argv, argv + argc, std::string_view("--avx2"));
  // Before the first call, and for the measured peak too.
  hwy::DisableTargets(HWY_ALL_SVE | (end != argv + argc ? HWY_AVX2 - 1 : 0));
  flashway::detail::allows_avx_vnni = end == argv + argc;
  if (benchmark::ReportUnrecognizedArguments(static_cast<int>(end - argv), argv)) return 1;

  benchmark::AddCustomContext("instruction set", flashway::active_target());
  benchmark::AddCustomContext("threads", std::to_string(flashway::default_executor().threads()));
  bench::add_suite();
  bench::add_shape_costs();
  bench::add_option_costs();
  bench::add_patterns();
  bench::add_cliffs();
  bench::add_many_cores();
  bench::add_decode();
  bench::add_paged();
  bench::add_scaling();
  bench::add_delta_rule();
  bench::add_indexer();
  bench::add_top_k();
  benchmark::RunSpecifiedBenchmarks();
  bench::print_geometric_means(std::cerr);
  return 0;
}
