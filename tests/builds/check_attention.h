// One forward and one backward call with a known answer, for programs that test a way of building.
#pragma once

#include <flashway/flashway.h>

#include <cmath>
#include <cstdio>
#include <cstring>
#include <vector>

/// The same in native.cc, for the program that has that file.
bool right_with_other_flags();

/// `static`, so that each file of a program compiles its own.
static bool attention_is_right() {
  namespace fw = flashway;
  // With q = 0, row i is the mean of the values 0 to i. Row 0 sees no key, and the last value is
  // a NaN that no row sees: both need infinities and NaNs to work.
  constexpr std::size_t tokens = 200;
  const std::vector<float> zeros(tokens), ones(tokens, 1);
  std::vector<float> v(tokens), out(tokens), lse(tokens), d_v(tokens);
  for (std::size_t i = 0; i < tokens; ++i) v[i] = static_cast<float>(i);
  std::memset(&v.back(), 0xff, sizeof(float));

  const auto column = [](auto& values) { return fw::bshd(values.data(), 1, tokens, 1, 1); };
  const fw::Inputs<float> in{column(zeros), column(ones), column(v)};
  const fw::Options options{.positions = fw::Positions::offset(-1)};
  fw::forward(in, {column(out), lse}, fw::Causal{}, options);
  fw::backward(in, {column(out), lse}, {.out = column(ones), .v = column(d_v)}, fw::Causal{},
               options);

  const auto close = [](float got, float want) {
    return hwy::ScalarIsFinite(got) && std::abs(got - want) < 1e-4f;
  };
  std::printf("on %s\n", fw::active_target());
  return close(out[0], 0) && close(out[199], 99) && close(d_v[198], 1.0f / 199) &&
         close(d_v[199], 0);
}
