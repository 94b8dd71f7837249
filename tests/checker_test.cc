// reference::check_forward and check_backward have to reject wrong tensors of any size.
#include "flashway/reference.h"
#include "support/dense.h"

namespace flashway::test {
namespace {

template <class T>
class Checker : public testing::Test {
 protected:
  static constexpr Sizes sizes{
      .queries = 256, .keys = 256, .heads = 1, .kv_heads = 1, .dim = 64, .v_dim = 64};
  static constexpr std::array results{&Dense<T>::out, &Dense<T>::d_q, &Dense<T>::d_k,
                                      &Dense<T>::d_v};

  static reference::Report check(const Dense<T>& p, std::vector<T> Dense<T>::* result,
                                 const Options& options = {}) {
    return result == &Dense<T>::out
               ? reference::check_forward(p.in, p.result, Causal{}, options)
               : reference::check_backward(p.in, p.result, p.d, Causal{}, options);
  }

  static void expect_wrong_tensors_rejected(Dense<T>& p, const Options& options) {
    // As if the last queries had skipped a block of their keys.
    p.run(Causal{} & Predicate([](Index, Index, Index query, Index key) {
            return query < 192 || key / 64 != 1;
          }),
          options);
    const std::array lacking{p.out, p.d_q, p.d_k, p.d_v};
    ASSERT_TRUE(p.is_right(Causal{}, options));
    for (std::size_t number = 0; number < results.size(); ++number) {
      std::vector<T>& tensor = p.*results[number];
      const std::vector<T> right = tensor;
      for (const float factor : {0.0f, 0.5f, -1.0f}) {
        multiply(factor, tensor);
        EXPECT_FALSE(check(p, results[number], options).ok()) << number << " times " << factor;
        std::ranges::copy(right, tensor.begin());
      }
      std::ranges::copy(lacking[number], tensor.begin());
      EXPECT_FALSE(check(p, results[number], options).ok()) << number << " lacks a block";
      std::ranges::copy(right, tensor.begin());
    }
  }
};

using Elements = testing::Types<float, bf16, f16>;
TYPED_TEST_SUITE(Checker, Elements, );

TYPED_TEST(Checker, RejectsWrongTensorsWhereGradientsAreSmall) {
  for (const bool has_means : {false, true}) {
    Dense<TypeParam> p(this->sizes);
    multiply(std::same_as<TypeParam, float> ? 1e-7f : 1e-3f, p.d_out);
    add(has_means ? 2 : 0, p.k);
    add(has_means ? 8 : 0, p.v);
    this->expect_wrong_tensors_rejected(
        p, {.precision = has_means ? Precision::bf16 : Precision::tensor});
  }
}

TYPED_TEST(Checker, RejectsAZeroOutputWhereOneKeyHasAllTheWeight) {
  for (const Precision precision : {Precision::tensor, Precision::bf16}) {
    Dense<TypeParam> p(this->sizes);
    const Options options{.scale = 1e4f, .precision = precision};
    forward(p.in, p.result, Causal{}, options);
    EXPECT_TRUE(this->check(p, &Dense<TypeParam>::out, options).ok());
    multiply(0, p.out);
    EXPECT_FALSE(this->check(p, &Dense<TypeParam>::out, options).ok());
  }
}

TYPED_TEST(Checker, HoldsLseToTheAccuracyOfFloat) {
  for (const Precision precision : {Precision::tensor, Precision::bf16}) {
    Dense<TypeParam> p(this->sizes);
    ASSERT_TRUE(p.is_right(Causal{}, {.precision = precision}));
    for (float& lse : p.lse) lse += 2e-5f;
    EXPECT_FALSE(this->check(p, &Dense<TypeParam>::out, {.precision = precision}).ok());
  }
}

TYPED_TEST(Checker, TolerancesScaleWithVAndDO) {
  using Problem = Dense<TypeParam>;
  const auto tolerances = [&](float v_size, float d_out_size) {
    Problem p(this->sizes);
    multiply(v_size, p.v);
    multiply(d_out_size, p.d_out);
    p.run(Causal{});
    // An error that is not allowed picks the element that is reported.
    for (const auto result : this->results) detail::store_float(NAN, &(p.*result)[9000]);
    const auto d = this->check(p, &Problem::d_q).tensors;
    return std::vector{this->check(p, &Problem::out).tensors[0].tolerance / v_size,
                       d[0].tolerance / v_size / d_out_size, d[1].tolerance / v_size / d_out_size,
                       d[2].tolerance / d_out_size};
  };
  const bool narrow = std::same_as<TypeParam, f16>;
  const std::vector<double> usual = tolerances(1, 1);
  const std::vector<double> scaled = narrow ? tolerances(4, 16) : tolerances(0x1p10f, 0x1p-40f);
  for (std::size_t i = 0; i < usual.size(); ++i) {
    EXPECT_NEAR(scaled[i] / usual[i], 1, narrow ? 1e-2 : 1e-9) << i;
  }
}

TEST(CheckBackward, RejectsADQThatTookTheOutputsRounding) {
  Dense<bf16> p({.queries = 256, .keys = 256, .heads = 1, .kv_heads = 1, .dim = 64, .v_dim = 64});
  add(2, p.k);
  add(8, p.v);
  ASSERT_TRUE(p.is_right());
  // Given only a part of the keys, backward leaves the correction to its caller.
  detail::GradientCall uncorrected = detail::describe(p.d);
  uncorrected.part = detail::GradientCall::Part{};
  detail::run_backward(detail::describe(p.in, p.result, Full{}, {}, {}), uncorrected,
                       detail::ErasedMaskFor<Full>({}));
  EXPECT_GT(p.relative_error(&Dense<bf16>::d_q), 0.2);
  EXPECT_FALSE(reference::check_backward(p.in, p.result, p.d, Full{}).ok());
}

// Backward takes Δ anew for the decoded sequence alone, so the two errors of Δ need not cancel.
TEST(Checker, AllowsForABiasThatADecodedSequenceSharesWithAnother) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    Dense<bf16> p({.batch = 2, .queries = 20, .keys = 3, .heads = 1, .kv_heads = 1, .v_dim = 80});
    std::ranges::copy(normals<bf16>(std::ssize(p.v), seed), p.v.begin());
    add(8, p.v);
    const std::array queries{20, 2};
    const std::vector<float> bias = normals(60, seed);
    std::vector<float> d_bias = poisoned(60);
    p.in.lengths = Lengths::padded(queries, {});
    p.in.bias = bhqk(bias.data(), 1, 1, 20, 3);
    p.d.bias = bhqk(d_bias.data(), 1, 1, 20, 3);
    EXPECT_TRUE(p.is_right()) << seed;
  }
}

}  // namespace
}  // namespace flashway::test
