// What the GPU back end refuses, by name and with nothing written.
#include "gpu_problem.h"

namespace flashway::test {
namespace {

using Refusals = OnEachGpu;
INSTANTIATE_TEST_SUITE_P(On, Refusals, testing::Values(80, 0), name_of_gpu);

using Problem = GpuProblem<bf16>;

bool is_all_nan(const std::vector<bf16>& values) {
  return std::ranges::all_of(floats_of(values), [](float value) { return std::isnan(value); });
}

void expect_refused(const std::string& words, const std::function<void(Problem&)>& spoil) {
  Problem p;
  spoil(p);
  EXPECT_THAT([&] { p.run_on_gpu(); }, is_refused(words));
  EXPECT_TRUE(is_all_nan(p.d_q)) << words;
  EXPECT_EQ(is_all_nan(p.out), words.find("Gradients") == std::string::npos) << words;
}

TEST_P(Refusals, NameEachOptionThatIsNotHonoured) {
  const std::vector<float> slopes(4, 0.5f);
  const ScoreFunction score([](float x, Index, Index, Index, Index) { return x; });
  ThreadPool pool(1);
  Workspace workspace;
  expect_refused("dropout", [](Problem& p) { p.options.dropout = {0.1f, 1}; });
  expect_refused("alibi_slopes", [&](Problem& p) { p.options.alibi_slopes = slopes; });
  expect_refused("ScoreFunction", [&](Problem& p) { p.options.score = &score; });
  expect_refused("Executor", [&](Problem& p) { p.options.executor = &pool; });
  expect_refused("Workspace", [&](Problem& p) { p.options.workspace = &workspace; });
  expect_refused("a scale of 0 or below", [](Problem& p) { p.options.scale = -1; });
  expect_refused("Gradients::lse", [](Problem& p) { p.d.lse = p.lse; });
  expect_refused("Bias::relative", [](Problem& p) {
    p.add_bias({1, 1, 1, 9});
    p.in.bias = Bias::relative(bhqk(p.bias.data(), 1, 1, 1, 9), 4);
  });
  expect_refused("a bias before the soft cap", [](Problem& p) {
    p.add_bias({1, 1, 70, 70});
    p.options = {.soft_cap = 5, .bias_order = BiasOrder::before_cap};
  });
  EXPECT_THAT([] { GpuProblem<float>().run_on_gpu(); }, is_refused("float tensors"));
}

TEST_P(Refusals, IncludeThoseOfTheCpu) {
  expect_refused("v has shape", [](Problem& p) { p.in.v = p.in.v.slice_seq(0, 9); });
  expect_refused("Window has left -1", [](Problem& p) { p.mask = Causal{} & Window{-1}; });
  expect_refused("entry 1 of row 0 of the page table is 99", [](Problem& p) {
    p.add_pages(10);
    p.table[1] = 99;
  });
}

TEST_P(Refusals, NameHostMemory) {
  std::vector<bf16> tokens(std::size_t{70} * 4 * 32);
  std::vector<float> floats(std::size_t{70} * 70);
  expect_refused("k is in host memory",
                 [&](Problem& p) { p.in.k = bshd(tokens.data(), 1, 70, 2, 32); });
  expect_refused("Gradients::q is in host memory",
                 [&](Problem& p) { p.d.q = bshd(tokens.data(), 1, 70, 4, 32); });
  expect_refused("lse is in host memory", [&](Problem& p) { p.result.lse = {floats.data(), 280}; });
  expect_refused("the bias is in host memory",
                 [&](Problem& p) { p.in.bias = bhqk(floats.data(), 1, 1, 70, 70); });
  expect_refused("sinks is in host memory",
                 [&](Problem& p) { p.in.sinks = Sinks::shared({floats.data(), 1}); });
}

TEST_P(Refusals, NameALayoutThatCudnnWouldMisread) {
  for (const auto& [start, strides] : {std::pair{1, Axes{0, 32, 16, 1}},
                                       {0, Axes{0, 28, 16, 1}},
                                       {0, Axes{0, 32, 1, 2}},
                                       {0, Axes{0, 32, 0, 1}},
                                       {16, Axes{0, 32, -16, 1}}}) {
    expect_refused("which cuDNN would misread", [first = start, steps = strides](Problem& p) {
      p.in.v = View<const bf16>(p.k.data() + first, p.in.v.shape(), steps);
    });
  }
}

TEST_P(Refusals, AFailedAllocationWritesNothing) {
  if (!host) GTEST_SKIP() << "only the host can fail on request";
  Problem p({.dim = 20});
  p.mask = Causal{};
  p.add_sinks(1);
  Index failures = 0;
  for (;; ++failures) {
    host->allocations_until_failure = failures;
    try {
      p.run_on_gpu(false);
      break;
    } catch (const std::runtime_error&) {
      ASSERT_TRUE(is_all_nan(p.out)) << failures;
    }
  }
  EXPECT_GT(failures, 15);
}

TEST(Device, ThatIsMissingIsAClearError) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto call_without_a_gpu = [] {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    Dense<bf16> p;
    try {
      cuda::forward(p.in, p.result);
    } catch (const std::runtime_error& error) {
      std::cerr << error.what();
    }
    std::exit(0);
  };
  EXPECT_EXIT(call_without_a_gpu(), testing::ExitedWithCode(0),
              "there is no usable NVIDIA GPU or driver: .");
}

}  // namespace
}  // namespace flashway::test
