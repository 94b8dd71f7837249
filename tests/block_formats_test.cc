// K and V in a caller's quantised blocks, and of two types in one call.
#include "flashway/reference.h"
#include "support/blocks.h"
#include "support/dense.h"
#include "support/random_problem.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

using detail::ElementType;

FLASHWAY_SUITE_ON_EACH_TARGET(BlockFormats);

static_assert(sizeof(q8_0) == 34 && sizeof(q4_0) == 18 && sizeof(q4_1) == 20 &&
              sizeof(q5_0) == 22 && sizeof(q5_1) == 24 && sizeof(iq4_nl) == 18);

/// With one key, the output is its value. Returns channels 1 and 17, in decoding and in a prompt.
template <BlockFormat Block>
std::vector<float> channels_of(const Block& block) {
  const std::vector<float> zeros(std::size_t{40} * 32);
  std::vector<float> found;
  for (const Index queries : {1, 40}) {
    std::vector<float> out = zeros;
    const Inputs<float, float, Block> in{bshd(zeros.data(), 1, queries, 1, 32),
                                         bshd(zeros.data(), 1, 1, 1, 32),
                                         bshd(&block, 1, 1, 1, 32)};
    forward(in, {bshd(out.data(), 1, queries, 1, 32)});
    found.insert(found.end(), {out[1], out[17]});
  }
  return found;
}

TEST_P(BlockFormats, EachNumberIsWhatItsFormatDefines) {
  const f16 half = hwy::F16FromF32(0.5f);
  const f16 three = hwy::F16FromF32(3);
  const auto twice = [](float low, float high) { return std::vector{low, high, low, high}; };
  q8_0 bytes{half, {0, -128}};
  bytes.codes[17] = 127;
  EXPECT_EQ(channels_of(bytes), twice(-64, 63.5f));
  EXPECT_EQ(channels_of(q4_0{half, {0, 0xf1}}), twice(-3.5f, 3.5f));
  EXPECT_EQ(channels_of(q4_1{half, three, {0, 0xf1}}), twice(3.5f, 10.5f));
  EXPECT_EQ(channels_of(q5_0{half, {0, 0, 2, 0}, {0, 0xf1}}), twice(-7.5f, 7.5f));
  EXPECT_EQ(channels_of(q5_1{half, three, {2, 0, 0, 0}, {0, 0xf1}}), twice(11.5f, 10.5f));
  EXPECT_EQ(channels_of(iq4_nl{half, {0, 0xf1}}), twice(-52, 56.5f));
  f8_e4m3 floats{{0, 0x87}};
  floats.codes[17] = 0x7e;
  EXPECT_EQ(channels_of(floats), twice(-7.0f / 512, 448));
  floats.codes[1] = 0x7f;
  for (const std::size_t i : {0u, 2u}) EXPECT_TRUE(std::isnan(channels_of(floats)[i]));
}

TEST_P(BlockFormats, EveryMixOfTypesMatchesTheReference) {
  for (std::uint64_t seed = 0; seed < case_count() / 2; ++seed) {
    Choices choices(seed);
    const auto type = [&] {
      using enum ElementType;
      return choices.among(
          {q8_0, q8_0, q4_0, q4_0, q4_1, q5_0, q5_1, iq4_nl, f8_e4m3, f32, bf16, f16});
    };
    const Index kv_heads = choices.between(1, 3);
    Dense p({.batch = choices.between(1, 2),
             .queries = choices.among<Index>({1, 1, 2, 3, 20, 70}),
             .keys = choices.one_in(4) ? 600 : choices.between(1, 200),
             .heads = kv_heads * choices.between(1, 7),
             .kv_heads = kv_heads,
             .dim = 32 * choices.between(1, 4),
             .v_dim = 32 * choices.between(1, 5)});
    IntLists lists;
    const Axes q = p.in.q.shape();
    const Index keys = p.in.k.shape().seq;
    const RandomMask drawn = draw_mask(choices, {q.batch, q.batch, q.heads, q.seq, keys}, lists);
    const Options options{.soft_cap = choices.among({0.0f, 0.0f, 3.0f}),
                          .positions = Positions::bottom_right(),
                          .precision = choices.among({Precision::tensor, Precision::int16,
                                                      Precision::bf16, Precision::int8})};
    const BlockSizes blocks{.kv = choices.among<Index>({0, 0, 7, 150})};
    detail::Call call = detail::describe(p.in, p.result, drawn.mask, options, blocks);
    const RandomTokens k(choices, type(), call.k.shape);
    const RandomTokens v(choices, type(), call.v.shape);
    call.k = k.tensor;
    call.v = v.tensor;
    const std::array<int, 2> swapped{1, 0};
    if (q.batch == 2 && choices.one_in(2)) {
      call.page_table = swapped;
      call.pages_per_row = 1;
    }
    const auto mask = detail::erase_mask(drawn.mask, detail::validate_forward(call));
    detail::run_forward(call, mask);
    std::vector mass = poisoned(q.batch * q.heads * keys);
    const detail::PairTensor pairs = detail::erase(bhqk(mass.data(), q.batch, q.heads, 1, keys));
    detail::run_weights(call, pairs, mask);
    for (const detail::Extras& extras : {detail::Extras{}, detail::Extras{.weights = &pairs}}) {
      const reference::Report report = detail::check_results(call, extras, mask);
      EXPECT_TRUE(report.ok()) << "seed " << seed << ", " << format_of(call.k.type).name << " and "
                               << format_of(call.v.type).name << ": " << report;
    }
  }
}

TEST_P(BlockFormats, ANanScaleReachesOnlyTheQueriesThatSeeIt) {
  for (const Index queries : {2, 40}) {
    Dense p({.queries = queries, .keys = 90, .heads = 1, .kv_heads = 1, .dim = 32, .v_dim = 32});
    const std::vector k = random_blocks<q8_0>(90);
    std::vector v = random_blocks<q4_0>(90);
    detail::store_float(NAN, &v.back().scale);
    const Inputs<float, q8_0, q4_0> in{p.in.q, bshd(k.data(), 1, 90, 1, 32),
                                       bshd(v.data(), 1, 90, 1, 32)};
    forward(in, p.result, Causal{}, {.positions = Positions::bottom_right()});
    EXPECT_EQ(std::ranges::count_if(p.out, [](float x) { return std::isnan(x); }), 32);
    EXPECT_TRUE(std::isnan(p.out.back()));
  }
}

TEST(BlockViews, ValuesMayBeSomeBlocksOfTheKeys) {
  Dense p({.queries = 1, .keys = 50, .heads = 4, .kv_heads = 1, .dim = 96, .v_dim = 64});
  const std::vector blocks = random_blocks<q8_0>(150);
  const View<const q8_0> k = bshd(blocks.data(), 1, 50, 1, 96);
  EXPECT_EQ(k.address(0, 2, 0, 70), &blocks[8]);
  const Inputs<float, q8_0> in{p.in.q, k, k.slice_dim(32, 64)};
  EXPECT_EQ(in.v.data(), &blocks[1]);
  forward(in, p.result);
  EXPECT_TRUE(reference::check_forward(in, p.result).ok());
  EXPECT_THAT([&] { k.slice_dim(16, 32); }, is_refused("inside a block of 32"));
}

TEST(BlockViews, AHeadOfPartBlocksIsRefused) {
  Dense p({.dim = 48});
  const std::vector blocks = random_blocks<q4_0>(280);
  const Inputs<float, q4_0, float> in{p.in.q, bshd(blocks.data(), 1, 70, 2, 48), p.in.v};
  EXPECT_THAT([&] { forward(in, p.result); }, is_refused("k is q4_0 with head size 48"));
  EXPECT_TRUE(std::isnan(p.out[0]));
}

}  // namespace
}  // namespace flashway::test
