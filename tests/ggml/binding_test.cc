// ggml's operation against attention in double, on the numbers that ggml itself reads from K and V.
// CTest also checks the count of calls, so that a fallback cannot pass.
#include <ggml-cpp.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <optional>
#include <random>
#include <vector>

#include "graphs.h"

namespace {

constexpr double tolerance = 1e-5;
constexpr double int16_tolerance = 3e-4;

struct Case {
  ggml_type k_type = GGML_TYPE_F16, v_type = GGML_TYPE_F16;
  std::int64_t batch = 2, queries = 1, keys = 600, heads = 6, k_heads = 2, v_heads = 2, dim = 64;
  std::int64_t mask_batch = batch, mask_heads = 1;
  std::int64_t latent_dim = 0;  ///< If not 0, V is this many of K's channels.
  bool sinks = false, kv_rows = false;
  unsigned one_key_in = 1;  ///< The mask hides the others at random.
  std::int32_t hint = 0;    ///< n_kv_max, which need not be true.
  float max_bias = 0, soft_cap = 0;
  std::optional<ggml_type> weights{};  ///< If set, Q is a product with weights of this type.
};

class Problem {
 public:
  explicit Problem(const Case& c) : c_(c) {
    const std::int64_t rows = c.kv_rows ? 1 : c.batch;
    q_ = tokens(GGML_TYPE_F32, c.heads, c.queries, c.batch);
    if (c.weights) {
      ggml_tensor* const weights = tokens(*c.weights, c.dim, 1, 1)->src[0];
      q_ = ggml_scale(context_.get(), ggml_mul_mat(context_.get(), weights, q_), 0.1f);
    }
    k_ = tokens(c.k_type, c.k_heads, c.keys, rows);
    v_ = c.latent_dim == 0 ? tokens(c.v_type, c.v_heads, c.keys, rows)
                           : ggml_view_4d(context_.get(), k_, c.latent_dim, c.keys, c.k_heads, rows,
                                          k_->nb[1], k_->nb[2], k_->nb[3], 0);
    make_mask();
    if (c.kv_rows) make_table();
    out_ = c.kv_rows ? ggml_flash_attn_ext_rows(context_.get(), q_, k_, v_, mask_, table_, scale,
                                                c.max_bias, c.soft_cap)
                     : ggml_flash_attn_ext(context_.get(), q_, k_, v_, mask_, scale, c.max_bias,
                                           c.soft_cap);
    ggml_flash_attn_ext_set_n_kv_max(out_, c.hint);
    if (!c.sinks) return;
    sinks_ = ggml_new_tensor_1d(context_.get(), GGML_TYPE_F32, c.heads);
    std::generate_n(ggml_get_data_f32(sinks_), c.heads, [&] { return 3 * normal_(random_); });
    ggml_flash_attn_ext_add_sinks(out_, sinks_);
  }

  std::vector<float> run(int threads, bool with_own_kernel = false) {
    float* const out = ggml_get_data_f32(out_);
    std::fill_n(out, ggml_nelements(out_), NAN);
    compute(context_.get(), out_, threads, with_own_kernel);
    return {out, out + ggml_nelements(out_)};
  }

  /// The norm of the error, as a share of the result's.
  double error_of(const std::vector<float>& result) const {
    double error = 0, norm = 0;
    auto got = result.begin();
    for (std::int64_t row = 0; row < c_.batch * c_.queries * c_.heads; ++row) {
      for (const double want :
           attend(row / c_.heads / c_.queries, row / c_.heads % c_.queries, row % c_.heads)) {
        error += std::pow(*got++ - want, 2);
        norm += want * want;
      }
    }
    return std::sqrt(error / norm);
  }

 private:
  static constexpr float scale = 0.15f;

  /// Token-major, as llama.cpp's cache is, with a mean and an outlier channel.
  ggml_tensor* tokens(ggml_type type, std::int64_t heads, std::int64_t count, std::int64_t batch) {
    ggml_tensor* const t = ggml_new_tensor_4d(context_.get(), type, c_.dim, heads, count, batch);
    std::vector<float> numbers(static_cast<std::size_t>(ggml_nelements(t)));
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      numbers[i] = normal_(random_) * (i % 32 == 7 ? 3.0f : 1.0f) + 0.3f;
    }
    ggml_quantize_chunk(type, numbers.data(), t->data, 0, ggml_nrows(t), c_.dim, nullptr);
    return ggml_permute(context_.get(), t, 0, 2, 1, 3);
  }

  /// A causal window, whose last 50 keys are padding. Each plane has a width of its own.
  void make_mask() {
    mask_ = ggml_new_tensor_4d(context_.get(), GGML_TYPE_F16, c_.keys, c_.queries, c_.mask_heads,
                               c_.mask_batch);
    auto* value = static_cast<ggml_fp16_t*>(mask_->data);
    for (std::int64_t row = 0; row < ggml_nrows(mask_); ++row) {
      for (std::int64_t key = 0; key < c_.keys; ++key) {
        const std::int64_t distance = c_.keys - 50 - c_.queries + row % c_.queries - key;
        const bool is_seen = 0 <= distance && distance < 540 - 70 * (row / c_.queries) &&
                             random_() % c_.one_key_in == 0;
        const float shown = c_.max_bias > 0 ? static_cast<float>(-distance) : 0;
        *value++ = ggml_fp32_to_fp16(is_seen ? shown : -INFINITY);
      }
    }
  }

  void make_table() {
    table_ = ggml_new_tensor_2d(context_.get(), GGML_TYPE_I32, c_.keys, c_.batch);
    for (std::int64_t row = 0; row < c_.batch; ++row) {
      std::int32_t* const entries = static_cast<std::int32_t*>(table_->data) + row * c_.keys;
      std::iota(entries, entries + c_.keys, 0);
      std::shuffle(entries, entries + c_.keys, random_);
      std::fill_n(entries + c_.keys - 50, 50, -1);
    }
  }

  double slope_of(std::int64_t head) const {
    const auto whole = static_cast<double>(std::bit_floor(static_cast<std::size_t>(c_.heads)));
    const auto h = static_cast<double>(head);
    return h < whole ? std::pow(std::exp2(-c_.max_bias / whole), h + 1)
                     : std::pow(std::exp2(-c_.max_bias / 2 / whole), 2 * (h - whole) + 1);
  }

  std::vector<double> attend(std::int64_t batch, std::int64_t query, std::int64_t head) const {
    const std::vector q = row_of(q_, query, head, batch);
    const std::vector mask = row_of(mask_, query, head % c_.mask_heads, batch % c_.mask_batch);
    std::vector<double> out(static_cast<std::size_t>(v_->ne[0]));
    double sum = c_.sinks ? std::exp(double{ggml_get_data_f32(sinks_)[head]}) : 0;
    for (std::int64_t key = 0; key < c_.keys; ++key) {
      const double bias = slope_of(head) * mask[static_cast<std::size_t>(key)];
      if (std::isinf(bias)) continue;
      const auto token = [&](const ggml_tensor* t) {
        const std::int64_t kv_head = head / (c_.heads / t->ne[2]);
        if (!c_.kv_rows) return row_of(t, key, kv_head, batch);
        return row_of(t, static_cast<std::int32_t*>(table_->data)[batch * c_.keys + key], kv_head,
                      0);
      };
      double logit = scale * std::inner_product(q.begin(), q.end(), token(k_).begin(), 0.0);
      if (c_.soft_cap != 0) logit = c_.soft_cap * std::tanh(logit / c_.soft_cap);
      const double weight = std::exp(logit + bias);
      const std::vector v = token(v_);
      for (std::size_t i = 0; i < out.size(); ++i) out[i] += weight * v[i];
      sum += weight;
    }
    for (double& number : out) number /= sum;
    return out;
  }

  Case c_;
  ggml_context_ptr context_{ggml_init({32 << 20, nullptr, /*no_alloc=*/false})};
  std::mt19937 random_{1};
  std::normal_distribution<float> normal_;
  ggml_tensor *q_ = nullptr, *k_ = nullptr, *v_ = nullptr, *mask_ = nullptr, *out_ = nullptr;
  ggml_tensor *table_ = nullptr, *sinks_ = nullptr;
};

/// Calls are rounded only where ggml rounds Q too.
double tolerance_for(const Case& c) {
#ifdef __aarch64__
  if (c.k_type == GGML_TYPE_BF16 && c.v_type == c.k_type) return 4e-3;
  if (c.k_type == GGML_TYPE_F16 && c.queries == 1) return 2 * int16_tolerance;
#endif
  return ggml_is_quantized(c.k_type) || c.k_type == GGML_TYPE_BF16 ? int16_tolerance : tolerance;
}

/// In decoding and for a prompt, with the same bits on one thread and on five.
void expect_served(Case c) {
  for (const std::int64_t queries : {1, 37}) {
    c.queries = queries;
    Problem problem(c);
    const std::vector alone = problem.run(1);
    EXPECT_LT(problem.error_of(alone), tolerance_for(c)) << queries;
    EXPECT_EQ(problem.run(5), alone) << queries << " queries";
  }
}

TEST(Ggml, OwnKernelComputesTheSameAttention) {
  Problem problem({.k_type = GGML_TYPE_F32,
                   .v_type = GGML_TYPE_F32,
                   .batch = 4,
                   .v_heads = 3,
                   .mask_batch = 2,
                   .mask_heads = 2,
                   .sinks = true,
                   .kv_rows = true,
                   .max_bias = 8,
                   .soft_cap = 3});
  EXPECT_LT(problem.error_of(problem.run(1, /*with_own_kernel=*/true)), tolerance);
}

TEST(Ggml, ServesEachPairOfCacheTypes) {
  const std::vector types{GGML_TYPE_F16,  GGML_TYPE_BF16,   GGML_TYPE_Q8_0,
                          GGML_TYPE_Q4_0, GGML_TYPE_Q4_1,   GGML_TYPE_Q5_0,
                          GGML_TYPE_Q5_1, GGML_TYPE_IQ4_NL, GGML_TYPE_F8_E4M3};
  for (const ggml_type k : types) {
    for (const ggml_type v : {k, GGML_TYPE_F32, GGML_TYPE_Q4_0}) {
      SCOPED_TRACE(testing::Message() << ggml_type_name(k) << " and " << ggml_type_name(v));
      expect_served({.k_type = k, .v_type = v});
    }
  }
}

TEST(Ggml, ServesSinksTheSoftCapAndAlibi) {
  expect_served({.sinks = true});
  expect_served({.soft_cap = 3});
  expect_served({.max_bias = 8});
  expect_served({.k_type = GGML_TYPE_Q8_0, .sinks = true, .max_bias = 8, .soft_cap = 3});
}

TEST(Ggml, ServesLatentAttention) {
  expect_served({.heads = 16, .k_heads = 1, .dim = 96, .latent_dim = 64});
  expect_served({.k_type = GGML_TYPE_Q8_0, .heads = 4, .k_heads = 1, .dim = 96, .latent_dim = 64});
}

TEST(Ggml, ServesListsOfRows) {
  expect_served({.kv_rows = true});
  expect_served({.k_type = GGML_TYPE_F8_E4M3, .kv_rows = true});
  expect_served({.k_type = GGML_TYPE_Q4_0, .kv_rows = true, .max_bias = 8});
}

TEST(Ggml, ServesScatteredKeysWhateverTheHintSays) {
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0}) {
    for (const std::int32_t hint : {0, 1, 100, 1 << 30}) {
      expect_served({.k_type = type,
                     .heads = 16,
                     .k_heads = 1,
                     .dim = 96,
                     .latent_dim = 64,
                     .one_key_in = 16,
                     .hint = hint});
    }
  }
}

TEST(Ggml, ServesMasksAndHeadsThatRepeatInTurns) {
  expect_served({.mask_batch = 1});
  expect_served({.mask_batch = 1, .mask_heads = 6});
  expect_served({.batch = 4, .mask_batch = 2, .mask_heads = 2, .sinks = true, .max_bias = 8});
  expect_served({.batch = 4, .mask_batch = 2, .kv_rows = true});
  expect_served({.v_heads = 3});
}

TEST(Ggml, UsesInt16OnlyWhereQIsCoarserAnyway) {
  const auto error_in = [](const Case& c) {
    Problem problem(c);
    return problem.error_of(problem.run(2));
  };
  EXPECT_LT(error_in({.queries = 37, .weights = GGML_TYPE_F16}), tolerance);
  const double with_weights = error_in({.queries = 37, .weights = GGML_TYPE_Q8_0});
  EXPECT_LT(with_weights, int16_tolerance);
  // On a CPU that gains nothing from int16, neither is rounded.
  EXPECT_EQ(with_weights > tolerance,
            error_in({.k_type = GGML_TYPE_Q8_0, .queries = 37}) > tolerance);

  for (const std::int64_t queries : {1, 37}) {
    Problem problem({.k_type = GGML_TYPE_Q8_0, .queries = queries});
    EXPECT_GT(problem.error_of(problem.run(2, /*with_own_kernel=*/true)), 5 * int16_tolerance);
  }
}

/// CTest runs this with FLASHWAY_GGML=exact.
TEST(GgmlWhenExact, RoundsNoCall) {
  for (const Case& c :
       {Case{}, Case{.queries = 37, .weights = GGML_TYPE_Q8_0}, Case{.k_type = GGML_TYPE_Q8_0},
        Case{.k_type = GGML_TYPE_Q8_0, .queries = 37},
        Case{.k_type = GGML_TYPE_BF16, .queries = 37}}) {
    Problem problem(c);
    EXPECT_LT(problem.error_of(problem.run(2)), tolerance) << ggml_type_name(c.k_type);
  }
}

TEST(Ggml, RefusedCallGetsGgmlsOwnResult) {
  Problem problem({.k_type = GGML_TYPE_Q4_K, .queries = 3, .dim = 256});
  EXPECT_EQ(problem.run(3), problem.run(1, /*with_own_kernel=*/true));
}

}  // namespace
