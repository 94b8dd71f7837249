// Saving and loading the sequences of a PagedCache.
#include <fstream>
#include <iterator>

#include "flashway/reference.h"
#include "support/cached_tokens.h"
#include "support/hostile_bytes.h"
#include "support/random_problem.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

using Bytes = std::vector<std::byte>;

FLASHWAY_SUITE_ON_EACH_TARGET(Saved);

TEST_P(Saved, ResumesBitForBitWithItsWindowAndRollBack) {
  for (const CacheType type : cache_types) {
    for (const Index length : {0, 1, 16, 17, 64, 299}) {
      OneSequence one(type, 400, 40);
      add(30, one.k.values);
      one.v.token(10)[3] = NAN;
      const PagedCacheConfig config{2, 40, 40, type, type, 0, 100, 20};
      one.cache = PagedCache(config);
      const auto append = [&](Index id, Index count) {
        const Index first = one.cache.length(id);
        one.cache.append(id, one.k.view().slice_seq(first, count),
                         one.v.view().slice_seq(first, count));
      };
      const auto go_on = [&](Index id) {
        one.ids = {id};
        one.cache.roll_back(id, std::min<Index>(length / 2, 20));
        append(id, 70);
        return std::tuple(one.attend(70).values, one.cache.first_held(id), one.cache.save(id));
      };
      for (one.cache.add_sequence(); one.cache.length(0) < length;) append(0, 1);
      const Bytes bytes = one.cache.save(0);
      const auto [out, first_held, after] = go_on(0);

      one.cache = PagedCache(config);
      one.cache.add_sequence();
      const auto [loaded_out, loaded_first_held, loaded_after] = go_on(one.cache.load(bytes));
      EXPECT_TRUE(same_bits(loaded_out, out) && loaded_after == after) << length;
      EXPECT_EQ(loaded_first_held, first_held);
    }
  }
}

/// The files hold 200 tokens of these numbers, appended as 150 and 50.
TEST_P(Saved, TheFilesOfEachVersionStillLoad) {
  Side k{2, 12}, v{2, 5};
  for (int t = 0; t < 200; ++t) {
    for (int c = 0; c < 24; ++c)
      k.values.push_back(
          static_cast<float>((t < 128 ? 0 : 20) * std::cos(c) + std::sin(0.7 * t * (c + 1))));
    for (int c = 0; c < 10; ++c)
      v.values.push_back(static_cast<float>(1 + std::sin(0.3 * t * (c + 2))));
  }
  const std::array most_error{1e-5, 0.07, 0.008, 0.02, 0.3};
  for (std::size_t file_number = 0; file_number < 2 * cache_types.size(); ++file_number) {
    const std::size_t number = file_number % cache_types.size();
    const std::size_t other = (number + 2) % cache_types.size();
    std::ifstream file(FLASHWAY_SOURCE_DIR "/tests/released/saved_caches/version_" +
                           std::to_string(1 + file_number / cache_types.size()) + "_" +
                           detail::formats[number].name + "_" + detail::formats[other].name,
                       std::ios::binary);
    const std::vector<char> text(std::istreambuf_iterator<char>(file), {});
    PagedCache cache({2, 12, 5, cache_types[number], cache_types[other], 0, 70, 8});
    const std::array ids{cache.load(std::as_bytes(std::span(text)))};
    for (const std::size_t place : {std::size_t{40}, std::size_t{136}, text.size() / 2}) {
      std::vector<char> damaged = text;
      damaged[place] ^= 4;
      EXPECT_THAT([&] { cache.load(std::as_bytes(std::span(damaged))); }, is_refused("damaged"));
    }
    ASSERT_EQ(std::pair(cache.first_held(0), cache.length(0)), (std::pair<Index, Index>(64, 200)));
    auto [keys, values] = stored(cache, 0, 64);
    EXPECT_THAT(keys.values,
                testing::Pointwise(testing::FloatNear(static_cast<float>(most_error[number])),
                                   Floats(k.token(64), k.token(200))));
    EXPECT_THAT(values.values,
                testing::Pointwise(testing::FloatNear(static_cast<float>(most_error[other])),
                                   Floats(v.token(64), v.token(200))));

    Side q{2, 12, normals(Index{20} * 24, 1)}, got{2, 5, poisoned(200)};
    Side want = got;
    cache.attend({q.view(), ids}, {got.view()}, Causal{});
    reference::forward<float>({q.view(), keys.view(), values.view()}, {want.view()},
                              Window::causal(70), {.positions = Positions::bottom_right()});
    EXPECT_LT(error_of(got.values, want.values), 0.005);
  }
}

TEST(SavedBytes, AreRefusedByNameAndChangeNothing) {
  OneSequence one(CacheType::int8, 100);
  one.append();
  const Bytes bytes = one.cache.save(0);
  const auto load = [&](const Bytes& edited) { return [&, edited] { one.cache.load(edited); }; };
  const auto with = [&](std::size_t place, int bits) {
    Bytes edited = bytes;
    edited[place] ^= static_cast<std::byte>(bits);
    return edited;
  };
  for (const Index size : {Index{0}, Index{20}, Index{130}, std::ssize(bytes) - 1})
    EXPECT_THAT(load({bytes.begin(), bytes.begin() + size}), is_refused("cut short"));
  Bytes longer = bytes;
  longer.emplace_back();
  EXPECT_THAT(load(longer), is_refused("were given"));
  EXPECT_THAT(load(with(0, 1)), is_refused("no saved cache"));
  EXPECT_THAT(load(with(16, 1)), is_refused("has version 3, and needs a later flashway"));
  EXPECT_THAT(load(with(24, 1)), is_refused("damaged: its header"));
  EXPECT_THAT(load(with(136, 1)), is_refused("damaged: its table"));
  for (std::size_t place = 192; place < bytes.size(); place += 61)
    EXPECT_THAT(load(with(place, 1 << place % 8)), is_refused("damaged: its pages"));

  const auto into = [&](const PagedCacheConfig& config) {
    return [&, config] { PagedCache(config).load(bytes); };
  };
  using enum CacheType;
  EXPECT_THAT(into({1, 64, 64, int8, int8}),
              is_refused("kv_heads is 2, and this PagedCache's is 1"));
  EXPECT_THAT(into({2, 60, 64, int8, int8}), is_refused("its dim is 64"));
  EXPECT_THAT(into({2, 64, 60, int8, int8}), is_refused("its v_dim is 64"));
  EXPECT_THAT(into({2, 64, 64, int8, int4}), is_refused("type of values is int8"));
  EXPECT_THAT(into({2, 64, 64, int8, int8, 0, 9}), is_refused("its window is 0"));
  EXPECT_THROW(into({2, 64, 64, int8, int8, 64})(), CacheFull);
  EXPECT_THAT([&] { one.cache.save(1); }, is_refused("no sequence 1"));
  EXPECT_EQ(one.cache.free_tokens(), 704 - 128);
  EXPECT_EQ(one.cache.load(bytes), 1);
}

/// One bit at a time, as RFC 3720 defines it.
std::uint32_t plain_crc32c(std::span<const std::byte> bytes) {
  std::uint32_t remainder = ~0U;
  for (const std::byte byte : bytes) {
    remainder ^= std::to_integer<std::uint32_t>(byte);
    for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ (remainder & 1) * 0x82f63b78;
  }
  return ~remainder;
}

TEST(SavedBytes, HaveTheStandardCrc32cWithItsInstructionAndWithout) {
  EXPECT_EQ(plain_crc32c(std::as_bytes(std::span("123456789", 9))), 0xe3069283);
  const Floats numbers = normals(2000, 1);
  for (const auto crc32c :
       {&detail::crc32c_by<false>,
        detail::has_crc32c_instruction() ? &detail::crc32c_by<true> : &detail::crc32c_by<false>}) {
    for (const std::size_t size : {0U, 8U, 2040U, 2048U, 2056U, 7992U}) {
      const auto bytes = std::as_bytes(std::span(numbers)).subspan(1, size);
      Bytes copy(size);
      EXPECT_EQ(crc32c(bytes.data(), std::ssize(bytes), copy.data()), plain_crc32c(bytes)) << size;
      EXPECT_TRUE(std::ranges::equal(copy, bytes));
    }
  }

  OneSequence one(CacheType::bf16, 64);
  one.append();
  const Bytes saved = one.cache.save(0);
  std::uint32_t trailer = 0;
  std::memcpy(&trailer, &saved[saved.size() - 4], 4);
  EXPECT_EQ(trailer, plain_crc32c(std::span(saved).subspan(192, saved.size() - 196)));
}

TEST(SavedBytes, WithOneBitFlippedTwiceAreRefused) {
  Side tokens{1, 64, normals(Index{64} * 64, 1)};
  PagedCache cache({1, 64, 64, CacheType::bf16, CacheType::bf16});
  cache.append(cache.add_sequence(), tokens.view(), tokens.view());
  Bytes bytes = cache.save(0);
  for (const std::size_t apart : {8U, 64U, 128U}) {
    for (std::size_t bit = 0; bit < 8192; bit += apart == 128 ? 1 : 7) {
      const auto flip = [&] {
        for (const std::size_t place : {bit / 8, bit / 8 + apart})
          bytes[192 + place] ^= static_cast<std::byte>(1 << bit % 8);
      };
      flip();
      ASSERT_THROW(cache.load(bytes), Error) << bit;
      flip();
    }
  }
}

TEST(SavedBytes, GiveTheirTypesToACacheWithoutAny) {
  for (const CacheType type : cache_types) {
    OneSequence one(type, 70);
    one.append();
    PagedCache cache({.kv_heads = 2, .dim = 64});
    Bytes bytes = one.cache.save(0);
    bytes.back() ^= std::byte{1};
    EXPECT_THROW(cache.load(bytes), Error);
    cache.release(cache.load(cache.save(cache.add_sequence())));
    EXPECT_EQ(cache.config().keys, CacheType::as_given);

    const Index id = cache.load(one.cache.save(0));
    cache.append(id, one.k.view(), one.v.view());
    one.append();
    EXPECT_TRUE(cache.save(id) == one.cache.save(0));
  }
}

TEST(SavedBytes, ThatAreHostileAreRefusedOrWork) {
  std::mt19937 generator(1);
  std::uint64_t refused = 0;
  const std::uint64_t cases = 20 * case_count();
  for (std::uint64_t number = 0; number < cases; ++number) {
    std::vector<std::uint8_t> edits(40);
    for (std::uint8_t& byte : edits) byte = static_cast<std::uint8_t>(generator());
    const Verdict verdict = try_hostile_bytes(edits);
    EXPECT_EQ(verdict.faults, "") << "case " << number;
    refused += verdict.refused ? 1 : 0;
  }
  EXPECT_GT(refused, cases / 4);
  EXPECT_LT(refused, cases - cases / 20);
}

}  // namespace
}  // namespace flashway::test
