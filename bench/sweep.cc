// ./run sweep: times block sizes for one shape, and prints a heat map and the winners.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "workload.h"

namespace flashway::bench {
namespace {

struct Request {
  Shape shape{.kv_heads = 0};
  Type type = Type::f32;
  TuneOptions tuning{.seconds = 20};
  bool forward_only = false;
  std::string json_path;
};

void declare_flags(CLI::App& app, Request& request) {
  Shape& shape = request.shape;
  const CLI::Range size(Index{1}, detail::max_seq);
  app.add_option("--batch", shape.batch, "Sequences")->check(size)->capture_default_str();
  app.add_option("--heads", shape.heads, "Query heads")->check(size)->capture_default_str();
  app.add_option("--kv-heads", shape.kv_heads, "KV heads (default: as many as --heads)")
      ->check(size);
  app.add_option("--length", shape.keys, "Keys")->check(size)->capture_default_str();
  app.add_option("--queries", shape.queries, "Queries (default: --length)")->check(size);
  app.add_option("--dim", shape.dim, "Head size of Q and K")->check(size)->capture_default_str();
  app.add_option("--v-dim", shape.v_dim, "Head size of V (default: --dim)")->check(size);
  const auto choice = [&]<class T>(const char* flag, T& value,
                                   const std::map<std::string, T>& names, const char* help) {
    app.add_option_function<std::string>(
           flag, [&value, names](const std::string& name) { value = names.at(name); }, help)
        ->check(CLI::IsMember(names));
  };
  choice("--type", request.type, {{"f32", Type::f32}, {"bf16", Type::bf16}, {"f16", Type::f16}},
         "Element type (default: f32)");
  choice("--mask", shape.masking,
         {{"none", Masking::none},
          {"causal", Masking::causal},
          {"packed", Masking::packed},
          {"window", Masking::window}},
         "packed is causal documents of 90 to 2048 tokens; window is the last 1024 keys (default: "
         "none)");
  app.add_flag("--head-major", shape.head_major, "Tensors are [batch, heads, seq, dim]");
  app.add_flag("--forward-only", request.forward_only, "Do not time backward");
  app.add_option("--q-sizes", request.tuning.q_sizes, "Query blocks to try")
      ->delimiter(',')
      ->capture_default_str();
  app.add_option("--kv-sizes", request.tuning.kv_sizes, "Key blocks to try")
      ->delimiter(',')
      ->capture_default_str();
  app.add_option("--seconds", request.tuning.seconds, "Time budget")->capture_default_str();
  app.add_option("--json", request.json_path, "Also write all timings to this file");
}

void print_cell(double share) {
  const int grade = share >= 0.98 ? 0 : (share >= 0.95 ? 1 : (share >= 0.85 ? 2 : 3));
  const auto index = static_cast<std::size_t>(grade);
  if (isatty(STDOUT_FILENO) != 0) {
    std::printf("\033[30;48;5;%dm %4.0f%%  \033[0m", std::array{46, 154, 220, 209}[index],
                100 * share);
  } else {
    std::printf(" %4.0f%%%s", 100 * share, std::array{"##", "# ", ". ", "  "}[index]);
  }
}

void print_heat_map(const Workload& workload, const Tuning& found, Pass pass) {
  const auto seconds = pass == Pass::forward ? &BlockTiming::forward : &BlockTiming::backward;
  const BlockTiming best = std::ranges::min(found.timings, {}, seconds);
  std::set<long long> rows;
  std::set<long long> columns;
  for (const BlockTiming& timing : std::span(found.timings).subspan(1)) {
    rows.insert(timing.blocks.q);
    columns.insert(timing.blocks.kv);
  }
  std::printf("\n%s, as a share of the best speed (%.3f ms, %.0f GFLOP/s)\n  q \\ kv",
              name_of(pass).c_str(), 1e3 * best.*seconds,
              workload.operations(pass) / best.*seconds / 1e9);
  for (const long long kv : columns) std::printf("%6lld  ", kv);
  for (const long long q : rows) {
    std::printf("\n%7lld ", q);
    for (const long long kv : columns) {
      const auto cell = std::ranges::find(found.timings, BlockSizes{q, kv}, &BlockTiming::blocks);
      if (cell != found.timings.end()) {
        print_cell(best.*seconds / (*cell).*seconds);
      } else {
        std::printf("     -  ");  // The budget ran out first.
      }
    }
  }
  std::printf("\nAutoBlocks: %.1f%%\n", 100 * best.*seconds / found.timings[0].*seconds);
  std::printf("constexpr flashway::BlockSizes %s_blocks{.q = %lld, .kv = %lld};%s\n",
              name_of(pass).c_str(), static_cast<long long>(best.blocks.q),
              static_cast<long long>(best.blocks.kv),
              best.blocks.q == 0 ? "  // 0 is automatic." : "");
}

void write_json(const Request& request, const Shape& shape, const Tuning& found) {
  const auto sizes = [](BlockSizes blocks) {
    return nlohmann::json{{"q", blocks.q}, {"kv", blocks.kv}};
  };
  nlohmann::json all{{"target", active_target()},
                     {"threads", default_executor().threads()},
                     {"type", name_of(request.type)},
                     {"mask", std::array{"none", "causal", "packed",
                                         "window"}[static_cast<std::size_t>(shape.masking)]},
                     {"shape",
                      {{"batch", shape.batch},
                       {"heads", shape.heads},
                       {"kv_heads", shape.kv_heads},
                       {"queries", shape.queries},
                       {"keys", shape.keys},
                       {"dim", shape.dim},
                       {"v_dim", shape.v_dim},
                       {"head_major", shape.head_major}}},
                     {"forward", sizes(found.forward)}};
  if (!request.forward_only) all["backward"] = sizes(found.backward);
  for (const BlockTiming& timing : found.timings) {
    nlohmann::json& entry = all["timings"].emplace_back(sizes(timing.blocks));
    entry["forward_seconds"] = timing.forward;
    if (!request.forward_only) entry["backward_seconds"] = timing.backward;
  }
  std::ofstream file(request.json_path);
  file << all.dump(2) << '\n' << std::flush;
  detail::require(file.good(), "cannot write ", request.json_path);
}

void sweep(Request request) {
  if (request.shape.kv_heads == 0) request.shape.kv_heads = request.shape.heads;
  request.tuning.backward = !request.forward_only;
  request.tuning.progress = [shown = -1](double spent, const BlockTiming& /*timing*/) mutable {
    const int percent = static_cast<int>(spent * 20) * 5;
    if (std::exchange(shown, percent) != percent) std::fprintf(stderr, "\rtiming: %3d%%", percent);
  };
  const auto workload = Workload::make(request.shape, request.type);
  const Tuning found = workload->tune(request.tuning);
  std::fprintf(stderr, "\rtiming: done\n");
  std::printf("%s on %s, %d threads\n", name_of(request.type).c_str(), active_target(),
              default_executor().threads());
  print_heat_map(*workload, found, Pass::forward);
  if (!request.forward_only) print_heat_map(*workload, found, Pass::backward);
  if (!request.json_path.empty()) write_json(request, workload->shape, found);
}

}  // namespace
}  // namespace flashway::bench

int main(int argc, char** argv) try {
  CLI::App app("Times flashway's block sizes for one shape.", "./run sweep");
  flashway::bench::Request request;
  flashway::bench::declare_flags(app, request);
  CLI11_PARSE(app, argc, argv);
  flashway::bench::sweep(request);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
