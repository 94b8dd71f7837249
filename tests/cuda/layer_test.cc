// cuda::DotProductAttention.
#include "gpu_problem.h"

namespace flashway::test {
namespace {

using GpuLayer = OnEachGpu;
INSTANTIATE_TEST_SUITE_P(On, GpuLayer, testing::Values(90, 0), name_of_gpu);

constexpr LayerConfig config{.heads = 4, .kv_heads = 2, .dim = 32, .v_dim = 16};

template <class T>
std::vector<float> downloaded(const T* data, std::size_t count) {
  std::vector<T> values(count);
  detail::cudnn::open_device(nullptr)->copy(data, values.data(),
                                            static_cast<Index>(count * sizeof(T)));
  return floats_of(values);
}

TEST_P(GpuLayer, OwnsAllThatBackwardNeeds) {
  for (const bool ids_are_all : {true, false}) {
    GpuProblem<bf16> p({.batch = 2});
    for (Index token = 0; token < 70; ++token) p.q_list.push_back(token / 30);
    p.kv_list = {70, 44};
    p.mask = Causal{} & Segments{p.q_list, p.q_list};
    if (!ids_are_all)
      p.mask =
          p.mask & Predicate([&](Index, Index, Index, Index key) { return key != p.kv_list[1]; });
    p.in.lengths = Lengths::padded(p.kv_list, p.kv_list);
    p.add_bias({1, 4, 70, 70});
    p.add_sinks(1);
    reference::forward(p.in, p.result, p.mask);
    reference::backward(p.in, p.result, p.d, p.mask);
    const auto want = p.results();
    const auto expect_near = [&](const char* name, const auto* got) {
      EXPECT_TRUE(is_near(name, downloaded(got, want.at(name).size()), want.at(name), p.tolerance));
    };

    Mirror mirror;
    for (auto* tensor : {&p.q, &p.k, &p.v, &p.d_out}) mirror.add(*tensor);
    for (auto* floats : {&p.bias, &p.sinks}) mirror.add(*floats);
    const Inputs<bf16> in = mirror(p.in);
    cuda::DotProductAttention<bf16> layer(config);
    expect_near(
        "out",
        layer
            .forward(in.q, in.k, in.v,
                     {.mask = p.mask, .bias = in.bias, .sinks = in.sinks, .lengths = in.lengths})
            .data());

    const auto overwrite = [&](const auto& values) {
      const std::vector<std::byte> zeros(values.size() * sizeof values[0]);
      detail::cudnn::open_device(nullptr)->copy(
          zeros.data(), const_cast<void*>(mirror(static_cast<const void*>(values.data()))),
          std::ssize(zeros));
    };
    overwrite(p.q), overwrite(p.k), overwrite(p.v), overwrite(p.bias), overwrite(p.sinks);
    std::ranges::fill(p.q_list, 0);
    std::ranges::fill(p.kv_list, 1);
    const auto d = layer.backward(mirror(p.d.out));
    expect_near("dQ", d.q.data());
    expect_near("dK", d.k.data());
    expect_near("dV", d.v.data());
    expect_near("dBias", d.bias.data());
    expect_near("dSinks", d.sinks.data());
  }
}

TEST_P(GpuLayer, RefusesByNameAndKeepsItsLastStep) {
  using Layer = cuda::DotProductAttention<bf16>;
  EXPECT_THAT([] { Layer({.heads = 4, .dim = 8, .options = {.dropout = {0.1f}}}); },
              is_refused("dropout"));
  EXPECT_THAT([] { Layer({.heads = 4, .dim = 8, .backward_blocks = {64, 64}}); },
              is_refused("block sizes"));
  EXPECT_THAT([] { Layer({.heads = 4, .kv_heads = 3, .dim = 8}); },
              is_refused("q has 4 heads and k has 3"));

  GpuProblem<bf16> p;
  reference::forward(p.in, p.result);
  reference::backward(p.in, p.result, p.d, Full{});
  Mirror mirror;
  for (auto* tensor : {&p.q, &p.k, &p.v, &p.d_out}) mirror.add(*tensor);
  const Inputs<bf16> in = mirror(p.in);
  Layer layer(config);
  const auto go_backward = [&] { return layer.backward(mirror(p.d.out)); };
  EXPECT_THAT(go_backward, is_refused("needs a forward in training mode"));
  layer.forward(in.q, in.k, in.v);
  EXPECT_THAT([&] { layer.forward(in.k, in.k, in.v); }, is_refused("expected 4 heads of size 32"));
  EXPECT_THAT([&] { layer.forward(p.in.q, in.k, in.v); }, is_refused("q is in host memory"));
  EXPECT_THAT([&] { layer.forward(in.q, in.k, in.v, {.batch = 2}); },
              is_refused("LayerStep::batch is 2"));
  EXPECT_TRUE(is_near("dK", downloaded(go_backward().k.data(), p.d_k.size()), floats_of(p.d_k),
                      p.tolerance));

  layer.eval();
  EXPECT_TRUE(is_near("out", downloaded(layer.forward(in.q, in.k, in.v).data(), p.out.size()),
                      floats_of(p.out), p.tolerance));
  EXPECT_THAT(go_backward, is_refused("needs a forward in training mode"));
}

}  // namespace
}  // namespace flashway::test
