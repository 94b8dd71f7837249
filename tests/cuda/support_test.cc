// Each feature through cuDNN's check for each architecture, and then against the reference. The
// table in docs/cuda.md is what this finds.
#include <fstream>
#include <sstream>

#include "gpu_problem.h"

namespace flashway::test {
namespace {

struct Feature {
  const char* name;
  Sizes sizes;
  std::function<void(GpuProblem<bf16>&)> add;
};

constexpr Sizes usual{.batch = 2, .queries = 80, .keys = 80, .dim = 64, .v_dim = 64};

constexpr Sizes with_heads(Index dim, Index v_dim) {
  return {.queries = 40, .keys = 40, .heads = 2, .kv_heads = 1, .dim = dim, .v_dim = v_dim};
}

constexpr Sizes with_tokens(Index batch, Index queries, Index keys) {
  return {.batch = batch, .queries = queries, .keys = keys, .dim = 64, .v_dim = 64};
}

std::vector<Feature> features() {
  using P = GpuProblem<bf16>;
  const auto causal = [](P& p) { p.mask = Causal{}; };
  const auto bottom_right = [](P& p) {
    p.mask = Causal{};
    p.options.positions = Positions::bottom_right();
  };
  const auto padded = [](P& p) {
    p.q_list = {50, 80};
    p.in.lengths = Lengths::padded(p.q_list, p.q_list);
  };
  const auto documents = [](P& p) {
    for (Index token = 0; token < 160; ++token) p.q_list.push_back(token / 50);
    p.mask = Causal{} & Segments{p.q_list, p.q_list};
  };
  const auto with_cap = [](const auto& other) {
    return [=](P& p) {
      other(p);
      p.options.soft_cap = 2;
    };
  };
  const auto with_bias = [](const auto& other) {
    return [=](P& p) {
      other(p);
      p.add_bias({1, 4, p.in.q.shape().seq, p.in.k.shape().seq});
    };
  };
  const auto pages = [=](P& p) {
    bottom_right(p);
    p.add_pages(16);
    p.kv_list = {50, 96};
    p.in.lengths = Lengths::padded({}, p.kv_list);
  };
  return {{"Grouped heads, no mask", usual, [](P& /*p*/) {}},
          {"Causal, top left", with_tokens(2, 50, 80),
           [](P& p) { p.mask = Causal{}, p.options.positions = Positions::top_left(); }},
          {"Causal, bottom right", with_tokens(2, 50, 80), bottom_right},
          {"One query", with_tokens(2, 1, 80), bottom_right},
          {"One query and one key", with_tokens(2, 1, 1), [](P& p) { p.add_sinks(1); }},
          {"A window, on one side or both", usual, [](P& p) { p.mask = Window{9, 3}; }},
          {"Padded lengths", usual, padded},
          {"Packed lengths", with_tokens(1, 80, 80),
           [](P& p) {
             p.mask = Causal{};
             p.q_list = {0, 30, 31, 75};
             p.in.lengths = Lengths::packed(p.q_list, p.q_list);
           }},
          {"Segment ids in runs", usual, documents},
          {"Other segment ids, and any other mask", usual,
           [](P& p) {
             for (Index token = 0; token < 80; ++token) p.q_list.push_back(token % 3);
             p.mask = Causal{} & Segments{p.q_list, p.q_list};
           }},
          {"A bias and its gradient", usual, with_bias(causal)},
          {"The same, bottom right", with_tokens(2, 50, 80), with_bias(bottom_right)},
          {"The same, with segment ids", usual, with_bias(documents)},
          {"Sinks and their gradient", usual, [=](P& p) { documents(p), p.add_sinks(2); }},
          {"A soft cap", usual, with_cap([](P& p) { p.mask = Window::causal(20); })},
          {"The same, with padded lengths", usual, with_cap(padded)},
          {"The same, with segment ids", usual, with_cap(documents)},
          {"The same, with a bias and its gradient", usual, with_cap(with_bias(causal))},
          {"Pages", with_tokens(2, 3, 96), pages},
          {"Pages, under `Values::finite`", with_tokens(2, 1, 96),
           [=](P& p) { pages(p), p.values = cuda::Values::finite; }},
          {"Head size 1", with_heads(1, 1), causal},
          {"Head size 72, with V 36", with_heads(72, 36), causal},
          {"Head size 128", with_heads(128, 128), causal},
          {"Head size 160", with_heads(160, 160), causal},
          {"Head size 192, with V 128", with_heads(192, 128), causal},
          {"Head size 256", with_heads(256, 256), causal},
          {"Head size 512", with_heads(512, 512), causal}};
}

/// The passes that are not refused, each of which has to be right.
std::string passes_with(const Feature& feature) {
  GpuProblem<bf16> p(feature.sizes);
  feature.add(p);
  std::string passes = "refused";
  for (const bool goes_backward : {false, true}) {
    try {
      EXPECT_TRUE(p.is_right_on_gpu(goes_backward)) << feature.name;
      passes = goes_backward ? "both" : "forward";
    } catch (const Error& refusal) {
      EXPECT_THAT(refusal.what(),
                  testing::ContainsRegex(" refuses (forward|backward) with |was given Pages"));
    }
  }
  return passes;
}

TEST(Support, IsAsTheManualSays) {
  std::ostringstream table;
  table << "| Feature | sm_80 | sm_90 | sm_100 |\n|---|---|---|---|\n";
  for (const Feature& feature : features()) {
    table << "| " << feature.name;
    for (const int sm : {80, 90, 100}) {
      SCOPED_TRACE(sm);
      detail::cudnn::stand_in = std::make_shared<HostDevice>(sm);
      table << " | " << passes_with(feature);
    }
    table << " |\n";
  }
  detail::cudnn::stand_in = nullptr;
  std::ostringstream manual;
  manual << std::ifstream(FLASHWAY_SOURCE_DIR "/docs/cuda.md").rdbuf();
  EXPECT_NE(manual.str().find(table.str()), std::string::npos) << "docs/cuda.md should have:\n"
                                                               << table.str();
}

using Features = OnEachGpu;
INSTANTIATE_TEST_SUITE_P(On, Features, testing::Values(0), name_of_gpu);

TEST_P(Features, AreRightOrRefusedByName) {
  EXPECT_EQ(passes_with(features().front()), "both");
  for (const Feature& feature : features()) RecordProperty(feature.name, passes_with(feature));
}

}  // namespace
}  // namespace flashway::test
