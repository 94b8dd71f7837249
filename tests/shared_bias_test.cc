// Keys that share a large bias, in a quantised cache and under Precision::int8.
#include <complex>
#include <numeric>
#include <optional>

#include "flashway/reference.h"
#include "support/cached_tokens.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

FLASHWAY_SUITE_ON_EACH_TARGET(SharedBias);

/// Normal numbers, and in the keys a bias of the given norm.
struct Biased {
  static constexpr Index tokens = 300, queries = 40, dim = 128;

  Side q{2, dim, normals(queries * 2 * dim, 1)};
  Side k{1, dim, normals(tokens * dim, 2)};
  Side v{1, dim, normals(tokens * dim, 3)};
  Sinks sinks{};

  /// Under rotary positions a model keeps its bias in the channels that turn slowly.
  explicit Biased(float norm, bool is_rotary = false) {
    Floats bias = normals(dim, 4);
    for (Index c = 0; is_rotary && c < dim; ++c) bias[to_size(c)] *= c % 64 >= 40 ? 1 : 0;
    multiply(norm / std::sqrt(std::inner_product(bias.begin(), bias.end(), bias.begin(), 0.0f)),
             bias);
    for (Index t = 0; t < tokens; ++t) {
      // Far apart, each page has turned the bias elsewhere.
      const Index position = t + t / 64 * 5000;
      for (Index c = 0; c < 64; ++c) {
        const double angle =
            is_rotary ? static_cast<double>(position) * std::pow(1e6, static_cast<double>(-c) / 64)
                      : 0;
        const std::complex<double> turned =
            std::polar(1.0, angle) * std::complex<double>(bias[to_size(c)], bias[to_size(c + 64)]);
        k.token(t)[c] += static_cast<float>(turned.real());
        k.token(t)[c + 64] += static_cast<float>(turned.imag());
      }
    }
  }

  /// Of the last queries, from a cache of these keys, or else under Precision::int8.
  double error(std::optional<CacheType> keys, const AnyMask& mask = Causal{},
               Options options = {}) {
    Side got{2, dim, poisoned(queries * 2 * dim)};
    Side want = got;
    Floats got_lse = poisoned(2 * queries);
    Floats want_lse = got_lse;
    if (keys) {
      PagedCache cache({.kv_heads = 1, .dim = dim, .keys = *keys, .values = CacheType::f32});
      const std::array ids{cache.add_sequence()};
      cache.append(0, k.view(), v.view());
      cache.attend({.q = q.view(), .sequences = ids, .sinks = sinks}, {got.view(), got_lse}, mask,
                   options);
    }
    options.positions = Positions::bottom_right();
    const Inputs<float> in{.q = q.view(), .k = k.view(), .v = v.view(), .sinks = sinks};
    reference::forward(in, {want.view(), want_lse}, mask, options);
    if (!keys) {
      options.precision = Precision::int8;
      forward(in, {got.view(), got_lse}, mask, options);
      EXPECT_TRUE(reference::check_forward(in, {got.view(), got_lse}, mask, options).ok());
    }
    EXPECT_THAT(got_lse, testing::Pointwise(
                             testing::FloatNear(keys == CacheType::int4 ? 0.3f : 0.03f), want_lse));
    return error_of(got.values, want.values);
  }
};

std::vector<std::optional<CacheType>> quantised_ways() {
  std::vector<std::optional<CacheType>> ways{CacheType::int8, CacheType::int4};
  if (multiplies_in_int8()) ways.emplace_back();
  return ways;
}

TEST_P(SharedBias, CostsLittleAccuracy) {
  const std::array sink{60.0f};
  for (const std::optional<CacheType> way : quantised_ways()) {
    const double without = Biased(0).error(way);
    EXPECT_LT(without, way == CacheType::int4 ? 0.11 : 0.02);
    for (const float norm : {8.0f, 12.0f, 30.0f, 600.0f})
      EXPECT_LT(Biased(norm).error(way), (norm < 30 ? 1.5 : 1.25) * without) << norm;
    EXPECT_LT(Biased(600, true).error(way), 1.4 * without);
    EXPECT_LT(Biased(600).error(way, Causal{}, {.soft_cap = 50}), 1.25 * without);
    Biased beside_a_sink(600);
    beside_a_sink.sinks = Sinks::shared(sink);
    EXPECT_LT(beside_a_sink.error(way), 1.5 * without);  // Few rows then make up the output.
  }
}

TEST_P(SharedBias, IsFoundBesideSinksThatLackIt) {
  const std::vector<std::vector<Index>> places{{0},  {0, 1},           {0, 1, 2, 3},     {3},
                                               {16}, {0, 63, 64, 299}, {0, 32, 128, 192}};
  for (const std::optional<CacheType> way : quantised_ways()) {
    for (const std::vector<Index>& sinks : places) {
      // A sink's key may also be large, with a bias of its own.
      for (const float own : {0.0f, 53.0f}) {
        if (own > 0 && sinks != places[0]) continue;
        Biased p(600);
        std::vector<int> ids(Biased::tokens, 0);
        for (const Index t : sinks) {
          Floats key = normals(Biased::dim, static_cast<unsigned>(t) + 9);
          multiply(std::max(1.0f, own), key);
          std::ranges::copy(key, p.k.token(t));
          ids[to_size(t)] = 1;
        }
        // Only the other keys of a page with sinks are seen, so that nothing dilutes their error.
        std::fill(ids.begin() + 60, ids.end(), 1);
        const std::vector<int> queries(Biased::queries, 0);
        const Segments mask{queries, ids};
        EXPECT_LT(p.error(way, mask), 1.6 * Biased(600).error(way, mask))
            << testing::PrintToString(sinks) << " of size " << own;
      }
    }
  }
}

TEST_P(SharedBias, IsFoundBehindPadding) {
  for (const std::optional<CacheType> way : quantised_ways()) {
    std::vector<int> ids(Biased::tokens, 0);
    std::fill_n(ids.begin(), 70, -1);
    const Segments mask{Ints(ids.data() + 70, Biased::queries), ids};
    const double without = Biased(0).error(way, mask);
    for (const float padding : {0.0f, NAN}) {
      Biased p(600);
      std::fill(p.k.token(0), p.k.token(70), padding);
      EXPECT_LT(p.error(way, mask), 1.3 * without) << padding;
    }
  }
}

PagedCache cache_of(CacheType type, Side keys) {
  PagedCache cache({.kv_heads = 1, .dim = keys.dim, .keys = type, .values = type});
  cache.append(cache.add_sequence(), keys.view(), keys.view());
  return cache;
}

TEST_P(SharedBias, LeavesNoTraceOfChunksOrRollBacks) {
  for (const CacheType type : cache_types) {
    Biased p(600), other(50);
    std::fill(p.k.token(64), p.k.token(70), 0.0f);
    for (const Index sink : {0, 128, 129, 144, 220})
      std::copy_n(p.v.token(sink), Biased::dim, p.k.token(sink));
    PagedCache cache = cache_of(type, {1, Biased::dim});
    Choices choices(1);
    while (cache.length(0) < Biased::tokens) {
      const Index guesses = choices.between(0, 70);
      cache.append(0, other.k.view().slice_seq(0, guesses), other.v.view().slice_seq(0, guesses));
      cache.roll_back(0, guesses);
      const Index length = cache.length(0);
      ASSERT_TRUE(cache.save(0) ==
                  cache_of(type, {1, Biased::dim, {p.k.token(0), p.k.token(length)}}).save(0))
          << length;
      const auto some =
          p.k.view().slice_seq(length, std::min(choices.between(1, 9), Biased::tokens - length));
      cache.append(0, some, some);
    }
  }
}

TEST_P(SharedBias, SurvivesKeep) {
  for (const CacheType type : {CacheType::int8, CacheType::int4}) {
    const auto error_after = [&](float norm, Index moves, Index stride) {
      Biased p(norm);
      PagedCache cache = cache_of(type, p.k);
      for (Index move = 0; move < moves; ++move) {
        std::vector<Index> numbers;
        for (Index from = stride; from < cache.length(0); from += stride) {
          std::copy(p.k.token(from), p.k.token(from + 1), p.k.token(std::ssize(numbers)));
          numbers.push_back(from);
        }
        cache.keep(0, 0, numbers);
      }
      const Floats got = stored(cache, 0)[0].values;
      const double squares =
          std::transform_reduce(got.begin(), got.end(), p.k.values.begin(), 0.0, std::plus(),
                                [](double a, double b) { return (a - b) * (a - b); });
      return std::sqrt(squares / static_cast<double>(got.size()));
    };
    const double unmoved = error_after(0, 0, 1);
    EXPECT_LT(error_after(0, 200, 1), 1.03 * unmoved);
    EXPECT_LT(error_after(600, 1, 1), 2 * unmoved);
    EXPECT_LT(error_after(600, 1, 4), 2 * unmoved);
    // A key with a moderate bias is soon stored on its own, and then gains no more error.
    EXPECT_LT(error_after(16, 200, 1), 1.25 * std::sqrt(3) * unmoved);
  }
}

}  // namespace
}  // namespace flashway::test
