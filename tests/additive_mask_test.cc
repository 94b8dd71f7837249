// Bias::additive_mask. The random mixes of property_test.cc draw it too.
#include "flashway/layer.h"
#include "flashway/reference.h"
#include "support/dense.h"

namespace flashway::test {
namespace {

constexpr float hidden = -std::numeric_limits<float>::infinity();

/// [queries, keys], with `shown(query - key)` on and below the diagonal.
template <class Shown>
std::vector<float> causal_values(Index tokens, const Shown& shown) {
  std::vector<float> values;
  for (Index pair = 0; pair < tokens * tokens; ++pair) {
    const Index distance = pair / tokens - pair % tokens;
    values.push_back(distance >= 0 ? shown(static_cast<float>(distance)) : hidden);
  }
  return values;
}

TEST(AdditiveMask, OfZerosGivesTheBitsOfTheSameMask) {
  const std::vector values = causal_values(300, [](float) { return 0.0f; });
  Dense want({.queries = 300, .keys = 300});
  Dense got({.queries = 300, .keys = 300});
  want.run(Causal{});
  got.in.bias = Bias::additive_mask(bhqk(values.data(), 1, 1, 300, 300));
  got.run();
  EXPECT_TRUE(same_bits(got.out, want.out) && same_bits(got.d_k, want.d_k));
}

TEST(AdditiveMask, WithFactorsIsAlibi) {
  const std::vector values = causal_values(100, [](float distance) { return -distance; });
  const std::vector slopes{0.5f, 0.25f, 0.1f, 0.01f};
  Dense want({.queries = 100, .keys = 100});
  Dense got({.queries = 100, .keys = 100});
  want.run(Causal{}, {.alibi_slopes = slopes});
  got.in.bias = Bias::additive_mask(bhqk(values.data(), 1, 1, 100, 100), slopes);
  EXPECT_TRUE(got.is_right());
  EXPECT_THAT(got.out, testing::Pointwise(testing::FloatNear(2e-6f), want.out));
}

TEST(AdditiveMask, KeepsItsHiddenKeysOutOfTheWork) {
  struct Counter final : Executor {
    int threads() const override { return 8; }
    void run(int count, const std::function<void(int)>& job) override {
      for (jobs += count; count > 0;) job(--count);
    }
    int jobs = 0;
  } counter;
  Dense p({.queries = 1, .keys = 50000, .heads = 8, .kv_heads = 8, .dim = 16});
  std::vector<float> values(50000, hidden);
  std::fill_n(values.begin() + 7000, 100, -1.5f);
  p.in.bias = Bias::additive_mask(bhqk(values.data(), 1, 1, 1, 50000));
  forward(p.in, p.result, Full{}, {.executor = &counter});
  EXPECT_EQ(counter.jobs, 0);
  p.in.bias = bhqk(values.data(), 1, 1, 1, 50000);
  forward(p.in, p.result, Full{}, {.executor = &counter});
  EXPECT_EQ(counter.jobs, 8);
}

TEST(AdditiveMask, ARowsBitsDoNotDependOnWhatAnotherRowHides) {
  Dense p({.batch = 2, .queries = 128, .keys = 128, .heads = 4, .kv_heads = 1});
  std::vector<float> values(std::size_t{2} * 4 * 128 * 128);
  p.in.bias = Bias::additive_mask(bhqk(values.data(), 2, 4, 128, 128));
  const auto first_rows_d_k = [&] {
    p.run();
    return std::vector(p.d_k.begin(), p.d_k.begin() + std::ssize(p.d_k) / 2);
  };
  const std::vector before = first_rows_d_k();
  values.back() = hidden;
  EXPECT_TRUE(same_bits(first_rows_d_k(), before));
}

TEST(AdditiveMask, AddsTheLowestFiniteNumber) {
  Dense p({.queries = 1, .keys = 2, .heads = 1, .kv_heads = 1, .v_dim = 1});
  const std::vector values{hwy::LowestValue<f16>(), hwy::F16FromF32(hidden)};
  p.in.bias = Bias::additive_mask(bhqk(values.data(), 1, 1, 1, 2));
  p.run();
  EXPECT_EQ(p.out[0], p.v[0]);
}

TEST(AdditiveMask, HidesEntriesThatNameNoPage) {
  Dense p({.queries = 2, .keys = 3, .heads = 2, .kv_heads = 2});
  const std::vector table{2, -1, 0};
  std::vector values{0.0f, hidden, 1.0f, 0.0f, hidden, hidden};
  p.in.k = bshd(p.k.data(), 3, 1, 2, 32);
  p.in.v = bshd(p.v.data(), 3, 1, 2, 16);
  p.in.pages = {table, 3};
  p.in.bias = Bias::additive_mask(bhqk(values.data(), 1, 1, 2, 3));
  forward(p.in, p.result);
  EXPECT_TRUE(reference::check_forward(p.in, p.result).ok());
  values[4] = -9;
  EXPECT_THAT([&] { forward(p.in, p.result); }, is_refused("entry 1 of row 0 of the page table"));
  EXPECT_THAT([&] { reference::forward(p.in, p.result); }, is_refused("entry 1 of row 0"));
}

TEST(AdditiveMask, RefusesBadFactorsAndAGradient) {
  Dense p;
  std::vector<float> values(70);
  const auto run_with = [&](const std::vector<float>& factors) {
    p.in.bias = Bias::additive_mask(bhqk(values.data(), 1, 1, 1, 70), factors);
    p.run();
  };
  EXPECT_THAT([&] { run_with({1, 1}); }, is_refused("head_factors has 2 values; expected 4"));
  EXPECT_THAT([&] { run_with({1, 1, 0, 1}); }, is_refused("a factor of the additive mask is 0"));
  std::vector<float> gradient(70);
  p.d.bias = bhqk(gradient.data(), 1, 1, 1, 70);
  EXPECT_THAT([&] { run_with({}); }, is_refused("an additive mask has none"));
}

TEST(AdditiveMask, TheLayerKeepsItsFactorsUntilBackward) {
  using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const Matrix x = Matrix::Random(20, 16);
  const std::vector values = causal_values(20, [](float distance) { return -distance; });
  const auto gradient_with = [&](float later_factor) -> Matrix {
    std::vector factors{0.5f, 0.1f};
    DotProductAttention<float> layer({.heads = 2, .dim = 8});
    layer.forward(x, x, x,
                  {.bias = Bias::additive_mask(bhqk(values.data(), 1, 1, 20, 20), factors)});
    factors[0] = later_factor;
    const auto& d = layer.backward(x);
    EXPECT_TRUE(d.bias.empty());
    return d.q;
  };
  EXPECT_EQ(gradient_with(0.5f), gradient_with(7));
}

}  // namespace
}  // namespace flashway::test
