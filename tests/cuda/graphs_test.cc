// What cuDNN is asked for, which the results alone would not show, and that a wrong graph is
// caught.
#include "gpu_problem.h"

namespace flashway::test {
namespace {

using detail::cudnn::Four;
using detail::cudnn::Port;
using Graphs = OnEachGpu;
INSTANTIATE_TEST_SUITE_P(On, Graphs, testing::Values(90), name_of_gpu);

nlohmann::json& tensor_of(nlohmann::json& graph, Port port) {
  auto& all = graph["tensors"];
  return *std::find_if(all.begin(), all.end(), [&](const auto& t) { return t["uid"] == port + 1; });
}

TEST_P(Graphs, AWrongStrideWindowAlignmentLengthOrCapIsCaught) {
  GpuProblem<bf16> p({.batch = 2, .queries = 40, .keys = 70});
  p.mask = Window::causal(12);
  p.options.positions = Positions::bottom_right();
  p.kv_list = {55, 70};
  p.in.lengths = Lengths::padded({}, p.kv_list);
  ASSERT_TRUE(p.is_right_on_gpu());
  using Json = nlohmann::json;
  const std::pair<const char*, std::function<void(Json&)>> faults[] = {
      {"stride", [](Json& graph) { tensor_of(graph, Port::v)["stride"][1] = 0; }},
      {"window", [](Json& graph) { graph["nodes"][0]["left_bound"] = 11; }},
      {"alignment", [](Json& graph) { graph["nodes"][0]["diagonal_alignment"] = "TOP_LEFT"; }},
      {"lengths", [](Json& graph) { graph["nodes"][0]["inputs"].erase("SEQ_LEN_KV"); }}};
  for (const auto& [name, fault] : faults) {
    for (const char* pass : {"SDPA", "SDPA_BWD"}) {
      host->tamper = [pass, &apply = fault](Json& graph) {
        if (graph["nodes"][0]["tag"] == pass) apply(graph);
      };
      EXPECT_FALSE(p.is_right_on_gpu()) << name << " in " << pass;
    }
  }
  p.options.soft_cap = 1.5f;
  p.in.lengths = {};
  host->tamper = nullptr;
  ASSERT_TRUE(p.is_right_on_gpu());
  host->tamper = [](Json& graph) {
    if (graph["modifiers"].size() > 1) graph["modifiers"].erase(1);
  };
  EXPECT_FALSE(p.is_right_on_gpu());
}

TEST_P(Graphs, APlainCallIsCudnnAlone) {
  GpuProblem<bf16> p({.batch = 2});
  EXPECT_TRUE(p.is_right_on_gpu());
  p.mask = Causal{};
  p.values = cuda::Values::finite;
  EXPECT_TRUE(p.is_right_on_gpu());
  EXPECT_EQ(host->helpers_run, 0);
  EXPECT_EQ(host->last_graph["nodes"][0]["right_bound"], 0);
}

TEST_P(Graphs, FinitePagesAreReadWhereTheyLie) {
  GpuProblem<bf16> p({.batch = 2, .queries = 1, .keys = 96});
  p.add_pages(16);
  p.values = cuda::Values::finite;
  EXPECT_TRUE(p.is_right_on_gpu(false));
  EXPECT_EQ(tensor_of(host->last_graph, Port::k)["dim"], (Four{12, 2, 16, 32}));
  EXPECT_TRUE(host->last_graph["nodes"][0]["inputs"].contains("Page_table_V"));
}

TEST_P(Graphs, RunsOfIdsBecomePackedLengthsAndShareAGraph) {
  GpuProblem<bf16> p({.batch = 2});
  for (const Index document : {33, 40, 45}) {
    p.q_list.clear();
    for (Index token = 0; token < 70; ++token)
      p.q_list.push_back(token / document % 2 + token / 66 * 2);
    p.mask = Causal{} & Segments{p.q_list, p.q_list};
    EXPECT_TRUE(p.is_right_on_gpu());
    EXPECT_TRUE(tensor_of(host->last_graph, Port::q).contains("ragged_offset_uid"));
    EXPECT_FALSE(host->last_graph["nodes"][0]["inputs"].contains("Bias"));
  }
  EXPECT_EQ(host->graphs().size(), 2);
}

TEST_P(Graphs, DecodingInALargeCacheKeepsItsGraphAndCopiesOnlyWhatIsUsed) {
  GpuProblem<bf16> p({.queries = 1, .keys = 8192});
  p.mask = Window::causal(50);
  p.options.positions = Positions::bottom_right();
  for (const Index length : {130, 131, 200}) {
    p.kv_list = {length};
    p.in.lengths = Lengths::padded({}, p.kv_list);
    host->allocated_bytes = 0;
    EXPECT_TRUE(p.is_right_on_gpu(false));
    const auto mirrored = static_cast<Index>(2 * (p.k.size() + p.v.size()) * sizeof(bf16));
    EXPECT_LT(host->allocated_bytes - mirrored, 64 << 10);
  }
  EXPECT_EQ(host->graphs().size(), 1);
}

TEST(GraphCache, DropsTheGraphThatHasGoneUnusedTheLongest) {
  using namespace detail::cudnn;
  GraphCache cache(described_gpu(90), 2);
  const auto get = [&](Index tokens) {
    GraphSpec spec;
    for (const Port port : {q, k, v, out})
      spec.tensors[port] = {Type::bf16, {1, 1, tokens, 64}, contiguous_strides({1, 1, tokens, 64})};
    spec.tensors[stats] = {Type::f32, {1, 1, tokens, 1}, contiguous_strides({1, 1, tokens, 1})};
    return cache.get(spec);
  };
  const auto first = get(10), second = get(20);
  EXPECT_EQ(get(10), first);
  get(30);
  EXPECT_EQ(cache.size(), 2);
  EXPECT_EQ(get(10), first);
  EXPECT_NE(get(20), second);
}

}  // namespace
}  // namespace flashway::test
