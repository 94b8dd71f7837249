#include "flashway/layer.h"

#include "support/dense.h"

namespace flashway::test {
namespace {

using Layer = DotProductAttention<float>;
using Matrix = Layer::Matrix;

constexpr LayerConfig config{.heads = 4, .kv_heads = 2, .dim = 32, .v_dim = 16};

Matrix matrix(const std::vector<float>& values, Index columns) {
  return Eigen::Map<const Matrix>(values.data(), std::ssize(values) / columns, columns);
}

TEST(Layer, GivesWhatTheCallsGiveAndOwnsWhatBackwardNeeds) {
  std::vector<float> slopes{0.1f, 0.2f, 0.3f, 0.4f};
  LayerConfig with_options = config;
  with_options.options = {.soft_cap = 5, .alibi_slopes = slopes, .dropout = {0.2f, 1}};
  Layer first(with_options);
  Layer layer = std::move(first);

  for (const Index keys : {50, 130}) {  // There is no maximum length.
    Dense p({.batch = 2, .queries = 40, .keys = keys});
    std::vector<float> bias = normals(4 * keys, 7);
    std::vector<float> sinks = normals(4, 8);
    std::vector<float> d_bias = poisoned(4 * keys);
    std::vector<float> d_sinks = poisoned(4);
    std::vector<int> used{45, 50};
    std::vector<int> offsets{3, 8};
    p.in = {p.in.q,
            p.in.k,
            p.in.v,
            bhqk(bias.data(), 1, 4, 1, keys),
            Sinks::per_head(sinks),
            Lengths::padded({}, used)};
    p.d.bias = bhqk(d_bias.data(), 1, 4, 1, keys);
    p.d.sinks = d_sinks;
    slopes = {0.1f, 0.2f, 0.3f, 0.4f};
    Options options = with_options.options;
    options.dropout = layer.next_dropout();
    options.positions = Positions::offset(offsets);
    p.run(Causal{}, options);
    std::ranges::fill(slopes, NAN);

    const Eigen::MatrixXf column_major_q = matrix(p.q, 128);
    EXPECT_EQ(layer.forward(column_major_q, matrix(p.k, 64), 1.0f * matrix(p.v, 32),
                            {2, Causal{}, p.in.bias, p.in.sinks, p.in.lengths, options.positions}),
              matrix(p.out, 64));
    for (auto* list : {&bias, &sinks}) std::ranges::fill(*list, NAN);
    for (auto* list : {&used, &offsets}) std::ranges::fill(*list, -5);

    const Layer::InputGradients& d = layer.backward(matrix(p.d_out, 64));
    EXPECT_EQ(d.q, matrix(p.d_q, 128));
    EXPECT_EQ(d.k, matrix(p.d_k, 64));
    EXPECT_EQ(d.v, matrix(p.d_v, 32));
    EXPECT_EQ(d.bias, d_bias);
    EXPECT_EQ(d.sinks, d_sinks);
  }
}

TEST(Layer, OwnsWhatItsMaskBorrows) {
  std::vector<int> ids(140), prefixes(2);
  const Predicate by_ids([&](Index row, Index head, Index query, Index key) {
    return ids[detail::to_size(row * 70 + key)] <= head || query == key;
  });
  const Segments segments{ids, ids};
  for (const AnyMask& mask :
       std::vector<AnyMask>{segments, Causal{} & segments, Causal{} | Prefix{prefixes}, by_ids,
                            ~segments, PerHead({Causal{}, segments, Full{}, by_ids})}) {
    for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int>(i / 30);
    prefixes[0] = prefixes[1] = 40;
    Dense p({.batch = 2});
    p.run(mask);
    Layer layer(config);
    layer.forward(matrix(p.q, 128), matrix(p.k, 64), matrix(p.v, 32), {2, mask});
    for (auto* list : {&ids, &prefixes}) std::ranges::fill(*list, 0);
    const Layer::InputGradients& d = layer.backward(matrix(p.d_out, 64));
    EXPECT_TRUE(d.q.isApprox(matrix(p.d_q, 128)) && d.k.isApprox(matrix(p.d_k, 64)) &&
                d.v.isApprox(matrix(p.d_v, 32)));
  }
}

TEST(Layer, DropsOutAnewEachTrainingStepAndNeverInEvaluation) {
  Dense p;
  p.run();
  LayerConfig with_dropout = config;
  with_dropout.options.dropout.rate = 0.5f;
  Layer layer(with_dropout);
  const auto step = [&]() -> Matrix {
    return layer.forward(matrix(p.q, 128), matrix(p.k, 64), matrix(p.v, 32));
  };
  const Matrix first = step();
  EXPECT_NE(first, step());
  layer.eval();
  EXPECT_EQ(step(), matrix(p.out, 64));
  EXPECT_THAT([&] { layer.backward(first); }, is_refused("forward in training mode"));
  layer.train();
  EXPECT_NE(step(), matrix(p.out, 64));
}

TEST(Layer, DropsOtherWeightsThanAnotherLayerUnlessGivenItsSeed) {
  const Matrix x = Matrix::Random(20, 8);
  const auto of_a_new_layer = [&](const Dropout& dropout) -> Matrix {
    return Layer({.heads = 2, .dim = 4, .options = {.dropout = dropout}}).forward(x, x, x);
  };
  EXPECT_NE(of_a_new_layer({.rate = 0.1f}), of_a_new_layer({.rate = 0.1f}));
  EXPECT_EQ(of_a_new_layer({.rate = 0.1f, .seed = 0}), of_a_new_layer({.rate = 0.1f, .seed = 0}));
}

TEST(Layer, MayDoWithoutTheGradientOfItsBias) {
  Layer layer({.heads = 2, .dim = 4});
  const Matrix x = Matrix::Random(6, 8);
  const std::vector<float> bias = normals(36, 1);
  layer.forward(x, x, x, {.bias = bhqk(bias.data(), 1, 1, 6, 6)});
  const Layer::InputGradients all = Layer::InputGradients(layer.backward(x));
  layer.forward(x, x, x, {.bias = bhqk(bias.data(), 1, 1, 6, 6), .bias_gradient = false});
  EXPECT_TRUE(layer.backward(x).q.isApprox(all.q));
  EXPECT_THAT(layer.backward(x).bias, testing::IsEmpty());
  EXPECT_THAT(all.bias, testing::SizeIs(36));
}

TEST(Layer, TakesItsOwnOutputAsInput) {
  DotProductAttention<Eigen::bfloat16> layer({.heads = 2, .dim = 8});
  using Halves = decltype(layer)::Matrix;
  const Halves x = Matrix::Random(9, 16).cast<Eigen::bfloat16>();
  const Halves& once = layer.forward(x, x, x);
  const Halves copy = Halves(once);
  const Halves twice = Halves(layer.forward(once, once, once));
  EXPECT_TRUE(twice == layer.forward(copy, copy, copy));
}

TEST(Layer, RefusesMisuse) {
  Workspace workspace;
  EXPECT_THAT([] { Layer({.heads = 4, .kv_heads = 3, .dim = 8}); },
              is_refused("4 heads and k has 3"));
  EXPECT_THAT([] { Layer({.heads = 4}); }, is_refused("head size 0"));
  EXPECT_THAT([] { Layer({.heads = 1, .dim = 8, .backward_blocks = {-1}}); },
              is_refused("block sizes"));
  EXPECT_THAT([&] { Layer({.heads = 1, .dim = 8, .options = {.workspace = &workspace}}); },
              is_refused("has its own"));

  Layer layer({.heads = 2, .dim = 4});
  const Matrix x = Matrix::Random(6, 8);
  EXPECT_THAT([&] { layer.backward(x); }, is_refused("backward needs a forward"));
  layer.forward(x, x, x);
  const Matrix d_q = Matrix(layer.backward(x).q);
  EXPECT_THAT([&] { layer.forward(x, x.leftCols(6), x); },
              is_refused("k has 6 columns; expected 8"));
  EXPECT_THAT([&] { layer.forward(x, x, x.topRows(2)); }, is_refused("v has shape"));
  EXPECT_THAT([&] { layer.backward(x.topRows(2)); }, is_refused("Gradients::out has shape"));
  EXPECT_EQ(layer.backward(x).q, d_q);  // The refusals lost nothing.
}

}  // namespace
}  // namespace flashway::test
