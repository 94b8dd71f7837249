// Small inputs that attention libraries have got wrong, with values worked out on paper.
#include <cfloat>
#include <numeric>

#include "flashway/reference.h"
#include "support/dense.h"

namespace flashway::test {
namespace {

using Values = std::vector<float>;
using detail::to_size;

auto close_to(const Values& want, float tolerance = 1e-5f) {
  return testing::Pointwise(testing::NanSensitiveFloatNear(tolerance), want);
}

/// A [tokens, heads, dim] tensor whose values lie in the first channels, with zeros in the rest.
template <class T>
struct Column {
  Column(Index tokens, Index heads, Index dim, float value)
      : elements(to_size(tokens * heads * dim),
                 hwy::ConvertScalarTo<T>(std::isnan(value) ? NAN : 0.0f)),
        view(bshd(elements.data(), 1, tokens, heads, dim)) {
    *this = Values(to_size(tokens * heads), value);
  }

  Column& operator=(const Values& values) {
    for (Index i = 0; i < std::ssize(values); ++i) set(i, 0, values[to_size(i)]);
    return *this;
  }

  void set(Index row, Index channel, float value) {
    detail::store_float(value, &elements[to_size(row * view.shape().dim + channel)]);
  }

  Values channel(Index number = 0) const {
    Values values;
    for (Index i = number; i < std::ssize(elements); i += view.shape().dim) {
      values.push_back(detail::load_float(&elements[to_size(i)]));
    }
    return values;
  }

  std::vector<T> elements;
  View<T> view;
};

/// Scale 1, q = 0, k = 1, v[j] = j + 1 and dO = 1. The results start as NaN.
template <class T = float>
struct Tiny {
  explicit Tiny(const Sizes& s)
      : q(s.queries, s.heads, s.dim, 0),
        k(s.keys, s.kv_heads, s.dim, 1),
        v(s.keys, s.kv_heads, s.v_dim, 0),
        d_out(s.queries, s.heads, s.v_dim, 1),
        out(s.queries, s.heads, s.v_dim, NAN),
        d_q(s.queries, s.heads, s.dim, NAN),
        d_v(s.keys, s.kv_heads, s.v_dim, NAN),
        lse(poisoned(s.queries * s.heads)),
        in{q.view, k.view, v.view},
        d{.out = d_out.view, .q = d_q.view, .v = d_v.view} {
    for (Index row = 0; row < s.keys * s.kv_heads; ++row) {
      const Index key = row / s.kv_heads;
      v.set(row, 0, static_cast<float>(key + 1));
    }
  }

  /// Runs forward and backward, and returns the output's first channel.
  Values run(const AnyMask& mask = {}) {
    forward(in, {out.view, lse}, mask, options);
    backward(in, {out.view, lse}, d, mask, options);
    return out.channel();
  }

  Column<T> q, k, v, d_out, out, d_q, d_v;
  Values lse;
  Inputs<T> in;
  Gradients<T> d;
  Options options{.scale = 1.0f};
};

DenseMask dense(const std::vector<int>& elements, Index queries) {
  return DenseMask(bhqk(elements.data(), 1, 1, queries, std::ssize(elements) / queries));
}

class Pitfall : public testing::TestWithParam<Index> {
 protected:
  static Sizes sizes(Index queries, Index keys, Index heads = 1, Index kv_heads = 1) {
    return {1, queries, keys, heads, kv_heads, GetParam(), GetParam()};
  }
};

INSTANTIATE_TEST_SUITE_P(AtHeadSize, Pitfall, testing::Values(1, 64),
                         testing::PrintToStringParamName());

TEST_P(Pitfall, EmptyRow) {
  const Values bias{0, 0, -INFINITY, -INFINITY};
  for (const bool as_bias : {false, true}) {
    Tiny t(sizes(2, 2));
    if (as_bias) t.in.bias = bhqk(bias.data(), 1, 1, 2, 2);
    EXPECT_THAT(t.run(as_bias ? AnyMask() : dense({1, 1, 0, 0}, 2)), close_to({1.5, 0}));
    EXPECT_THAT(t.d_v.channel(), close_to({0.5, 0.5}));
    EXPECT_THAT(t.lse, close_to({std::log(2.0f), -INFINITY}));
  }
}

TEST_P(Pitfall, LowestFloatAsAMask) {
  Tiny t(sizes(1, 3));
  const Values bias{0, -FLT_MAX, -0.7f * FLT_MAX};
  t.in.bias = bhqk(bias.data(), 1, 1, 1, 3);
  for (const auto order : {BiasOrder::after_cap, BiasOrder::before_cap, BiasOrder::before_scale}) {
    t.options = {.scale = -1.0f, .soft_cap = 2, .bias_order = order};
    EXPECT_THAT(t.run(), close_to({1}));
  }
}

TEST_P(Pitfall, UnusedCacheSlots) {
  Tiny t(sizes(1, 8));
  for (auto* column : {&t.k, &t.v})
    std::fill(column->elements.begin() + 3 * GetParam(), column->elements.end(), NAN);
  const int used[] = {3};
  t.in.lengths = Lengths::padded({}, used);
  EXPECT_THAT(t.run(), close_to({2}));
}

TEST_P(Pitfall, RowsPastTheLastSequence) {
  Tiny t(sizes(5, 5));
  const int starts[] = {0, 3};
  t.in.lengths = Lengths::packed(starts, starts);
  EXPECT_THAT(t.run(), close_to({2, 2, 2, 0, 0}));
  EXPECT_THAT(t.d_v.channel(), close_to({1, 1, 1, 0, 0}));
}

TEST_P(Pitfall, CausalWithFewerQueries) {
  Tiny t(sizes(2, 5));
  EXPECT_THAT([&] { t.run(Causal{}); },
              testing::AllOf(is_refused("bottom_right"), is_refused("top_left")));
  t.options.positions = Positions::bottom_right();
  EXPECT_THAT(t.run(Causal{}), close_to({2.5, 3}));
  t.options.positions = Positions::top_left();
  EXPECT_THAT(t.run(Causal{}), close_to({1, 1.5}));
}

TEST_P(Pitfall, CausalWithFewerKeys) {
  Tiny t(sizes(5, 2));
  t.options.positions = Positions::bottom_right();
  EXPECT_THAT(t.run(Causal{}), close_to({0, 0, 0, 1, 1.5}));
}

TEST_P(Pitfall, WindowOffByOne) {
  EXPECT_THAT(Tiny(sizes(5, 5)).run(Window{.left = 1, .right = 0}),
              close_to({1, 1.5, 2.5, 3.5, 4.5}));
  EXPECT_THAT(Tiny(sizes(5, 5)).run(Window::causal(2)), close_to({1, 1.5, 2.5, 3.5, 4.5}));
}

TEST_P(Pitfall, AnOptionDroppedInAMix) {
  Tiny t(sizes(3, 3));
  t.v = {0, 0, 1000};
  for (std::uint64_t seed = 0; seed < 50; ++seed) {
    t.options.dropout = {0.5f, seed};
    const float last = t.options.dropout.keeps(0, 0, 2, 2) ? 2000.0f / 3 : 0;
    EXPECT_THAT(t.run(Causal{}), close_to({0, 0, last}, 1e-3f));
  }
}

TEST_P(Pitfall, AMaskTakenForALength) {
  EXPECT_THAT(Tiny(sizes(1, 4)).run(dense({0, 1, 0, 1}, 1)), close_to({3}));
}

TEST_P(Pitfall, OverlappingRowsAsSegments) {
  const std::vector mask{1, 1, 0, 0, 1, 1};
  EXPECT_THAT(Tiny(sizes(2, 3)).run(dense(mask, 2)), close_to({1.5, 2.5}));
  EXPECT_FALSE(to_segments(bhqk(mask.data(), 1, 1, 2, 3)));
}

TEST_P(Pitfall, ACausalMaskAsSegments) {
  const DenseMask mask = dense({1, 0, 0, 0, 1, 1, 0, 0, 1, 1, 1, 0, 1, 1, 1, 1}, 4);
  EXPECT_THAT(Tiny(sizes(4, 4)).run(mask), close_to({1, 1.5, 2, 2.5}));
}

TEST_P(Pitfall, SwappedBlocksAsSegments) {
  const DenseMask mask = dense({0, 0, 1, 1, 0, 0, 1, 1, 1, 1, 0, 0, 1, 1, 0, 0}, 4);
  EXPECT_THAT(Tiny(sizes(4, 4)).run(mask), close_to({3.5, 3.5, 1.5, 1.5}));
}

TEST_P(Pitfall, LastAxisStride) {
  const Index v_dim = std::max<Index>(2, GetParam());
  Tiny t({1, 1, 2, 1, 1, GetParam(), v_dim});
  Values buffer{1, 2, 3, 4};
  buffer.resize(to_size(2 * v_dim));
  t.in.v = {buffer.data(), {1, 2, 1, v_dim}, {0, 1, 0, 2}};
  EXPECT_THAT(t.run(), close_to({1.5}));
  EXPECT_THAT(t.out.channel(1), close_to({3.5}));
}

TEST_P(Pitfall, SharedKAndVWithAOneRowTail) {
  const Tiny one_head(sizes(33, 33));
  Tiny t(sizes(33, 33, 2, 2));
  t.in.k = {one_head.k.view.data(), t.in.k.shape(), {0, GetParam(), 0, 1}};
  t.in.v = {one_head.v.view.data(), t.in.v.shape(), {0, GetParam(), 0, 1}};
  std::vector<int> mask;
  for (int row = 0; row < 66; ++row) {
    for (int key = 0; key < 33; ++key) mask.push_back(key <= (row == 65 ? 0 : row % 33) ? 1 : 0);
  }
  const Values out = t.run(DenseMask(bhqk(mask.data(), 1, 2, 33, 33)));
  EXPECT_THAT((Values{out[64], out[65]}), close_to({17, 1}));
}

TEST_P(Pitfall, BroadcastBias) {
  Tiny t(sizes(1, 33));
  const float bias = 3;
  t.in.bias = bhqk(&bias, 1, 1, 1, 1);
  EXPECT_THAT(t.run(), close_to({17}));
}

TEST_P(Pitfall, OnlyTheBiasNeedsAGradient) {
  Tiny t(sizes(1, 2));
  const Values bias{0, 0};
  Values d_bias = poisoned(2);
  t.in.bias = bhqk(bias.data(), 1, 1, 1, 2);
  t.d = {.out = t.d.out, .bias = bhqk(d_bias.data(), 1, 1, 1, 2)};
  t.run();
  EXPECT_THAT(d_bias, close_to({-0.25, 0.25}));
}

TEST_P(Pitfall, SumsOverAHeadGroup) {
  Tiny t(sizes(1, 2, 6, 2));
  t.d_out = {1, 2, 3, 4, 5, 6};
  t.run();
  EXPECT_THAT(t.d_v.channel(), close_to({3, 7.5, 3, 7.5}));
}

TEST_P(Pitfall, VWiderThanK) {
  Tiny t({1, 1, 2, 1, 1, GetParam(), GetParam() + 2});
  t.k = {0, 1};
  t.v = {0, 1};
  for (const Index channel : {1, 2}) {
    t.v.set(1, channel, static_cast<float>(channel + 1));
    t.d_out.set(0, channel, 1);
  }
  t.run();
  EXPECT_THAT(Values(t.out.elements.begin(), t.out.elements.begin() + 3), close_to({0.5, 1, 1.5}));
  EXPECT_THAT(t.d_q.channel(), close_to({1.5}));
}

TEST(PitfallOfOneSize, OddHeadSize) {
  for (const Index dim : {46, 63}) {
    for (const Index queries : {1, 33}) {  // Decoding, and queries along the lanes.
      Tiny<bf16> t({1, queries, 33, 1, 1, dim, dim});
      t.k = Values(33, 0);
      t.k.set(32, dim - 1, 100);
      for (Index query = 0; query < queries; ++query) t.q.set(query, dim - 1, 1);
      for (Index i = 0; i < 33 * dim; ++i)
        t.v.set(i / dim, i % dim, t.v.channel()[to_size(i / dim)]);
      t.run();
      for (Index c = 0; c < dim; ++c) EXPECT_THAT(t.out.channel(c), testing::Each(33.0f));
    }
  }
}

TEST_P(Pitfall, ZeroOrNegativeScale) {
  Tiny t(sizes(2, 2));
  t.q = {1, 1};
  t.k = {0, std::log(3.0f)};
  t.v = {0, 4};
  for (const float scale : {1.0f, 0.0f, -1.0f}) {
    t.options.scale = scale;
    EXPECT_THAT(t.run(Causal{}), close_to({0, 2 + scale}));
  }
}

TEST_P(Pitfall, HalfPrecisionOverflow) {
  Tiny<f16> t(sizes(1, 2));
  t.q = {300};
  t.k = {300, 300};
  t.v = {1, 3};
  EXPECT_THAT(t.run(), close_to({2}));
  EXPECT_THAT(t.d_v.channel(), close_to({0.5, 0.5}));
}

TEST_P(Pitfall, LeftPadding) {
  Tiny t(sizes(4, 4));
  const int begin[] = {2};
  const int end[] = {4};
  t.in.lengths = Lengths::ranges(begin, end, begin, end);
  EXPECT_THAT(t.run(Causal{} | Prefix{.length = 1}), close_to({0, 0, 3, 3.5}));
}

TEST_P(Pitfall, AFutureNaN) {
  Tiny t(sizes(3, 3));
  t.v = {1, 2, NAN};
  EXPECT_THAT(t.run(Causal{}), close_to({1, 1.5, NAN}));
}

TEST(Blocks, FixedSizesAreTheSizesThatAreUsed) {
  Dense p({.queries = 100, .keys = 100, .heads = 1, .kv_heads = 1});
  struct Watcher : Full {
    BlockSizes* largest;

    static Visibility classify(const MaskTile& /*tile*/) { return Visibility::partial; }
    void fill(const MaskTile& tile, KeyBits bits) const {
      *largest = {std::max(largest->q, tile.queries.count), std::max(largest->kv, tile.keys.count)};
      Full::fill(tile, bits);
    }
  };
  BlockSizes in_forward;
  BlockSizes in_backward;
  forward(p.in, p.result, Watcher{{}, &in_forward}, {}, FixedBlocks<20, 10>{});
  backward(p.in, p.result, p.d, Watcher{{}, &in_backward}, {}, FixedBlocks<25, 14>{});
  EXPECT_EQ(in_forward, (BlockSizes{20, 10}));
  EXPECT_EQ(in_backward, (BlockSizes{25, 14}));
  EXPECT_TRUE(reference::check_forward(p.in, p.result).ok());
  EXPECT_TRUE(reference::check_backward(p.in, p.result, p.d, Full{}).ok());
}

}  // namespace
}  // namespace flashway::test
