// Extreme and undefined values, on every instruction set.
#include <cfenv>

#include "support/dense.h"
#include "support/targets.h"
#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace flashway::test {
namespace {

using detail::to_size;

FLASHWAY_SUITE_ON_EACH_TARGET(Numbers);

TEST_P(Numbers, LogitsFromTinyToHuge) {
  for (const float scale : {1e-30f, 1e-10f, 1e-3f, 1.0f, 10.0f, 100.0f, 1e4f, 1e10f, 1e29f}) {
    for (const Index queries : {2, 70}) {
      Dense p({.queries = queries});
      EXPECT_TRUE(p.is_right({}, {.scale = scale})) << scale;
      // Under a cap the gradient comes from the few products that nearly cancel. These values make
      // the products exact, or the order of one sum would decide the test.
      for (auto* values : {&p.q, &p.k}) {
        for (float& value : *values) value = std::round(value * 64) / 64;
      }
      EXPECT_TRUE(p.is_right({}, {.scale = scale, .soft_cap = 30})) << scale;
      EXPECT_TRUE(Dense<bf16>({.queries = queries}).is_right({}, {.scale = scale})) << scale;
    }
  }
}

// Few queries take other products in forward than in backward, and peaked weights magnify the
// difference between the two.
TEST_P(Numbers, BackwardAgreesWithAForwardThatDecoded) {
  for (const Precision precision : {Precision::tensor, Precision::bf16}) {
    for (const Index queries : {1, 16}) {
      Dense p({.batch = 4,
               .queries = queries,
               .keys = queries,
               .heads = 2,
               .kv_heads = 2,
               .dim = 64,
               .v_dim = 64});
      for (std::size_t i = 0; i < p.q.size(); ++i) p.q[i] = 16 * p.k[i];
      EXPECT_TRUE(p.is_right({}, {.precision = precision})) << queries;
    }
  }
}

// In bf16 the whole tiles round their weights, and the odd last one, which outweighs them, does
// not.
TEST_P(Numbers, AStrongLastKeyLeavesNothingOfTheEarlierRounding) {
  constexpr Index keys = 257;
  Dense<bf16> p({.queries = 1, .keys = keys, .heads = 4, .kv_heads = 1, .dim = 32, .v_dim = 32});
  std::vector<float> bias(keys);
  bias.back() = 60;
  p.in.bias = bhqk(bias.data(), 1, 1, 1, keys);
  p.run();
  for (std::size_t i = 0; i < p.out.size(); ++i) {
    ASSERT_EQ(hwy::F32FromBF16(p.out[i]), hwy::F32FromBF16(p.v[(keys - 1) * 32 + i % 32])) << i;
  }
}

TEST_P(Numbers, AStrongLastSplitLeavesNothingOfTheOthersRounding) {
  constexpr Index keys = 1025;
  Dense<bf16> p({.queries = 1, .keys = keys, .heads = 4, .kv_heads = 1, .dim = 32, .v_dim = 32});
  std::vector<float> bias(keys);
  bias.back() = 60;
  p.in.bias = bhqk(bias.data(), 1, 1, 1, keys);
  forward(p.in, p.result);
  for (std::size_t i = 0; i < p.out.size(); ++i) {
    ASSERT_EQ(hwy::F32FromBF16(p.out[i]), hwy::F32FromBF16(p.v[(keys - 1) * 32 + i % 32])) << i;
  }
}

// Rows of floats are then multiplied where they lie, and rows with gaps are copied first.
TEST_P(Numbers, OneTileHasTheSameBitsInPlaceAndCopied) {
  const Sizes sizes{.batch = 9, .queries = 49, .keys = 49, .heads = 3, .kv_heads = 3, .v_dim = 48};
  Dense in_place(sizes);
  Dense copied(sizes);
  std::vector<std::vector<float>> spread;
  for (View<const float>* view : {&copied.in.q, &copied.in.k, &copied.in.v, &copied.d.out}) {
    const Axes shape = view->shape();
    const Axes strides = view->strides();
    auto& numbers = spread.emplace_back(poisoned(2 * shape.batch * strides.batch));
    for (std::size_t i = 0; i < numbers.size(); i += 2) numbers[i] = view->data()[i / 2];
    *view = {numbers.data(), shape, {2 * strides.batch, 2 * strides.seq, 2 * strides.heads, 2}};
  }
  for (const AnyMask& mask : {AnyMask(), AnyMask(Causal{})}) {
    EXPECT_TRUE(in_place.is_right(mask));
    copied.run(mask);
    EXPECT_TRUE(same_bits(in_place.out, copied.out) && same_bits(in_place.d_q, copied.d_q) &&
                same_bits(in_place.d_k, copied.d_k) && same_bits(in_place.d_v, copied.d_v));
  }
}

TEST_P(Numbers, AWholeRowBiasedFarDown) {
  // With q = 0 the weights are exactly even, however much of the sum a float lse has lost.
  for (const float level : {-1e9f, 1e9f, 3000.0f}) {
    Dense p({.queries = 1, .keys = 4, .heads = 1, .kv_heads = 1, .dim = 16, .v_dim = 16});
    std::ranges::fill(p.q, 0);
    std::ranges::fill(p.d_out, 1);
    const float sink[] = {level};
    float d_sink[] = {NAN};
    p.in.bias = bhqk(&level, 1, 1, 1, 1);
    p.in.sinks = Sinks::shared(sink);
    p.d.sinks = d_sink;
    EXPECT_TRUE(p.is_right());
    EXPECT_THAT(p.d_v, testing::Each(testing::FloatNear(0.2f, 1e-6f)));
  }
  Dense p;
  std::vector<float> bias(70);
  bias[33] = -1e9f;
  p.in.bias = bhqk(bias.data(), 1, 1, 70, 1);
  EXPECT_TRUE(p.is_right(Causal{}, {.dropout = {0.2f, 1}}));
}

TEST_P(Numbers, AHundredThousandKeysInSixteenBits) {
  const auto check = []<class T>(Dense<T>&& p) {
    // A sum kept in 16 bits would stall long before the end, and miss this mean.
    add(1, p.v);
    EXPECT_TRUE(p.is_right());
  };
  for (const Index queries : {1, 17}) {
    check(Dense<bf16>(
        {.queries = queries, .keys = 100000, .heads = 1, .kv_heads = 1, .dim = 4, .v_dim = 4}));
    if (queries == 1)
      check(Dense<f16>(
          {.queries = queries, .keys = 100000, .heads = 1, .kv_heads = 1, .dim = 4, .v_dim = 4}));
  }
}

template <class T>
void expect_poison_stays_in_its_document(float poison) {
  std::vector<int> ids(150);
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int>(i / 51);
  const Sizes sizes{.queries = 150, .keys = 150, .heads = 2, .kv_heads = 1, .dim = 24, .v_dim = 24};
  Dense<T> clean(sizes);
  clean.run(Segments{ids, ids});
  for (const auto input : {&Dense<T>::q, &Dense<T>::k, &Dense<T>::v, &Dense<T>::d_out}) {
    Dense<T> p(sizes);
    const std::size_t width = (p.*input).size() / 150;
    std::fill_n(&(p.*input)[51 * width], 51 * width, hwy::ConvertScalarTo<T>(poison));
    p.run(Segments{ids, ids});
    for (const auto output : {&Dense<T>::out, &Dense<T>::d_q, &Dense<T>::d_k, &Dense<T>::d_v}) {
      const bool depends = !(output == &Dense<T>::out && input == &Dense<T>::d_out) &&
                           !(output == &Dense<T>::d_v && input == &Dense<T>::v);
      for (std::size_t i = 0; i < (p.*output).size(); ++i) {
        const float got = detail::load_float(&(p.*output)[i]);
        if (depends && ids[i * 150 / (p.*output).size()] == 1) {
          ASSERT_FALSE(std::isfinite(got)) << i;
        } else {
          ASSERT_EQ(got, detail::load_float(&(clean.*output)[i])) << i;
        }
      }
    }
  }
}

TEST_P(Numbers, OneDocumentCannotPoisonItsNeighbours) {
  for (const float poison : {NAN, INFINITY, -INFINITY}) {
    expect_poison_stays_in_its_document<float>(poison);
    expect_poison_stays_in_its_document<bf16>(poison);
    expect_poison_stays_in_its_document<f16>(poison);
  }
}

TEST_P(Numbers, AnInfiniteKeyDoesNotPassForAnEmptyRow) {
  for (const Index queries : {1, 40}) {
    Dense p({.queries = queries, .keys = 1, .heads = 1, .kv_heads = 1, .dim = 1, .v_dim = 1});
    std::ranges::fill(p.q, 1);
    p.k[0] = -INFINITY;
    p.run();
    EXPECT_THAT(p.out, testing::Each(testing::IsNan()));
  }
}

TEST_P(Numbers, ANaNWithANegligibleWeightStillShows) {
  for (const Index queries : {1, 40}) {
    Dense p({.queries = queries, .keys = 2000, .heads = 1, .kv_heads = 1, .dim = 1, .v_dim = 1});
    std::ranges::fill(p.q, 1);
    p.k.back() = 1000;
    p.v.front() = NAN;
    p.run();
    EXPECT_THAT(p.out, testing::Each(testing::IsNan()));
  }
}

TEST_P(Numbers, ANaNReachesTheGradientOfASinkThatTookAllTheWeight) {
  Dense p({.queries = 40, .heads = 1, .kv_heads = 1});
  const float sink[] = {200};
  float d_sink[] = {0};
  p.in.sinks = Sinks::shared(sink);
  p.d = {.out = p.d.out, .sinks = d_sink};
  p.d_out[0] = NAN;
  p.run();
  EXPECT_THAT(d_sink[0], testing::IsNan());
}

// With one key the output is V, so each bit pattern makes the round trip through float.
TEST_P(Numbers, EveryHalfValueSurvives) {
  std::vector<std::uint16_t> all(65536);
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = static_cast<std::uint16_t>(i);
  std::vector<std::uint16_t> out(all.size());
  const std::vector<std::uint16_t> zeros(8);
  const auto q = bshd<f16>(zeros.data(), 8, 1, 1, 1);
  forward<f16>({q, q, bshd<f16>(all.data(), 8, 1, 1, 8192)},
               {bshd<f16>(out.data(), 8, 1, 1, 8192)});
  for (std::size_t i = 0; i < all.size(); ++i) {
    const bool is_nan = (i & 0x7fff) > 0x7c00;
    ASSERT_TRUE(is_nan ? (out[i] & 0x7fff) > 0x7c00 : out[i] == (i == 0x8000 ? 0 : i)) << i;
    ASSERT_EQ(std::isnan(detail::load_float(reinterpret_cast<const f16*>(&all[i]))), is_nan) << i;
  }
}

TEST_P(Numbers, TheCallersFloatingPointModeIsUnchanged) {
  const auto mode = [] {
#ifdef __SSE__
    return _mm_getcsr() & ~0x3fU;  // Without the sticky exception flags.
#else
    return std::fegetround();
#endif
  };
  const auto before = mode();
  EXPECT_TRUE(Dense({.queries = 300, .keys = 300}).is_right({}, {.scale = 4.0f}));
  EXPECT_EQ(mode(), before);
}

TEST_P(Numbers, ASequencesBitsDoNotDependOnItsBatch) {
  for (const Index queries : {1, 20, 300}) {
    Dense<bf16> together({.batch = 3, .queries = queries, .keys = 700});
    const Index used_keys[] = {650, 700, 90};
    together.in.lengths = Lengths::padded({}, used_keys);
    const Options options{.positions = Positions::bottom_right()};
    together.run(Causal{}, options);
    // The same random values, as the first row's are a prefix of the batch's.
    Dense<bf16> alone({.queries = queries, .keys = 650});
    alone.run(Causal{}, options);
    for (const auto tensor :
         {&Dense<bf16>::out, &Dense<bf16>::d_q, &Dense<bf16>::d_k, &Dense<bf16>::d_v}) {
      (together.*tensor).resize((alone.*tensor).size());
      EXPECT_TRUE(same_bits(together.*tensor, alone.*tensor)) << queries;
    }
  }
}

/// A row with one key has dS = 0, but dO · O carries the rounding of each channel of O.
template <class T>
void expect_a_lone_key_cancels(const Options& options) {
  for (const Index dim : {64, 512}) {
    Dense<T> p({.queries = 70, .keys = 70, .heads = 2, .kv_heads = 1, .dim = dim, .v_dim = dim});
    const std::vector<float> bias = normals(4900, 1);
    std::vector<float> d_bias = bias;
    EXPECT_TRUE(p.is_right(Window{0, 0}, options));
    p.in.bias = bhqk(bias.data(), 1, 1, 70, 70);
    p.d.bias = bhqk(d_bias.data(), 1, 1, 70, 70);
    EXPECT_TRUE(p.is_right(Window{0, 0}, options));
  }
}

TEST_P(Numbers, TheGradientOfALoneKeysLogitCancels) {
  expect_a_lone_key_cancels<float>({.dropout = {0.1f, 1}});
  expect_a_lone_key_cancels<float>({.precision = Precision::bf16});
  expect_a_lone_key_cancels<bf16>({.dropout = {0.1f, 1}});
  expect_a_lone_key_cancels<f16>({.dropout = {0.1f, 1}});
}

TEST_P(Numbers, TheLargestHeadSize) {
  EXPECT_TRUE(
      Dense({.queries = 18, .keys = 5, .heads = 1, .kv_heads = 1, .dim = 8192, .v_dim = 8191})
          .is_right());
}

TEST_P(Numbers, EachSequenceMayHaveSlopesOfItsOwn) {
  const std::vector<float> slopes{0.1f, 0.2f, 0.3f, 0.4f, 0.8f, 0, 0.6f, 0.05f};
  Dense both({.batch = 2});
  Dense alone({.batch = 2});
  both.run(Causal{}, {.alibi_slopes = slopes});
  const Index row = std::ssize(both.out) / 2;
  for (const Index sequence : {0, 1}) {
    alone.run(Causal{}, {.alibi_slopes = {slopes.data() + 4 * sequence, 4}});
    const auto start = both.out.begin() + row * sequence;
    EXPECT_TRUE(std::equal(start, start + row, alone.out.begin() + row * sequence));
  }
}

TEST_P(Numbers, PositionsFarFromZero) {
  const std::vector<float> slopes{0.1f, 0.2f, 0.3f, 0.4f};
  const Index distant = Index{1} << 60;
  EXPECT_TRUE(Dense().is_right(Window{9, Window::unbounded} & Chunked{50},
                               {.alibi_slopes = slopes,
                                .dropout = {0.1f, 1},
                                .positions = Positions::offset(distant, distant - 3)}));
  EXPECT_TRUE(Dense().is_right(Window{}, {.positions = Positions::offset(-distant, distant)}));
}

TEST(Sinks, GetTheGradientOfAPaddedRowsLse) {
  Dense p({.queries = 4, .keys = 4, .heads = 1, .kv_heads = 1, .dim = 8});
  const std::array sink{0.0f};
  const std::vector<float> d_lse(4, 1);
  std::array<float, 1> d_sink{};
  multiply(0, p.d_out);
  p.in.sinks = Sinks::shared(sink);
  p.d.lse = d_lse;
  p.d.sinks = d_sink;
  const std::array ids{0, 0, -1, -1};
  ASSERT_TRUE(p.is_right(Segments{ids, ids}));
  const float with_segments = d_sink[0];
  const std::array used{2};
  p.in.lengths = Lengths::padded(used, used);
  EXPECT_TRUE(p.is_right());
  EXPECT_FLOAT_EQ(d_sink[0], with_segments);
  EXPECT_GT(d_sink[0], 2);
}

TEST(Dispatch, TakesTheBestInstructionSetThatWasBuilt) {
  const Cpu cpu;
  if (!cpu.has_avx2) GTEST_SKIP() << "this CPU has only its baseline to compare with";
  const bool has_avx512 = cpu.has_avx512 && (HWY_TARGETS & HWY_AVX3) != 0;
  EXPECT_STREQ(active_target(), !has_avx512 ? "AVX2" : cpu.has_avx512_bf16 ? "AVX3_ZEN4" : "AVX3");
}

}  // namespace
}  // namespace flashway::test
