// The reference is what everything else is held to, so it is checked on its own.
#include "flashway/reference.h"

#include <numeric>

#include "flashway/reference/naive.h"
#include "support/dense.h"

namespace flashway::test {
namespace {

TEST(Reference, GradientsMatchFiniteDifferences) {
  for (const auto order : {BiasOrder::after_cap, BiasOrder::before_cap, BiasOrder::before_scale}) {
    Dense p({.batch = 2, .queries = 4, .keys = 5, .heads = 4, .kv_heads = 2, .dim = 3, .v_dim = 2});
    std::vector<float> bias = normals(80, 11);
    std::vector<float> sinks = normals(8, 12);
    const std::vector<float> d_lse = normals(32, 13);
    const std::vector<float> slopes{0.5f, 0.25f, 0.1f, 0};
    p.in.bias = bhqk(bias.data(), 1, 4, 4, 5);
    p.in.sinks = Sinks::per_head(sinks);
    p.d.lse = d_lse;
    const Options options{.scale = 0.7f,
                          .soft_cap = 2,
                          .bias_order = order,
                          .alibi_slopes = slopes,
                          .dropout = {0.3f, 5},
                          .positions = Positions::offset(-1)};
    const Causal mask;
    const detail::Call call = detail::describe(p.in, p.result, mask, options, {});
    const detail::GradientCall d = detail::describe(p.d);
    const auto erased = detail::erase_mask(mask, detail::validate_backward(call, d));
    const auto loss = [&] {
      const auto r = detail::NaiveAttention(call, {}, erased).run();
      return std::inner_product(p.d_out.begin(), p.d_out.end(), r.out.values.begin(), 0.0) +
             std::inner_product(d_lse.begin(), d_lse.end(), r.lse.values.begin(), 0.0);
    };

    const auto exact = detail::NaiveAttention(call, {.d = &d}, erased).run();
    for (const auto& [input, gradient] : {std::pair{&p.q, &exact.d_q},
                                          {&p.k, &exact.d_k},
                                          {&p.v, &exact.d_v},
                                          {&bias, &exact.d_bias},
                                          {&sinks, &exact.d_sinks}}) {
      for (std::size_t i = 0; i < input->size(); ++i) {
        float& x = (*input)[i];
        const float middle = x;
        const double high = x = middle + 1e-4f;
        const double loss_high = loss();
        const double low = x = middle - 1e-4f;
        EXPECT_NEAR(gradient->values[i], (loss_high - loss()) / (high - low), 1e-6);
        x = middle;
      }
    }
  }
}

TEST(Reference, WritesWhatTheKernelsWrite) {
  Dense kernel;
  Dense naive;
  kernel.run(Causal{});
  reference::forward(naive.in, naive.result, Causal{});
  reference::backward(naive.in, naive.result, naive.d, Causal{});
  EXPECT_THAT(kernel.lse, testing::Pointwise(testing::FloatNear(1e-5f), naive.lse));
  for (const auto& [got, want] : {std::pair{kernel.result.out, naive.result.out},
                                  {kernel.d.q, naive.d.q},
                                  {kernel.d.k, naive.d.k},
                                  {kernel.d.v, naive.d.v}}) {
    EXPECT_LT(reference::compare(got, want).error, 1e-5);
  }
}

TEST(Reference, CompareFindsTheLargestErrorAndWhere) {
  std::vector<float> got(24, 1);
  std::vector<bf16> want(24, hwy::BF16FromF32(1));
  const auto compare = [&] {
    return reference::compare(bshd(got.data(), 1, 2, 3, 4), bshd(want.data(), 1, 2, 3, 4));
  };
  got[2] = 1.25f;
  got[21] = 1.5f;
  EXPECT_EQ(compare().error, 0.5);
  EXPECT_THAT(compare().index, testing::ElementsAre(0, 1, 2, 1));
  got[3] = NAN;
  EXPECT_EQ(compare().error, INFINITY);
  want[3] = hwy::BF16FromF32(NAN);
  EXPECT_EQ(compare().error, 0.5);
}

TEST(Reference, ChecksCatchOneSlightlyWrongElement) {
  Dense p;
  ASSERT_TRUE(p.is_right());
  for (std::vector<float>* tensor : {&p.out, &p.lse, &p.d_q, &p.d_k, &p.d_v}) {
    const float right = tensor->back();
    for (const float wrong : {right + 1e-4f, NAN}) {
      tensor->back() = wrong;
      EXPECT_FALSE(reference::check_forward(p.in, p.result).ok() &&
                   reference::check_backward(p.in, p.result, p.d, Full{}).ok());
    }
    tensor->back() = right;
  }
}

}  // namespace
}  // namespace flashway::test
