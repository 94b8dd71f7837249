// What PagedCache promises of its types, its windows and its copies.
#include <numeric>
#include <thread>

#include "flashway/reference.h"
#include "support/cached_tokens.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

FLASHWAY_SUITE_ON_EACH_TARGET(Paged);

TEST_P(Paged, EachTypeStoresWithinItsErrorAtAnySize) {
  const std::array most_error{0.0, 0.003, 0.0004, 0.009, 0.115};
  for (std::size_t type = 0; type < cache_types.size(); ++type) {
    for (const float size : {1e-3f, 1e3f}) {
      OneSequence one(cache_types[type], 100, 80);
      multiply(size, one.k.values);
      one.append();
      const auto [k, v] = stored(one.cache, 0);
      EXPECT_LE(error_of(k.values, one.k.values), most_error[type]) << type;
      EXPECT_LE(error_of(v.values, one.v.values), most_error[type]) << type;
    }
  }
}

TEST_P(Paged, KeysWithOutlierChannelsKeepTheirOtherChannels) {
  for (const Index dim : {80, 128}) {
    OneSequence one(CacheType::int8, 200, dim);
    for (Index row = 0; row < 400; ++row) one.k.values[to_size(row * dim + 70)] += 60;
    one.append();
    Floats got = stored(one.cache, 0)[0].values;
    for (Floats* keys : {&got, &one.k.values}) {
      for (Index row = 0; row < 400; ++row) (*keys)[to_size(row * dim + 70)] = 0;
    }
    // Without the rotation, steps of 60 / 127 would make it 0.12.
    EXPECT_LT(error_of(got, one.k.values), 0.04);
  }
}

TEST_P(Paged, ALongSequenceInSplitsAndARaggedBatch) {
  for (const CacheType type : cache_types) {
    OneSequence one(type, 2500, 24);
    one.append();
    auto [k, v] = stored(one.cache, 0);
    Side want{6, 24, poisoned(Index{70} * 6 * 24)};
    reference::forward<float>({one.q.view().slice_seq(2430, 70), k.view(), v.view()}, {want.view()},
                              Causal{}, {.positions = Positions::bottom_right()});
    const Side chunk = one.attend(70);
    EXPECT_LT(error_of(chunk.values, want.values), type < CacheType::int8 ? 1e-6 : 0.005);
    const Side single = one.attend(1);
    EXPECT_LT(error_of(single.values, Floats(want.token(69), want.token(70))),
              type < CacheType::int8 ? 1e-6 : 0.005);

    // The same bits beside a sequence that shares the pages, and on any threads.
    Side q{6, 24, Floats(one.q.token(2430), one.q.token(2500))};
    q.values.insert(q.values.end(), one.q.token(2499), one.q.token(2500));
    const std::vector<Index> ids{0, one.cache.fork(0), one.cache.fork(0)}, counts{70, 0, 1};
    Side both{6, 24, poisoned(Index{71} * 6 * 24)};
    ThreadPool pool(3);
    one.cache.attend({q.view(), ids, counts}, {both.view()}, Causal{}, {.executor = &pool});
    EXPECT_TRUE(same_bits(Floats(both.token(0), both.token(70)), chunk.values));
    EXPECT_TRUE(same_bits(Floats(both.token(70), both.token(71)), single.values));
  }
}

TEST_P(Paged, FaintWeightsBesideAStrongOneStillCount) {
  for (const CacheType type : cache_types) {
    for (const float lead : {4.5f, 5.2f, 6.3f, 9.0f}) {
      FaintWeights p(lead);
      PagedCache cache({.kv_heads = 1, .dim = FaintWeights::dim, .values = type});
      const std::array ids{cache.add_sequence()};
      cache.append(0, p.k.view(), p.v.view());
      Side values = stored(cache, 0)[1];
      Side out{1, FaintWeights::dim, poisoned(FaintWeights::dim)};
      cache.attend({p.q.view().slice_seq(0, 1), ids}, {out.view()}, Full{}, {.scale = 1});
      EXPECT_LT(error_of(out.values, {values.token(0), values.token(1)}), 0.01) << lead;
    }
  }
}

TEST_P(Paged, WhatIsNotFiniteReachesOnlyThoseWhoSeeIt) {
  for (const CacheType type : cache_types) {
    for (const bool in_keys : {false, true}) {
      OneSequence one(type, 100);
      one.append();
      const Options options{.precision = Precision::bf16};
      const Side clean = one.attend(40, Causal{}, options);
      (in_keys ? one.k : one.v).token(81)[64 + 5] = in_keys ? NAN : INFINITY;
      one.cache.roll_back(0, 100);
      one.append();
      const Side out = one.attend(40, Causal{}, options);
      for (std::size_t i = 0; i < out.values.size(); ++i) {
        const bool in_channel = in_keys || type >= CacheType::int8 || i % 64 == 5;
        const bool is_reached = i / 384 >= 21 && i % 384 >= 192 && in_channel;
        ASSERT_TRUE(is_reached ? !std::isfinite(out.values[i]) : out.values[i] == clean.values[i])
            << i;
      }
      // Nor does it come back from a slot that was rolled back.
      one.cache.roll_back(0, 19);
      EXPECT_THAT(one.attend(1).values, testing::Each(testing::FloatNear(0, 10)));
      one.q.token(99)[3] = INFINITY;
      EXPECT_TRUE(std::isnan(one.attend(1).values[0]));
    }
  }
}

TEST(PagedCache, AWindowKeepsItsMemoryAndItsDepthOfRollBack) {
  PagedCache cache(
      {.kv_heads = 1, .dim = 1, .max_tokens = 256, .window = 100, .roll_back_depth = 20});
  const Index id = cache.add_sequence();
  const float one = 1;
  for (Index length = 1; length <= 2000; ++length) {
    cache.append(id, bshd(&one, 1, 1, 1, 1), bshd(&one, 1, 1, 1, 1));
    const Index copy = cache.fork(id);
    cache.roll_back(copy, std::min<Index>(length, 20));
    cache.release(copy);
  }
  EXPECT_EQ(cache.first_held(id), 1856);
}

TEST(PagedCache, RefusesByNameAndChangesNothing) {
  OneSequence one(CacheType::int8, 10);
  one.append();
  PagedCache& cache = one.cache;
  const std::vector<Index> twice{0, 0}, halves{5, 5}, short_counts{5, 4}, falling{2, 1};
  const auto k = one.k.view();
  EXPECT_THAT([&] { cache.append(twice, halves, k, k); }, is_refused("appended to twice"));
  EXPECT_THAT([&] { cache.append(twice, short_counts, k, k); }, is_refused("add up to 9"));
  EXPECT_THAT([&] { cache.append(0, k, k.slice_dim(0, 8)); }, is_refused("v has shape"));
  EXPECT_THAT([&] { cache.append(7, k, k); }, is_refused("no sequence 7"));
  EXPECT_THAT([&] { cache.keep(0, 3, falling); }, is_refused("rising numbers"));
  EXPECT_THAT([&] { cache.keep(0, 11, {}); }, is_refused("starts at position 11"));
  EXPECT_THAT([&] { cache.roll_back(0, -1); }, is_refused("cannot roll back"));
  EXPECT_THAT([&] { cache.read(0, 1, k, one.v.view()); },
              is_refused("holds those from 0 up to 10"));
  EXPECT_THAT([&] { one.attend(1, Causal{}, {.positions = Positions::top_left()}); },
              is_refused("positions"));
  EXPECT_EQ(cache.length(0), 10);
  cache.roll_back(0, 1);
  EXPECT_THAT([&] { one.attend(10); }, is_refused("10 queries; expected at most 9"));
  EXPECT_THAT([] { PagedCache({.kv_heads = 1, .dim = 8, .max_tokens = -1}); },
              is_refused("max_tokens is -1"));
}

template <class K, class V>
void expect_kept_as_given(CacheType keys, CacheType values) {
  const std::vector<K> k = normals<K>(Index{70} * 8, 1);
  const std::vector<V> v = normals<V>(Index{70} * 8, 2);
  const auto view = [](auto& numbers) { return bshd(numbers.data(), 1, 70, 1, 8); };
  PagedCache cache({.kv_heads = 1, .dim = 8, .max_tokens = 128});
  const Index id = cache.add_sequence();
  const Floats flood(std::size_t{200} * 8);
  const auto too_many = bshd(flood.data(), 1, 200, 1, 8);
  EXPECT_THROW(cache.append(id, too_many, too_many), CacheFull);
  cache.append(id, too_many.slice_seq(0, 0), too_many.slice_seq(0, 0));

  cache.append(id, view(k), view(v));
  EXPECT_EQ(std::pair(cache.config().keys, cache.config().values), std::pair(keys, values));
  std::vector<K> k_back = poisoned<K>(std::ssize(k));
  std::vector<V> v_back = poisoned<V>(std::ssize(v));
  cache.read(id, 0, view(k_back), view(v_back));
  EXPECT_TRUE(same_bits(k_back, k) && same_bits(v_back, v));

  const auto append_floats = [&] {
    cache.append(id, too_many.slice_seq(0, 1), too_many.slice_seq(0, 1));
  };
  if (values == CacheType::f32) return append_floats();
  EXPECT_THAT(append_floats, is_refused("would round these of f32"));
  EXPECT_EQ(cache.length(id), 70);
}

TEST(PagedCache, WithoutStatedTypesRoundsNothing) {
  expect_kept_as_given<float, float>(CacheType::f32, CacheType::f32);
  expect_kept_as_given<bf16, bf16>(CacheType::bf16, CacheType::bf16);
  expect_kept_as_given<float, f16>(CacheType::f32, CacheType::f16);
}

TEST(PagedCache, TakesNoTokensIfItsExecutorFails) {
  struct Failing final : Executor {
    int threads() const override { return 2; }
    void run(int /*count*/, const std::function<void(int)>& /*job*/) override {
      throw std::bad_alloc();
    }
  } failing;
  OneSequence one(CacheType::int8, 1000);
  one.append();
  const auto before = one.cache.save(0);
  EXPECT_THROW(one.cache.append(0, one.v.view(), one.k.view(), &failing), std::bad_alloc);
  EXPECT_TRUE(one.cache.save(0) == before);
}

TEST(PagedCache, GrowsWithoutALimit) {
  OneSequence one(CacheType::f32, 100);
  PagedCache cache({.kv_heads = 2, .dim = 64, .keys = CacheType::f32});
  const Index id = cache.add_sequence();
  for (int turn = 0; turn < 50; ++turn) cache.append(id, one.k.view(), one.v.view());
  Side keys = stored(cache, id)[0];
  for (Index first = 0; first < 5000; first += 100)
    EXPECT_EQ(Floats(keys.token(first), keys.token(first + 100)), one.k.values);
  EXPECT_EQ(cache.free_tokens(), INT64_MAX);
}

TEST(PagedCache, KeepDropsWholePagesWithoutCopyingTheOthers) {
  OneSequence one(CacheType::int4, 300);
  one.append();
  Side before = stored(one.cache, 0)[0];
  const Index bytes = one.cache.bytes_used();
  const Index fork = one.cache.fork(0);
  std::vector<Index> numbers(100);
  std::iota(numbers.begin(), numbers.end(), 128);
  one.cache.keep(fork, 64, numbers);
  EXPECT_EQ(one.cache.bytes_used(), bytes);
  EXPECT_EQ(stored(one.cache, fork, 64)[0].values, Floats(before.token(192), before.token(292)));
  one.cache.release(0);
  EXPECT_EQ(one.cache.bytes_used(), bytes / 5 * 3);
}

TEST(PagedCache, CopiesShareTheirPagesAndHaveTheirOwnLimitsAndThreads) {
  OneSequence one(CacheType::f32, 100);
  one.append();
  const auto page_of = [](const PagedCache& cache, std::size_t number) {
    return detail::Access::state(cache)[0].pages[number];
  };
  std::vector<PagedCache> copies(4, one.cache);
  EXPECT_EQ(page_of(copies[0], 1), page_of(one.cache, 1));
  {
    std::vector<std::thread> threads;
    threads.reserve(copies.size());
    for (PagedCache& copy : copies) {
      threads.emplace_back([&] {
        for (int turn = 0; turn < 50; ++turn) {
          while (copy.free_tokens() >= 128) copy.append(0, one.v.view(), one.k.view());
          copy.roll_back(0, copy.length(0) - 100 - turn);
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
  }
  for (const PagedCache& copy : copies) {
    EXPECT_EQ(page_of(copy, 0), page_of(one.cache, 0));
    EXPECT_EQ(copy.length(0), 149);
    EXPECT_TRUE(copy.save(0) == copies[0].save(0));
  }
  EXPECT_EQ(stored(one.cache, 0)[0].values, one.k.values);
}

}  // namespace
}  // namespace flashway::test
