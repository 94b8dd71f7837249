// The C interface's paged cache.
#include <array>
#include <cmath>
#include <vector>

#include "support/c_status.h"

namespace flashway::test {
namespace {

TEST(CInterface, ServesFromAPagedCache) {
  const flashway_cache_config config{sizeof config, 1, 1, 0, FLASHWAY_I8, FLASHWAY_F32, 128, 0, 0};
  flashway_cache* cache = nullptr;
  expect_ok(flashway_cache_create(&config, &cache));
  const std::array<float, 4> values{1, 2, 3, 10};
  const flashway_tensor tokens = flashway_contiguous(values.data(), FLASHWAY_F32, 1, 4, 1, 1);
  std::array<std::int64_t, 2> ids{};
  expect_ok(flashway_cache_add_sequence(cache, ids.data()));
  const flashway_ints first{ids.data(), FLASHWAY_I64, 1};
  expect_ok(flashway_cache_append(cache, first, {}, &tokens, &tokens, nullptr));
  expect_ok(flashway_cache_fork(cache, ids[0], &ids[1]));
  const std::int32_t last = 2;
  expect_ok(flashway_cache_keep(cache, ids[1], 1, {&last, FLASHWAY_I32, 1}));
  expect_ok(flashway_cache_roll_back(cache, ids[0], 1));

  std::array<float, 2> q{}, out{};
  flashway_inputs in{};
  in.size = sizeof in;
  in.q = flashway_contiguous(q.data(), FLASHWAY_F32, 1, 2, 1, 1);
  const flashway_outputs result{sizeof result,
                                flashway_contiguous(out.data(), FLASHWAY_F32, 1, 2, 1, 1), nullptr};
  const flashway_ints both{ids.data(), FLASHWAY_I64, 2};
  expect_ok(flashway_cache_attend(cache, both, {}, &in, &result, nullptr));
  EXPECT_THAT(out, testing::ElementsAre(testing::FloatEq(2), testing::FloatEq(5.5f)));
  std::array<float, 2> lse{std::log(3.0f), std::log(2.0f)};
  std::array<float, 6> mass{};
  flashway_tensor by_key = flashway_contiguous(mass.data(), FLASHWAY_F32, 1, 1, 1, 3);
  expect_refusal(flashway_cache_weights(cache, both, {}, &in, lse.data(), &by_key, nullptr),
                 "a batch row of its own");
  by_key.shape[2] = 2;
  expect_ok(flashway_cache_weights(cache, both, {}, &in, lse.data(), &by_key, nullptr));
  EXPECT_THAT(mass, testing::Pointwise(testing::FloatNear(1e-6f),
                                       {1.0f / 3, 1.0f / 3, 1.0f / 3, 0.5f, 0.5f, 0.0f}));
  expect_ok(flashway_cache_read(cache, ids[1], 0, &in.q, &result.out));
  EXPECT_THAT(out, testing::ElementsAre(1, 10));
  in.k = tokens;
  expect_refusal(flashway_cache_attend(cache, both, {}, &in, &result, nullptr), "has its own");

  const flashway_tensor flood{q.data(), FLASHWAY_F32, {1, 62, 1, 1}, {}};
  EXPECT_EQ(flashway_cache_append(cache, first, {}, &flood, &flood, nullptr), FLASHWAY_CACHE_FULL);
  expect_ok(flashway_cache_release(cache, ids[1]));
  std::int64_t length = 0, free_tokens = 0;
  expect_refusal(flashway_cache_length(cache, ids[1], &length, nullptr), "was released");
  expect_ok(flashway_cache_length(cache, ids[0], &length, nullptr));
  expect_ok(flashway_cache_usage(cache, &free_tokens, nullptr));
  EXPECT_EQ(length, 3);
  EXPECT_EQ(free_tokens, 64);
  flashway_cache_free(cache);
}

TEST(CInterface, ACacheHasItsWindowAndItsDepthOfRollBack) {
  const float one = 1;
  const flashway_tensor token = flashway_contiguous(&one, FLASHWAY_F32, 1, 1, 1, 1);
  // Before the last token, 399 - 99 - depth are out of sight, and pages of 64 of them are freed.
  for (const auto& [depth, want] : {std::pair{0, 192}, {1, 256}, {200, 64}}) {
    flashway_cache_config config{sizeof config, 1, 1, 0, FLASHWAY_F32, FLASHWAY_F32, 0, 0, 0};
    config.window = 100;
    config.roll_back_depth = depth;
    flashway_cache* cache = nullptr;
    expect_ok(flashway_cache_create(&config, &cache));
    std::int64_t id = 0, first_held = 0;
    expect_ok(flashway_cache_add_sequence(cache, &id));
    for (int length = 0; length < 400; ++length)
      expect_ok(flashway_cache_append(cache, {&id, FLASHWAY_I64, 1}, {}, &token, &token, nullptr));
    expect_ok(flashway_cache_length(cache, id, nullptr, &first_held));
    EXPECT_EQ(first_held, want) << "depth " << depth;
    expect_ok(flashway_cache_roll_back(cache, id, depth));
    flashway_cache_free(cache);
  }
}

TEST(CInterface, SavesLoadsAndCopiesACache) {
  const flashway_cache_config config{sizeof config, 1, 1, 0, FLASHWAY_F16, FLASHWAY_F32, 0, 0, 0};
  flashway_cache* cache = nullptr;
  expect_ok(flashway_cache_create(&config, &cache));
  std::array<float, 3> k{1, 2, 3}, v{4, 5, 6};
  const flashway_tensor keys = flashway_contiguous(k.data(), FLASHWAY_F32, 1, 3, 1, 1);
  const flashway_tensor values = flashway_contiguous(v.data(), FLASHWAY_F32, 1, 3, 1, 1);
  std::int64_t id = 0, size = 0;
  expect_ok(flashway_cache_add_sequence(cache, &id));
  expect_ok(flashway_cache_append(cache, {&id, FLASHWAY_I64, 1}, {}, &keys, &values, nullptr));
  expect_ok(flashway_cache_save(cache, id, nullptr, 0, &size));
  std::vector<char> bytes(static_cast<std::size_t>(size) + 1);
  char* const unaligned = bytes.data() + 1;
  expect_refusal(flashway_cache_save(cache, id, unaligned, size - 1, &size), "there is room for");
  EXPECT_THAT(bytes, testing::Each(0));
  expect_ok(flashway_cache_save(cache, id, unaligned, size, &size));

  flashway_cache* copy = nullptr;
  expect_ok(flashway_cache_copy(cache, &copy));
  flashway_cache_free(cache);
  expect_refusal(flashway_cache_load(copy, unaligned, size - 1, &id), "cut short");
  expect_refusal(flashway_cache_load(copy, nullptr, size, &id), "null");
  expect_ok(flashway_cache_load(copy, unaligned, size, &id));
  for (const std::int64_t sequence : {std::int64_t{0}, id}) {
    k = v = {};
    expect_ok(flashway_cache_read(copy, sequence, 0, &keys, &values));
    EXPECT_THAT(k, testing::ElementsAre(1, 2, 3));
    EXPECT_THAT(v, testing::ElementsAre(4, 5, 6));
  }
  flashway_cache_free(copy);
}

}  // namespace
}  // namespace flashway::test
