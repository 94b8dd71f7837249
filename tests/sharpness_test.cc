// How sharp the checker is in each precision: the faults that it finds, and its tolerances' sizes.
// docs/promises.md quotes both.
#include "flashway/reference.h"
#include "support/dense.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

FLASHWAY_SUITE_ON_EACH_TARGET(Sharpness);

constexpr Sizes one_head{
    .queries = 256, .keys = 256, .heads = 1, .kv_heads = 1, .dim = 64, .v_dim = 64};

template <class T>
void give_means_and_an_outlier_channel(Dense<T>& p) {
  add(1, p.k);
  add(0.5f, p.v);
  for (std::size_t i = 0; i < p.k.size(); i += 64) {
    detail::store_float(4 * detail::load_float(&p.k[i]), &p.k[i]);
  }
  multiply(1e-2f, p.d_out);
}

/// Each fault has to show in the output alone, and in each gradient.
template <class T>
void expect_planted_faults_found(Precision precision) {
  Dense<T> p(one_head);
  give_means_and_an_outlier_channel(p);
  const Window window = Window::causal(128);
  const Options options{.precision = precision};
  const bool has_backward = precision != Precision::int8;
  const auto verdicts = [&] {
    std::vector found{reference::check_forward(p.in, {p.result.out}, window, options).ok()};
    if (!has_backward) return found;
    for (const auto& d : reference::check_backward(p.in, p.result, p.d, window, options).tensors) {
      found.push_back(d.ok());
    }
    return found;
  };
  const auto run = [&](const AnyMask& mask, const Options& with) {
    has_backward ? p.run(mask, with) : forward(p.in, p.result, mask, with);
  };

  run(window, options);
  EXPECT_THAT(verdicts(), testing::Each(true));
  for (std::vector<T>* result : {&p.out, &p.d_q, &p.d_k, &p.d_v}) {
    std::copy_n(result->begin() + 201 * 64, 64, result->begin() + 200 * 64);
  }
  EXPECT_THAT(verdicts(), testing::Each(false)) << "a wrong row";
  run(window & Predicate([](Index, Index, Index, Index key) { return key != 150; }), options);
  EXPECT_THAT(verdicts(), testing::Each(false)) << "a missing key";
  run(Window::causal(127), options);
  EXPECT_THAT(verdicts(), testing::Each(false)) << "a window that is off by one";
  // A scale that is 1% off moves the output by about int8's own rounding.
  const float excess = precision == Precision::int8 && multiplies_in_int8() ? 0.02f : 0.01f;
  run(window, {.scale = (1 + excess) / 8, .precision = precision});
  std::vector<bool> found = verdicts();
  // With dS in bf16, dQ's own rounding is larger than this fault.
  const bool rounds_to_bf16 = std::same_as<T, bf16> || precision == Precision::bf16;
  if (has_backward && rounds_to_bf16 && multiplies_in_bf16()) found.erase(found.begin() + 1);
  EXPECT_THAT(found, testing::Each(false)) << "a scale that is off by " << excess;
}

TEST_P(Sharpness, PlantedFaultsAreFoundInEachPrecision) {
  for (const Precision precision :
       {Precision::tensor, Precision::int16, Precision::bf16, Precision::int8}) {
    SCOPED_TRACE(static_cast<int>(precision));
    expect_planted_faults_found<float>(precision);
    expect_planted_faults_found<bf16>(precision);
    expect_planted_faults_found<f16>(precision);
  }
}

TEST_P(Sharpness, KeysWithALargeSharedVectorDoNotBluntItForInt8) {
  for (const float shared_size : {0.0f, 4.0f, 10.0f}) {
    Dense p({.queries = 64, .keys = 512, .heads = 1, .kv_heads = 1, .dim = 128, .v_dim = 128});
    multiply(2, p.q);
    const std::vector<float> shared = normals(128, 9);
    for (std::size_t i = 0; i < p.k.size(); ++i) p.k[i] += shared_size * shared[i % 128];
    const Options options{.precision = Precision::int8};
    const auto passes = [&] {
      return reference::check_forward(p.in, {p.result.out}, Full{}, options).ok();
    };
    forward(p.in, p.result, Full{}, options);
    EXPECT_TRUE(passes()) << shared_size;
    multiply(0, p.out);
    EXPECT_FALSE(passes()) << shared_size;
    forward(p.in, p.result, Prefix{448}, options);
    EXPECT_FALSE(passes()) << shared_size;
  }
}

/// The root mean square of some elements' tolerances, over that of the tensor.
template <class T, class Check>
double relative_tolerance(std::vector<T>& tensor, std::size_t number, const Check& check) {
  double size = 0;
  for (const T& value : tensor) size += std::pow(detail::load_float(&value), 2);
  constexpr std::size_t samples = 4;
  double tolerance = 0;
  for (std::size_t i = 0; i < samples; ++i) {
    T& element = tensor[(2 * i + 1) * tensor.size() / (2 * samples) + i];
    const T right = std::exchange(element, hwy::ConvertScalarTo<T>(NAN));  // It is then reported.
    tolerance += std::pow(check().tensors[number].tolerance, 2);
    element = right;
  }
  return std::sqrt(tolerance / samples / (size / static_cast<double>(tensor.size())));
}

/// For the output, lse, dQ, dK and dV.
template <class T>
void expect_tolerances(const std::vector<double>& pinned, Precision precision = Precision::tensor) {
  Dense<T> p(one_head);
  // The standard libraries differ in their normal distributions, but not in this generator.
  std::mt19937 generator(1);
  for (std::vector<T>* input : {&p.q, &p.k, &p.v, &p.d_out}) {
    for (T& value : *input)
      detail::store_float(static_cast<float>(generator() % 3465) / 1000 - 1.732f, &value);
  }
  give_means_and_an_outlier_channel(p);
  const Options options{.precision = precision};
  const auto of_forward = [&] { return reference::check_forward(p.in, p.result, Full{}, options); };
  const auto of_backward = [&] {
    return reference::check_backward(p.in, p.result, p.d, Full{}, options);
  };
  forward(p.in, p.result, Full{}, options);
  std::vector found{relative_tolerance(p.out, 0, of_forward),
                    relative_tolerance(p.lse, 1, of_forward)};
  if (precision != Precision::int8) {
    backward(p.in, p.result, p.d, Full{}, options);
    for (std::size_t number = 0; std::vector<T>* gradient : {&p.d_q, &p.d_k, &p.d_v}) {
      found.push_back(relative_tolerance(*gradient, number++, of_backward));
    }
  }
  for (std::size_t i = 0; i < found.size(); ++i) {
    EXPECT_NEAR(found[i] / pinned[i], 1, 0.03)
        << "result " << i << " of " << testing::PrintToString(found);
  }
}

// A tolerance that grows fails here, and one that shrinks fails here or in the property test.
TEST_P(Sharpness, TheTolerancesAreThoseOfTheArithmeticThatRan) {
  const std::vector<double> in_float{4.33e-6, 9.8e-7, 1.82e-4, 1.61e-5, 1.30e-5};
  expect_tolerances<float>(in_float);
  expect_tolerances<f16>({4.20e-4, 9.8e-7, 9.09e-3, 9.24e-4, 4.72e-4});
  const std::vector<double> in_int16 =
      multiplies_in_int16() ? std::vector{1.05e-3, 9.8e-7, 5.87e-3, 6.09e-4, 8.69e-4} : in_float;
  expect_tolerances<float>(in_int16, Precision::int16);
  if (multiplies_in_bf16()) {
    expect_tolerances<float>({8.88e-3, 9.8e-7, 7.42e-2, 1.48e-2, 1.66e-2}, Precision::bf16);
    expect_tolerances<bf16>({1.22e-2, 9.8e-7, 8.12e-2, 1.67e-2, 1.98e-2});
  } else {
    expect_tolerances<float>(in_float, Precision::bf16);
    expect_tolerances<bf16>({3.33e-3, 9.8e-7, 1.54e-2, 3.93e-3, 3.31e-3});
  }
  if (multiplies_in_int8()) {
    expect_tolerances<float>({1.45e-2, 2.32e-5}, Precision::int8);
  } else if (!multiplies_in_bf16()) {
    expect_tolerances<float>(in_int16, Precision::int8);
  }
}

TEST_P(Sharpness, ADecodedQueryIsNotGivenTheToleranceOfInt8) {
  Dense p({.queries = 1, .keys = 512, .heads = 1, .kv_heads = 1, .dim = 64, .v_dim = 64});
  const Options options{.precision = Precision::int8};
  forward(p.in, p.result, Full{}, options);
  EXPECT_LT(
      relative_tolerance(p.out, 0,
                         [&] { return reference::check_forward(p.in, p.result, Full{}, options); }),
      1e-4);
}

}  // namespace
}  // namespace flashway::test
