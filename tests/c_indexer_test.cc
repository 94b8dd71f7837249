// The C interface's indexer, against the reference.
#include "flashway/reference.h"
#include "support/c_status.h"
#include "support/dense.h"

namespace flashway::test {
namespace {

/// Two packed sequences, whose queries are their last tokens.
class CIndexer : public testing::Test {
 protected:
  static constexpr Index queries = 9, keys = 100, heads = 3, dim = 8, count = 40;

  void SetUp() override {
    expect_ok(flashway_mask_causal(&causal));
    options.size = sizeof options;
    options.mask = causal;
    options.positions = FLASHWAY_POSITIONS_BOTTOM_RIGHT;
  }
  void TearDown() override { flashway_mask_free(causal); }

  std::vector<float> q = normals(queries * heads * dim, 1), k = normals(keys * dim, 2);
  std::vector<float> weights = normals(queries * heads, 3);
  std::vector<std::int32_t> q_starts{0, 4, queries}, kv_starts{0, 30, keys};
  std::vector<std::int32_t> chosen = std::vector<std::int32_t>(queries * count, -7);
  flashway_mask* causal = nullptr;
  flashway_options options{};

  flashway_tensor lists = flashway_contiguous(chosen.data(), FLASHWAY_I32, 1, 1, queries, count);
  const flashway_indexer_inputs inputs{
      sizeof inputs,
      flashway_contiguous(q.data(), FLASHWAY_F32, 1, queries, heads, dim),
      flashway_contiguous(k.data(), FLASHWAY_F32, 1, keys, 1, dim),
      flashway_contiguous(weights.data(), FLASHWAY_F32, 1, queries, heads, 1),
      {q_starts.data(), FLASHWAY_I32, 3},
      {},
      {kv_starts.data(), FLASHWAY_I32, 3},
      {},
      1};
  const IndexerInputs<> in{bshd(q.data(), 1, queries, heads, dim), bshd(k.data(), 1, keys, 1, dim),
                           bshd(weights.data(), 1, queries, heads, 1),
                           Lengths::packed(q_starts, kv_starts)};
};

TEST_F(CIndexer, GivesTheReferencesListsAndScores) {
  std::vector<std::int32_t> naive_lists(chosen.size());
  reference::top_keys(in, bhqk(naive_lists.data(), 1, 1, queries, count), Causal(),
                      {Positions::bottom_right()});
  expect_ok(flashway_top_keys(&inputs, &lists, &options));
  EXPECT_EQ(chosen, naive_lists);

  std::vector<float> scores(queries * keys), naive_scores(scores);
  reference::key_scores(in, bhqk(naive_scores.data(), 1, 1, queries, keys), Causal(),
                        {Positions::bottom_right()});
  const flashway_tensor result =
      flashway_contiguous(scores.data(), FLASHWAY_F32, 1, 1, queries, keys);
  expect_ok(flashway_key_scores(&inputs, &result, &options));
  EXPECT_THAT(scores, testing::Pointwise(testing::FloatNear(1e-4f), naive_scores));
}

TEST_F(CIndexer, RefusesOtherOptionsAndTypes) {
  expect_refusal(flashway_top_keys(&inputs, nullptr, &options), "lists is a null pointer");
  expect_refusal(flashway_key_scores(&inputs, &lists, &options), "expected FLASHWAY_F32");
  const float scale = 2;
  options.scale = &scale;
  expect_refusal(flashway_top_keys(&inputs, &lists, &options), "scale, which the indexer");
  options.soft_cap = 1;
  expect_refusal(flashway_top_keys(&inputs, &lists, &options), "soft_cap, which the indexer");
  lists.type = FLASHWAY_I64;
  expect_refusal(flashway_top_keys(&inputs, &lists, nullptr), "expected FLASHWAY_I32");
  EXPECT_THAT(chosen, testing::Each(-7));
}

}  // namespace
}  // namespace flashway::test
