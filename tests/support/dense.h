// A contiguous random problem, for tests about one thing.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "flashway/flashway.h"

namespace flashway::test {

struct Sizes {
  Index batch = 1;
  Index queries = 70;
  Index keys = 70;
  Index heads = 4;
  Index kv_heads = 2;
  Index dim = 32;
  Index v_dim = 16;
};

template <class T = float>
std::vector<T> normals(Index count, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  std::vector<T> values(detail::to_size(count));
  for (T& value : values) detail::store_float(normal(generator), &value);
  return values;
}

template <class T = float>
std::vector<T> poisoned(Index count) {
  return std::vector<T>(detail::to_size(count), hwy::ConvertScalarTo<T>(NAN));
}

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return std::ranges::equal(std::as_bytes(std::span(a)), std::as_bytes(std::span(b)));
}

template <class T>
void add(float term, std::vector<T>& values) {
  for (T& value : values) detail::store_float(detail::load_float(&value) + term, &value);
}

template <class T>
void multiply(float factor, std::vector<T>& values) {
  for (T& value : values) detail::store_float(detail::load_float(&value) * factor, &value);
}

/// The norm of the difference, as a share of that of `want`.
inline double relative_distance(const std::vector<float>& got, const std::vector<float>& want) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    error += std::pow(got[i] - want[i], 2);
    size += std::pow(want[i], 2);
  }
  return std::sqrt(error / size);
}

/// Matches a callable that throws Error with these words in its message.
inline auto is_refused(const std::string& words) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(words));
}

/// Defined for float, bf16 and f16. The public members are there to be changed.
template <class T = float>
struct Dense {
  explicit Dense(const Sizes& sizes = {});
  Dense(const Dense&) = delete;
  Dense& operator=(const Dense&) = delete;

  /// Forward, then backward.
  void run(const AnyMask& mask = {}, const Options& options = {});

  /// Whether run() gives the reference's output and gradients.
  testing::AssertionResult is_right(const AnyMask& mask = {}, const Options& options = {});

  /// The norm of a gradient's error, as a share of the norm of the reference's gradient.
  double relative_error(std::vector<T> Dense::* gradient, const AnyMask& mask = {},
                        const Options& options = {});

  std::vector<T> q, k, v, d_out;
  std::vector<T> out, d_q, d_k, d_v;
  std::vector<float> lse;
  Inputs<T> in;
  Outputs<T> result;
  Gradients<T> d;
};

}  // namespace flashway::test
