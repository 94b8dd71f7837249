// The C interface's gated delta rule, against that of C++.
#include "flashway/delta_rule.h"
#include "support/c_status.h"
#include "support/dense.h"

namespace flashway::test {
namespace {

/// Two packed sequences, whose two heads share a key head.
struct CDeltaRule : testing::Test {
  static constexpr Index tokens = 40, dim = 8, v_dim = 5;

  static flashway_tensor in_c(const std::vector<float>& values, Index heads, Index channels) {
    return flashway_contiguous(values.data(), FLASHWAY_F32, 1, tokens, heads, channels);
  }
  static flashway_tensor state_in_c(const std::vector<float>& values) {
    return flashway_contiguous(values.data(), FLASHWAY_F32, 2, 2, dim, v_dim);
  }
  static View<float> in_cpp(std::vector<float>& values, Index heads, Index channels) {
    return bshd(values.data(), 1, tokens, heads, channels);
  }
  static View<float> state_in_cpp(std::vector<float>& values) {
    return bhsd(values.data(), 2, 2, /*seq=*/Index{dim}, /*dim=*/Index{v_dim});
  }

  std::vector<float> q = normals(tokens * dim, 1), k = normals(tokens * dim, 2);
  std::vector<float> v = normals(tokens * 2 * v_dim, 3), first = normals(4 * dim * v_dim, 4);
  std::vector<float> g = std::vector<float>(tokens * 2, -0.1f);
  std::vector<float> beta = std::vector<float>(tokens * 2, 0.7f);
  std::vector<std::int32_t> starts{0, 19, tokens};
  float scale = 0.3f;

  const flashway_delta_rule_inputs inputs{sizeof inputs,
                                          in_c(q, 1, dim),
                                          in_c(k, 1, dim),
                                          in_c(v, 2, v_dim),
                                          in_c(g, 2, 1),
                                          in_c(beta, 2, 1),
                                          state_in_c(first),
                                          {starts.data(), FLASHWAY_I32, 3},
                                          {},
                                          1,
                                          1};
  const delta_rule::Inputs<float> in{in_cpp(q, 1, dim),
                                     in_cpp(k, 1, dim),
                                     in_cpp(v, 2, v_dim),
                                     in_cpp(g, 2, 1),
                                     in_cpp(beta, 2, 1),
                                     state_in_cpp(first),
                                     delta_rule::Lengths::packed(starts)};

  flashway_options options() const {
    flashway_options given{};
    given.size = sizeof given;
    given.scale = &scale;
    return given;
  }
};

TEST_F(CDeltaRule, ForwardGivesTheSameBits) {
  std::vector out = poisoned(std::ssize(v)), last = poisoned(std::ssize(first));
  std::vector want_out = v, want_last = first;
  const flashway_delta_rule_outputs outputs{sizeof outputs, in_c(out, 2, v_dim), state_in_c(last)};
  const flashway_options given = options();
  expect_ok(flashway_delta_rule_forward(&inputs, &outputs, &given));
  delta_rule::forward(in, {in_cpp(want_out, 2, v_dim), state_in_cpp(want_last)}, {scale, true});
  EXPECT_EQ(out, want_out);
  EXPECT_EQ(last, want_last);
}

TEST_F(CDeltaRule, BackwardGivesTheSameBits) {
  std::vector<std::vector<float>> got, want{q, k, v, g, beta, first};
  got.reserve(want.size());
  for (const std::vector<float>& input : want) got.push_back(poisoned(std::ssize(input)));
  const flashway_delta_rule_gradients d{sizeof d,
                                        in_c(v, 2, v_dim),
                                        state_in_c(first),
                                        in_c(got[0], 1, dim),
                                        in_c(got[1], 1, dim),
                                        in_c(got[2], 2, v_dim),
                                        in_c(got[3], 2, 1),
                                        in_c(got[4], 2, 1),
                                        state_in_c(got[5])};
  const flashway_options given = options();
  expect_ok(flashway_delta_rule_backward(&inputs, &d, &given));
  delta_rule::backward(in,
                       {in.v, in.first_state, in_cpp(want[0], 1, dim), in_cpp(want[1], 1, dim),
                        in_cpp(want[2], 2, v_dim), in_cpp(want[3], 2, 1), in_cpp(want[4], 2, 1),
                        state_in_cpp(want[5])},
                       {scale, true});
  EXPECT_EQ(got, want);
}

TEST_F(CDeltaRule, RefusesWhatItWouldIgnore) {
  std::vector<float> out(v.size(), 7);
  const flashway_delta_rule_outputs outputs{sizeof outputs, in_c(out, 2, v_dim), {}};
  flashway_options given = options();
  given.soft_cap = 30;
  expect_refusal(flashway_delta_rule_forward(&inputs, &outputs, &given), "soft_cap, which the");
  given = options();
  given.precision = FLASHWAY_PRECISION_INT8;
  expect_refusal(flashway_delta_rule_forward(&inputs, &outputs, &given), "precision, which the");
  flashway_delta_rule_inputs wrong = inputs;
  wrong.ends = wrong.begins;
  expect_refusal(flashway_delta_rule_forward(&wrong, &outputs, nullptr), "no ends");
  wrong = inputs;
  wrong.first_state.type = FLASHWAY_BF16;
  expect_refusal(flashway_delta_rule_forward(&wrong, &outputs, nullptr), "first state is bf16");
  expect_refusal(flashway_delta_rule_backward(&inputs, nullptr, nullptr), "null pointer");
  EXPECT_THAT(out, testing::Each(7));
}

}  // namespace
}  // namespace flashway::test
