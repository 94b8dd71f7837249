// ggml's indexer against its formula in double, and its top-k against a sort. CTest also checks the
// count of calls, so that a fallback cannot pass.
#include <ggml-cpp.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "graphs.h"

namespace {

class GgmlIndexer : public testing::Test {
 protected:
  static constexpr std::int64_t batch = 4, keys = 333, heads = 7;

  ggml_context* context() const { return context_.get(); }

  /// A view whose rows, of each of the three outer axes, have a gap after them.
  ggml_tensor* random(ggml_type type, std::int64_t ne0, std::int64_t ne1, std::int64_t ne2,
                      std::int64_t ne3) {
    ggml_tensor* const t = ggml_new_tensor_4d(context(), type, ne0, ne1 + 1, ne2 + 1, ne3);
    std::vector<float> numbers(static_cast<std::size_t>(ggml_nelements(t)));
    std::ranges::generate(numbers, [&] { return normal_(random_) + 0.2f; });
    ggml_quantize_chunk(type, numbers.data(), t->data, 0, ggml_nrows(t), ne0, nullptr);
    return ggml_view_4d(context(), t, ne0, ne1, ne2, ne3, t->nb[1], t->nb[2], t->nb[3], 0);
  }

  /// The two planes of its mask repeat in turns. They hide a third of the pairs, and add to the
  /// rest.
  ggml_tensor* indexer(ggml_type type, std::int64_t dim, std::int64_t queries) {
    ggml_tensor* const mask = random(GGML_TYPE_F16, keys, queries, 1, 2);
    auto* const values = static_cast<ggml_fp16_t*>(mask->data);
    for (std::int64_t i = 0; i < ggml_nelements(mask->view_src); ++i) {
      if (random_() % 3 == 0) values[i] = ggml_fp32_to_fp16(-INFINITY);
    }
    return ggml_lightning_indexer(context(), random(GGML_TYPE_F32, dim, heads, queries, batch),
                                  random(type, dim, 1, keys, batch),
                                  random(GGML_TYPE_F32, heads, queries, 1, batch), mask);
  }

  std::vector<float> scores_of(ggml_tensor* op, int threads, bool with_own_kernel = false) const {
    float* const scores = ggml_get_data_f32(op);
    std::fill_n(scores, ggml_nelements(op), NAN);
    compute(context(), op, threads, with_own_kernel);
    return {scores, scores + ggml_nelements(op)};
  }

  static void expect_formula(const ggml_tensor* op, std::int64_t row, std::int64_t query) {
    const std::vector got = row_of(op, query, 0, row);
    const std::vector weights = row_of(op->src[2], query, 0, row);
    const std::vector mask = row_of(op->src[3], query, 0, row % 2);
    for (std::size_t key = 0; key < got.size(); ++key) {
      const std::vector k = row_of(op->src[1], 0, static_cast<std::int64_t>(key), row);
      double want = mask[key];
      for (std::size_t head = 0; head < weights.size(); ++head) {
        const std::vector q = row_of(op->src[0], static_cast<std::int64_t>(head), query, row);
        want +=
            weights[head] * std::max(std::inner_product(q.begin(), q.end(), k.begin(), 0.0), 0.0);
      }
      ASSERT_TRUE(got[key] == want || std::abs(got[key] - want) < 2e-4)
          << got[key] << " for " << want;
    }
  }

  /// The best `count` of a row in rising order of index, with ties to the lower one.
  static std::vector<std::int32_t> best_of(const std::vector<float>& scores, int count) {
    std::vector<std::int32_t> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](std::int32_t i) {
      return std::pair(-scores[static_cast<std::size_t>(i)], i);
    });
    order.resize(static_cast<std::size_t>(count));
    std::ranges::sort(order);
    return order;
  }

 private:
  ggml_context_ptr context_{ggml_init({64 << 20, nullptr, /*no_alloc=*/false})};
  std::mt19937 random_{1};
  std::normal_distribution<float> normal_;
};

TEST_F(GgmlIndexer, ScoresFollowTheFormulaOnAnyNumberOfThreads) {
  for (const ggml_type type : {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_F8_E4M3}) {
    for (const std::int64_t queries : {1, 70}) {
      SCOPED_TRACE(testing::Message() << ggml_type_name(type) << ", " << queries << " queries");
      ggml_tensor* const op = indexer(type, 96, queries);
      for (const bool with_own_kernel : {true, false}) {
        scores_of(op, 1, with_own_kernel);
        for (std::int64_t row = 0; row < batch; ++row) expect_formula(op, row, queries - 1);
      }
      EXPECT_EQ(scores_of(op, 5), scores_of(op, 1));
    }
  }
}

TEST_F(GgmlIndexer, KeysOfAnotherTypeGetGgmlsOwnResult) {
  ggml_tensor* const op = indexer(GGML_TYPE_Q4_K, 256, 3);
  EXPECT_EQ(scores_of(op, 3), scores_of(op, 1, /*with_own_kernel=*/true));
}

TEST_F(GgmlIndexer, TopKKeepsTheBestOfEachRow) {
  for (const std::int64_t length : {64, 100, 128, 5001}) {
    ggml_tensor* const scores = random(GGML_TYPE_F32, length, 3, 2, 2);
    float* const numbers = ggml_get_data_f32(scores);
    for (std::int64_t i = 0; i < ggml_nelements(scores->view_src); ++i)
      numbers[i] = numbers[i] < 0 ? -INFINITY : std::round(8 * numbers[i]);
    for (const int count : {64, static_cast<int>(std::min<std::int64_t>(length, 2048))}) {
      // ggml's own kernel takes rows to be evenly spaced, so only the formula can judge these.
      ggml_tensor* const op = ggml_top_k(context(), scores, count);
      for (const int threads : {1, 5}) {
        auto* list = static_cast<std::int32_t*>(op->data);
        std::fill_n(list, ggml_nelements(op), -1);
        compute(context(), op, threads);
        for (std::int64_t row = 0; row < ggml_nrows(op); ++row, list += count) {
          ASSERT_EQ(std::vector(list, list + count),
                    best_of(row_of(scores, row % 3, row / 3 % 2, row / 6), count));
        }
      }
    }
  }
}

TEST_F(GgmlIndexer, ASamplersTopKKeepsGgmlsOrder) {
  ggml_tensor* const op = ggml_top_k(context(), random(GGML_TYPE_F32, 5000, 1, 1, 1), 40);
  const auto* const list = static_cast<const std::int32_t*>(op->data);
  compute(context(), op, 2, /*with_own_kernel=*/true);
  const std::vector own(list, list + 40);
  compute(context(), op, 2);
  EXPECT_EQ(std::vector(list, list + 40), own);
}

}  // namespace
