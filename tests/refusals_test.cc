// Each bad argument is refused by name, and nothing is written.
#include <array>

#include "support/dense.h"

namespace flashway::test {
namespace {

// Temporary containers and lost consts do not compile.
static_assert(std::is_constructible_v<Ints, std::vector<int>&> &&
              std::is_constructible_v<Ints, std::span<long>>);
static_assert(!std::is_constructible_v<Ints, std::vector<int>> &&
              !std::is_constructible_v<Ints, const std::array<int, 2>>);
static_assert(!std::is_constructible_v<Ints, std::vector<short>&> &&
              !std::is_constructible_v<PerRow, std::vector<int>>);
static_assert(!std::is_constructible_v<Span<const float>, std::vector<float>>);
static_assert(!std::is_constructible_v<Span<float>, const std::vector<float>&>);
static_assert(!std::is_constructible_v<View<float>, View<const float>>);
static_assert(!std::is_constructible_v<View<bf16>, const std::uint16_t*, Axes, Axes>);
static_assert(!std::is_constructible_v<View<bf16>, f16*, Axes, Axes>);

template <class T>
View<T> reshaped(const View<T>& view, Index Axes::* axis, Index size) {
  Axes shape = view.shape();
  shape.*axis = size;
  return {view.data(), shape, view.strides()};
}

/// Batch 2, 6 queries, 8 keys, 4 heads, 2 KV heads, head sizes 4 and 2.
class Refusal : public testing::Test, public Dense<float> {
 protected:
  Refusal()
      : Dense(
            {.batch = 2, .queries = 6, .keys = 8, .heads = 4, .kv_heads = 2, .dim = 4, .v_dim = 2}),
        good_in_(in),
        good_result_(result),
        good_d_(d) {}

  /// Both calls refuse the arguments as they are now, which are then made right again.
  void both_say(const std::string& words) {
    EXPECT_THAT([&] { forward(in, result, mask, options, blocks); }, is_refused(words));
    backward_says(words);
  }

  void forward_says(const std::string& words) {
    EXPECT_THAT([&] { forward(in, result, mask, options, blocks); }, is_refused(words));
    expect_nothing_written();
  }

  void backward_says(const std::string& words) {
    EXPECT_THAT([&] { backward(in, result, d, mask, options, blocks); }, is_refused(words));
    expect_nothing_written();
  }

  AnyMask mask;
  Options options{.positions = Positions::top_left()};
  BlockSizes blocks;
  std::vector<float> floats = std::vector<float>(400);

 private:
  void expect_nothing_written() {
    for (const auto* values : {&out, &lse, &d_q, &d_k, &d_v})
      EXPECT_THAT(*values, testing::Each(testing::IsNan()));
    in = good_in_;
    result = good_result_;
    d = good_d_;
    mask = {};
    options = {.positions = Positions::top_left()};
    blocks = {};
  }

  Inputs<float> good_in_;
  Outputs<float> good_result_;
  Gradients<float> good_d_;
};

TEST_F(Refusal, TheUnspoiledCallIsAccepted) { EXPECT_TRUE(is_right(mask, options)); }

TEST_F(Refusal, ShapesThatDisagree) {
  in.k = reshaped(in.k, &Axes::dim, 3);
  both_say(
      "k has shape [batch 2, seq 8, heads 2, dim 3]; expected [batch 2, seq 8, heads 2, dim 4]");
  in.k = reshaped(in.k, &Axes::batch, 1);
  both_say("k has shape");
  in.v = reshaped(in.v, &Axes::seq, 7);
  both_say("v has shape");
  result.out = reshaped(result.out, &Axes::heads, 2);
  both_say("out has shape");
  in.k = reshaped(in.k, &Axes::heads, 3);
  both_say("q has 4 heads and k has 3");
  in.q = reshaped(in.q, &Axes::seq, -1);
  both_say("expected sizes from 0 up");
  in.bias = bhqk(floats.data(), 1, 2, 6, 8);
  both_say("the bias has shape");
  d.out = {};
  backward_says("Gradients::out has shape");
  d.v = reshaped(d.v, &Axes::dim, 1);
  backward_says("Gradients::v has shape");
  d.bias = bhqk(floats.data(), 1, 1, 6, 8);
  backward_says("the inputs have no bias");
}

TEST_F(Refusal, NullPointers) {
  in.v = {static_cast<const float*>(nullptr), in.v.shape(), in.v.strides()};
  both_say("v is a null pointer");
  result.lse = {nullptr, 48};
  both_say("null pointer");
  d.q = {static_cast<float*>(nullptr), d.q.shape(), d.q.strides()};
  backward_says("Gradients::q is a null pointer");
  EXPECT_THAT([] { Ints(static_cast<const int*>(nullptr), 2); }, is_refused("not null"));
}

TEST_F(Refusal, ListsOfTheWrongLength) {
  const int three[] = {1, 2, 3};
  result.lse = {lse.data(), 47};
  both_say("has 47 values; expected 48");
  result.lse = {};
  backward_says("backward needs from forward");
  options.alibi_slopes = {floats.data(), 2};
  both_say("alibi_slopes has 2 values; expected 4");
  in.sinks = Sinks::per_head({floats.data(), 6});
  both_say("multiple of 4 heads");
  d.sinks = {floats.data(), 4};
  backward_says("Gradients::sinks has 4 values; expected 0");
  d.lse = {floats.data(), 4};
  backward_says("Gradients::lse has 4");
  in.lengths = Lengths::padded(three, {});
  both_say("has 3 entries; expected 2");
  options.positions = Positions::offset(three);
  both_say("query offset of Positions has 3 entries");
  mask = Prefix{three};
  both_say("Prefix::length has 3 entries");
  mask = Causal{} & ~Segments{three, three};
  both_say("Segments::q has 3 ids; expected 6 (seq) or 12");
  mask = PerHead({Causal{}, Full{}});
  both_say("PerHead has 2 masks; expected 4");
  mask = DenseMask(bhqk(three, 1, 1, 1, 3));
  both_say("DenseMask has shape");
}

TEST_F(Refusal, LengthsAndPagesOutOfRange) {
  const int too_long[] = {3, 9};
  const int negative[] = {-1, 0};
  const int ones[] = {1, 1};
  in.lengths = Lengths::padded({}, too_long);
  both_say("sequence 1 the keys from 0 to 9; expected a range within 0 to 8");
  in.lengths = Lengths::ranges(negative, {}, {}, {});
  both_say("the queries from -1");
  in.lengths = Lengths::ranges(too_long, ones, {}, {});
  both_say("the queries from 3 to 1");
  in.lengths = Lengths::packed(ones, ones);
  both_say("needs a batch of 1");
  in.pages = {too_long, 1};
  forward_says("page table is 3; expected 0 to 1");
  in.pages = {{ones, 1}, 1};
  forward_says("at least one for each of 2");
  in.pages = {ones, 1};
  backward_says("backward was given Pages");
}

TEST_F(Refusal, DropoutWithoutASeed) {
  options.dropout = {.rate = 0.1f};
  both_say("a rate but no seed");
  EXPECT_THAT([] { Dropout{.rate = 0.1f}.keeps(0, 0, 0, 0); }, is_refused("no seed"));
}

static_assert(!std::constructible_from<PerRow, bool> && !std::constructible_from<PerRow, double> &&
              std::constructible_from<PerRow, int>);

TEST_F(Refusal, AnUnsignedOffsetThatWouldReadAsNegative) {
  const std::array<std::uint64_t, 2> offsets{0, ~std::uint64_t{0}};
  options.positions = Positions::offset(offsets);
  both_say("is 18446744073709551615");
}

TEST_F(Refusal, OptionsOutOfRange) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    options.scale = bad;
    both_say("scale is");
    floats[1] = bad;
    options.alibi_slopes = {floats.data(), 4};
    both_say("ALiBi slope");
  }
  for (const float bad : {NAN, INFINITY, -1.0f}) {
    options.soft_cap = bad;
    both_say("soft_cap is");
  }
  for (const float bad : {NAN, 1.0f, -0.1f}) {
    options.dropout.rate = bad;
    both_say("dropout rate is");
  }
  options.positions = Positions::offset(0, INT64_MAX);
  both_say("key offset of Positions");
  blocks.kv = -1;
  both_say("block sizes are q 0 and kv -1");
  mask = Causal{} | Window{.left = -1};
  both_say("Window has left -1");
  mask = Chunked{};
  both_say("Chunked has size 0");
  mask = Prefix{-1};
  both_say("Prefix::length is -1");
  EXPECT_THAT([] { Window::causal(0); }, is_refused("0 keys"));
  EXPECT_THAT([] { ThreadPool(0); }, is_refused("0 threads"));
}

TEST_F(Refusal, UnequalLengthsWithoutPositions) {
  const Predicate any([](Index, Index, Index, Index) { return true; });
  for (const AnyMask& reader :
       std::vector<AnyMask>{Causal{}, Window{}, Chunked{2}, any, Prefix{1} | ~Causal{},
                            PerHead({Full{}, Full{}, Causal{}, Full{}})}) {
    options = {};
    mask = reader;
    both_say("6 queries and 8 keys");
  }
  options = {.alibi_slopes = {floats.data(), 4}};
  both_say("Positions::bottom_right()");
  EXPECT_TRUE(is_right(Prefix{3}, {}));
}

TEST_F(Refusal, OutputsThatBroadcastOrAlias) {
  result.out = {out.data(), result.out.shape(), {0, 8, 2, 1}};
  forward_says("may not broadcast");
  result.out = {q.data(), result.out.shape(), result.out.strides()};
  forward_says("out is written, but starts at the same address as q");
  result.out = {out.data(), result.out.shape(), {8, 8, 2, 1}};
  forward_says("may not broadcast or overlap itself");
  result.out = {q.data() + 8, result.out.shape(), result.out.strides()};
  forward_says("out is written, but overlaps q");
  result.lse = {out.data(), 48};
  forward_says("same address as lse");
  d.v = {d_k.data(), d.v.shape(), d.v.strides()};
  backward_says("Gradients::k is written, but starts at the same address as Gradients::v");
}

TEST_F(Refusal, SizesPastTheLimits) {
  in.q = reshaped(in.q, &Axes::dim, 8193);
  both_say("head size 8193; expected 1 to 8192");
  in.v = reshaped(in.v, &Axes::dim, 0);
  both_say("v has head size 0");
  in.k = reshaped(in.k, &Axes::seq, Index{1} << 31);
  both_say("expected at most 2147483647");
  in.q = {q.data(), {Index{1} << 40, 6, Index{1} << 40, 4}, {}};
  both_say("overflows 63 bits");
  in.q = {q.data(), in.q.shape(), {INT64_MIN, 1, 1, 1}};
  both_say("overflows 63 bits");
  EXPECT_THAT([&] { bshd(q.data(), 1, Index{1} << 40, Index{1} << 40, 1); },
              is_refused("overflows"));
}

TEST_F(Refusal, SlicesOutOfRange) {
  EXPECT_THAT([&] { in.q.slice_seq(4, 3); }, is_refused("slice_seq(4, 3)"));
  EXPECT_THAT([&] { in.q.slice_heads(-1, 1); }, is_refused("slice_heads"));
  EXPECT_THAT([&] { in.q.slice_dim(1, INT64_MAX); }, is_refused("slice_dim"));
}

TEST(EmptyCalls, AreValid) {
  for (const Sizes& sizes :
       {Sizes{.batch = 0}, Sizes{.queries = 0}, Sizes{.keys = 0}, Sizes{.heads = 0}}) {
    EXPECT_TRUE(Dense(sizes).is_right(Causal{}));
  }
  const View<float> vast(static_cast<float*>(nullptr), {Index{1} << 50, 0, 1, 1}, {});
  EXPECT_NO_THROW(forward({vast, vast, vast}, {vast}));
}

}  // namespace
}  // namespace flashway::test
