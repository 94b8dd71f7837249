// Lets Python call flashway: a problem in JSON on standard input, its results on standard output.
// A tensor is {"shape": [...], "data": [...]}.
#include <flashway/flashway.h>
#include <flashway/reference.h>

#include <deque>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <vector>

namespace {

namespace fw = flashway;
using fw::Index;
using nlohmann::json;

class Bridge {
 public:
  explicit Bridge(json problem) : problem_(std::move(problem)) {}

  json run() {
    fw::Inputs<float> in{tokens("q"), tokens("k"), tokens("v")};
    if (has("bias")) in.bias = pairs("bias");
    if (has("sinks")) in.sinks = fw::Sinks::per_head(floats("sinks"));
    if (has("kv_lengths")) in.lengths = fw::Lengths::padded(ints("q_lengths"), ints("kv_lengths"));

    for (const auto& [result, like] : shaped_like) {
      if (has(like)) problem_[result] = problem_[like];
    }
    const fw::Outputs<float> result{tokens("out"), floats("lse")};
    fw::Gradients<float> d{tokens("d_out"), floats("d_lse"), tokens("d_q"), tokens("d_k"),
                           tokens("d_v")};
    if (has("bias")) d.bias = pairs("d_bias");
    if (has("sinks")) d.sinks = floats("d_sinks");

    if (problem_.at("engine") == "reference") {
      fw::reference::forward(in, result, mask(), options());
      fw::reference::backward(in, result, d, mask(), options());
    } else {
      fw::forward(in, result, mask(), options());
      fw::backward(in, result, d, mask(), options());
    }

    json results;
    for (const auto& [name, like] : shaped_like) {
      if (has(like)) results[name] = {{"shape", problem_[name]["shape"]}, {"data", floats(name)}};
    }
    results["keeps"] = keeps(in.q.shape(), in.k.shape().seq);
    return results;
  }

 private:
  static constexpr std::pair<const char*, const char*> shaped_like[] = {
      {"out", "d_out"}, {"lse", "d_lse"},   {"d_q", "q"},        {"d_k", "k"},
      {"d_v", "v"},     {"d_bias", "bias"}, {"d_sinks", "sinks"}};

  bool has(const char* name) const { return problem_.contains(name); }

  std::vector<float>& floats(const char* name) {
    return floats_.try_emplace(name, problem_.at(name).at("data").get<std::vector<float>>())
        .first->second;
  }

  const std::vector<Index>& ints(const char* name) {
    return ints_.emplace_back(problem_.at(name).at("data").get<std::vector<Index>>());
  }

  std::array<Index, 4> shape(const char* name) const { return problem_.at(name).at("shape"); }

  fw::View<float> tokens(const char* name) {
    const auto [batch, seq, heads, dim] = shape(name);
    return fw::bshd(floats(name).data(), batch, seq, heads, dim);
  }

  fw::PairView<float> pairs(const char* name) {
    const auto [batch, heads, queries, keys] = shape(name);
    return fw::bhqk(floats(name).data(), batch, heads, queries, keys);
  }

  fw::AnyMask mask() {
    fw::AnyMask all;
    if (problem_.value("causal", false)) all = fw::Causal{};
    if (has("prefix")) all = all | fw::Prefix{problem_["prefix"].get<Index>()};
    if (has("window")) all = all & fw::Window{problem_["window"][0], problem_["window"][1]};
    if (has("chunk")) all = all & fw::Chunked{problem_["chunk"]};
    if (has("q_ids")) all = all & fw::Segments{ints("q_ids"), ints("kv_ids")};
    if (has("dense")) {
      const auto [batch, heads, queries, keys] = shape("dense");
      all = all & fw::DenseMask(fw::bhqk(ints("dense").data(), batch, heads, queries, keys));
    }
    return all;
  }

  fw::Options options() {
    fw::Options all{.soft_cap = problem_.value("soft_cap", 0.0f),
                    .bias_order = problem_.value("bias_order", fw::BiasOrder::after_cap),
                    .dropout = {.rate = problem_.value("dropout", 0.0f), .seed = 1},
                    .positions = fw::Positions::offset(problem_.value("offset", Index{0}))};
    if (has("scale")) all.scale = problem_["scale"].get<float>();
    if (has("slopes")) all.alibi_slopes = floats("slopes");
    return all;
  }

  json keeps(const fw::Axes& q, Index keys) {
    const fw::Dropout dropout = options().dropout;
    const Index offset = problem_.value("offset", Index{0});
    json all{{"shape", {q.batch, q.heads, q.seq, keys}}};
    for (Index row = 0; row < q.batch * q.heads * q.seq; ++row) {
      for (Index key = 0; key < keys; ++key) {
        all["data"].push_back(
            dropout.keeps(row / q.seq / q.heads, row / q.seq % q.heads, row % q.seq + offset, key));
      }
    }
    return all;
  }

  json problem_;
  std::map<std::string, std::vector<float>> floats_;
  std::deque<std::vector<Index>> ints_;
};

}  // namespace

int main() try {
  std::cout << Bridge(json::parse(std::cin)).run();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
