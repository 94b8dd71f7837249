// What only CUDA's runtime can show: streams, CUDA graphs, threads, and calls that fill a GPU.
#include <cuda_runtime_api.h>

#include <chrono>
#include <future>
#include <thread>

#include "gpu_problem.h"

namespace flashway::test {
namespace {

/// Has a stream that does not wait for the default one, and a problem's inputs on the GPU.
class Streams : public OnEachGpu {
 protected:
  void SetUp() override {
    OnEachGpu::SetUp();
    if (IsSkipped()) return;
    ASSERT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
    mirror.emplace();
    for (auto* tensor : {&p.q, &p.k, &p.v, &p.out}) mirror->add(*tensor);
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    go_forward(cuda::Values::any);  // It compiles the kernels.
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  }

  void TearDown() override {
    if (stream != nullptr) cudaStreamDestroy(stream);
  }

  void go_forward(cuda::Values values) {
    cuda::forward((*mirror)(p.in), {(*mirror)(p.result.out)}, Causal{}, {}, stream, values);
  }

  /// Q gets the other sign, once the stream has idled for longer than a call takes.
  void negate_queries_late() {
    multiply(-1, p.q);
    bf16* const negated = mirror->add(spare = p.q);
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    const auto idle = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(100)); };
    ASSERT_EQ(cudaLaunchHostFunc(stream, idle, nullptr), cudaSuccess);
    ASSERT_EQ(cudaMemcpyAsync((*mirror)(p.q.data()), negated, p.q.size() * sizeof(bf16),
                              cudaMemcpyDeviceToDevice, stream),
              cudaSuccess);
  }

  testing::AssertionResult has_right_output() {
    reference::forward(p.in, p.result, Causal{});
    const std::vector<float> want = floats_of(p.out);
    EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
    mirror->copy_back();
    return is_near("out", floats_of(p.out), want, GpuProblem<bf16>::tolerance);
  }

  GpuProblem<bf16> p;
  std::vector<bf16> spare;
  std::optional<Mirror> mirror;
  cudaStream_t stream = nullptr;
};
INSTANTIATE_TEST_SUITE_P(On, Streams, testing::Values(0), name_of_gpu);

TEST_P(Streams, ACallWaitsForTheWorkBeforeIt) {
  for (const cuda::Values values : {cuda::Values::any, cuda::Values::finite}) {
    negate_queries_late();
    go_forward(values);
    EXPECT_TRUE(has_right_output());
  }
}

TEST_P(Streams, ACudaGraphReplaysACallOrRefusesItsLists) {
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_THAT([&] { go_forward(cuda::Values::any); }, is_refused("a CUDA graph cannot capture it"));
  go_forward(cuda::Values::finite);
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  cudaGraphExec_t replay = nullptr;
  ASSERT_EQ(cudaGraphInstantiate(&replay, graph), cudaSuccess);
  for (int turn = 0; turn < 2; ++turn) {
    negate_queries_late();
    ASSERT_EQ(cudaGraphLaunch(replay, stream), cudaSuccess);
    EXPECT_TRUE(has_right_output());
  }
  cudaGraphExecDestroy(replay);
  cudaGraphDestroy(graph);
}

using WholeGpu = OnEachGpu;
INSTANTIATE_TEST_SUITE_P(On, WholeGpu, testing::Values(0), name_of_gpu);

TEST_P(WholeGpu, ServesSeveralThreadsAtOnce) {
  std::vector<std::future<testing::AssertionResult>> verdicts;
  for (const Index window : {5, 5, 20}) {
    verdicts.push_back(std::async(std::launch::async, [window] {
      GpuProblem<f16> p;
      p.mask = Window::causal(window);
      return p.is_right_on_gpu();
    }));
  }
  for (auto& verdict : verdicts) EXPECT_TRUE(verdict.get());
}

// cuDNN then has several tiles in a document.
TEST_P(WholeGpu, IsRightOnALargeBatchOfDocuments) {
  constexpr Index tokens = 700;
  GpuProblem<bf16> p({.batch = 6,
                      .queries = tokens,
                      .keys = tokens,
                      .heads = 16,
                      .kv_heads = 4,
                      .dim = 64,
                      .v_dim = 64});
  for (Index token = 0; token < 6 * tokens; ++token) p.q_list.push_back(token / 450);
  p.mask = Causal{} & Segments{p.q_list, p.q_list};
  p.add_sinks(1);
  EXPECT_TRUE(p.is_right_on_gpu());
}

}  // namespace
}  // namespace flashway::test
