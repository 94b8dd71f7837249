// Ring attention against the single-process reference. CTest runs it on 1, 2, 3 and 4 ranks.
#include "flashway/mpi.h"

#include "flashway/reference.h"
#include "support/dense.h"
#include "support/random_problem.h"

namespace flashway::test {
namespace {

int world(int (*query)(MPI_Comm, int*)) {
  int value = 0;
  query(MPI_COMM_WORLD, &value);
  return value;
}
int rank() { return world(MPI_Comm_rank); }
int ranks() { return world(MPI_Comm_size); }

/// A whole problem, which every rank builds alike, and this rank's shard of it.
template <class T>
struct Sharded {
  Sharded(const Sizes& all, mpi::Layout layout)
      : sizes(all),
        sharding(all.keys, ranks(), layout),
        whole(all),
        local({all.batch, sharding.tokens(rank()), sharding.tokens(rank()), all.heads, all.kv_heads,
               all.dim, all.v_dim}) {
    for (const auto input : {&Dense<T>::q, &Dense<T>::k, &Dense<T>::v, &Dense<T>::d_out}) {
      scatter(whole.*input, local.*input, sizes.batch);
    }
  }

  /// Calls visit(local element, whole element) for tensors of [planes, tokens, any width].
  template <class E, class Visit>
  void pair_up(std::vector<E>& all, std::vector<E>& mine, Index planes, const Visit& visit) const {
    const Index tokens = sharding.tokens(rank());
    const Index width = std::ssize(all) / std::max<Index>(1, planes * sizes.keys);
    for (Index row = 0; row < planes * tokens; ++row) {
      const Index global = row / tokens * sizes.keys + sharding.global_index(rank(), row % tokens);
      for (Index i = 0; i < width; ++i)
        visit(mine.data()[row * width + i], all.data()[global * width + i]);
    }
  }

  template <class E>
  void scatter(std::vector<E>& all, std::vector<E>& mine, Index planes) const {
    pair_up(all, mine, planes, [](E& to, const E& from) { to = from; });
  }

  template <class E>
  void gather(std::vector<E>& all, std::vector<E>& mine, Index planes) const {
    std::ranges::fill(all, hwy::ConvertScalarTo<E>(0.0f));
    pair_up(all, mine, planes, [](const E& from, E& to) { to = from; });
    if (all.empty()) return;
    MPI_Allreduce(MPI_IN_PLACE, all.data(), static_cast<int>(all.size() * sizeof(E)), MPI_BYTE,
                  MPI_BOR, MPI_COMM_WORLD);
  }

  void run(const AnyMask& mask = {}, const Options& options = {}) {
    mpi::forward(MPI_COMM_WORLD, sharding, local.in, local.result, mask, options);
    mpi::backward(MPI_COMM_WORLD, sharding, local.in, local.result, local.d, mask, options);
  }

  testing::AssertionResult is_right(const AnyMask& mask = {}, const Options& options = {}) {
    run(mask, options);
    for (const auto output : {&Dense<T>::out, &Dense<T>::d_q, &Dense<T>::d_k, &Dense<T>::d_v}) {
      gather(whole.*output, local.*output, sizes.batch);
    }
    gather(whole.lse, local.lse, sizes.batch * sizes.heads);
    const auto output = reference::check_forward(whole.in, whole.result, mask, options);
    const auto gradients =
        reference::check_backward(whole.in, whole.result, whole.d, mask, options);
    return testing::AssertionResult(output.ok() && gradients.ok()) << '\n' << output << gradients;
  }

  Sizes sizes;
  mpi::Sharding sharding;
  Dense<T> whole;
  Dense<T> local;
};

template <class T>
void expect_a_random_mix_is_right(std::uint64_t seed) {
  Choices choices(seed);
  const auto length = choices.among<Index>({0, 1, 3, 7, 64, 101, 200, 233});
  Sharded<T> p({2, length, length, 4, choices.among<Index>({1, 2, 4}), 24, 17},
               choices.among({mpi::Layout::balanced, mpi::Layout::contiguous}));
  IntLists lists;
  const RandomMask mask = draw_mask(choices, {2, 2, 4, length, length}, lists);
  const std::vector<float> slopes{0.01f, 0.02f, 0.04f, 0.08f};
  const std::vector<float> sinks = normals(8, 5);
  std::vector<float> d_sinks = poisoned(8);
  std::vector<float> d_lse = normals(std::ssize(p.whole.lse), 6);
  std::vector<float> local_d_lse = p.local.lse;
  const int offsets[] = {4, -9};

  Options options;
  if (choices.one_in(2)) options.soft_cap = 4;
  if (choices.one_in(2)) options.alibi_slopes = slopes;
  if (choices.one_in(2)) options.dropout = {0.2f, seed};
  options.positions =
      choices.among({Positions(), Positions::offset(offsets, 2), Positions::bottom_right(7)});
  if (choices.one_in(2)) {
    p.whole.in.sinks = p.local.in.sinks = Sinks::per_head(sinks);
    p.whole.d.sinks = p.local.d.sinks = d_sinks;
  }
  if (choices.one_in(2)) {
    p.scatter(d_lse, local_d_lse, 8);
    p.whole.d.lse = d_lse;
    p.local.d.lse = local_d_lse;
  }
  const std::vector<float> table = normals(Index{4} * 41, 7);
  std::vector<float> d_table = poisoned(std::ssize(table));
  if (choices.one_in(2)) {
    p.whole.in.bias = p.local.in.bias = Bias::relative(bhqk(table.data(), 1, 4, 1, 41), 20);
    p.whole.d.bias = p.local.d.bias = bhqk(d_table.data(), 1, 4, 1, 41);
  }
  const ScoreFunction score(&wavy_score, &wavy_slope);
  if (choices.one_in(3)) options.score = &score;
  for (const auto gradient : {&Gradients<T>::q, &Gradients<T>::k, &Gradients<T>::v}) {
    if (choices.one_in(5)) p.whole.d.*gradient = p.local.d.*gradient = {};
  }
  EXPECT_TRUE(p.is_right(mask.mask, options)) << "seed " << seed << ": " << mask.name;
}

TEST(Ring, AScoreFunctionMayGiveAChunkNoWeight) {
  Sharded<float> p({1, 101, 101}, mpi::Layout::balanced);
  const ScoreFunction causal(
      [](float x, Index, Index, Index query, Index key) { return key <= query ? x : -INFINITY; },
      [](float, Index, Index, Index, Index) { return 1.0f; });
  p.run(Causal{});
  const std::vector<float> out = p.local.out, d_k = p.local.d_k;
  p.run(Full{}, {.score = &causal});
  EXPECT_THAT(p.local.out, testing::Pointwise(testing::FloatNear(1e-5f), out));
  EXPECT_THAT(p.local.d_k, testing::Pointwise(testing::FloatNear(1e-5f), d_k));
}

TEST(Ring, AScoreFunctionMayGiveARowNoWeight) {
  Sharded<float> p({1, 101, 101}, mpi::Layout::balanced);
  const ScoreFunction earlier(
      [](float x, Index, Index, Index query, Index key) { return key < query ? x : -INFINITY; },
      [](float, Index, Index, Index, Index) { return 1.0f; });
  EXPECT_TRUE(p.is_right(Full{}, {.score = &earlier}));
  EXPECT_THAT(std::span(p.whole.out).first(64), testing::Each(0));
  EXPECT_THAT(std::span(p.whole.d_q).first(128), testing::Each(0));
}

template <class T>
void expect_large_logits_as_accurate_as_in_one_process() {
  // The table adds the same large number to all logits, which a float lse cannot resolve.
  for (const float offset : {300.0f, -1e5f, 1e20f}) {
    Sharded<T> p({2, 101, 101}, mpi::Layout::balanced);
    for (Dense<T>* side : {&p.whole, &p.local}) {
      multiply(0, side->q);
      side->in.bias = Bias::relative(bhqk(&offset, 1, 1, 1, 1), 0);
    }
    ASSERT_TRUE(p.is_right(Causal{})) << offset;
    const double bound = std::same_as<T, float> ? 2e-6 : 6e-3;
    for (const auto gradient : {&Dense<T>::d_q, &Dense<T>::d_v}) {
      EXPECT_LT(p.whole.relative_error(gradient, Causal{}), bound) << offset;
    }
    const std::vector<T> in_ring = p.whole.out;
    forward(p.whole.in, p.whole.result, Causal{});
    EXPECT_LT(reference::compare(bshd(in_ring.data(), 2, 101, 4, 16), p.whole.result.out).error,
              4 * bound);
  }
}

TEST(Ring, ALargeLseCostsNoAccuracy) {
  expect_large_logits_as_accurate_as_in_one_process<float>();
  expect_large_logits_as_accurate_as_in_one_process<bf16>();
}

TEST(Ring, TheGradientOfAKeyWithAllTheWeightCancels) {
  Sharded<float> p({1, 101, 101}, mpi::Layout::balanced);
  ASSERT_TRUE(p.is_right(Full{}, {.scale = 1e6f}));
  EXPECT_THAT(p.whole.d_q, testing::Each(0));
}

TEST(Ring, EveryMixMatchesOneProcess) {
  for (std::uint64_t seed = 0; seed < 90; seed += 3) {
    expect_a_random_mix_is_right<float>(seed);
    expect_a_random_mix_is_right<bf16>(seed + 1);
    expect_a_random_mix_is_right<f16>(seed + 2);
  }
}

TEST(Ring, ShortChunksRoundAlikeInBothPasses) {
  Sharded<float> p(
      {.batch = 4, .queries = 16, .keys = 16, .heads = 2, .kv_heads = 2, .dim = 64, .v_dim = 64},
      mpi::Layout::balanced);
  for (Dense<float>* side : {&p.whole, &p.local}) {
    for (std::size_t i = 0; i < side->q.size(); ++i) side->q[i] = 4 * side->k[i];
  }
  EXPECT_TRUE(p.is_right({}, {.precision = Precision::bf16}));
  EXPECT_TRUE(p.is_right({}, {.precision = Precision::int16}));
}

TEST(Ring, TheRoundingOfTheOutputStaysOutOfDQ) {
  Sharded<bf16> p({.queries = 256, .keys = 256, .dim = 64, .v_dim = 64}, mpi::Layout::balanced);
  for (Dense<bf16>* side : {&p.whole, &p.local}) {
    add(2, side->k);
    add(8, side->v);
  }
  EXPECT_TRUE(p.is_right());
  EXPECT_LT(p.whole.relative_error(&Dense<bf16>::d_q), 0.04);

  std::vector<float> out(p.local.out.size());
  const Axes& shape = p.local.result.out.shape();
  const Outputs<float> exact{bshd(out.data(), 1, shape.seq, shape.heads, shape.dim), p.local.lse};
  mpi::forward(MPI_COMM_WORLD, p.sharding, p.local.in, exact);
  mpi::backward(MPI_COMM_WORLD, p.sharding, p.local.in, exact, p.local.d, Full{});
  p.gather(p.whole.d_q, p.local.d_q, 1);
  EXPECT_LT(p.whole.relative_error(&Dense<bf16>::d_q), 0.005);
}

TEST(Ring, AMessageThatOutlivesAnErrorKeepsItsMemory) {
  std::weak_ptr<std::vector<std::byte>> watched;
  {
    detail::Link link(MPI_COMM_WORLD);
    const auto memory = std::make_shared<std::vector<std::byte>>(1);
    watched = memory;
    link.start(detail::Link::keys, {std::make_shared<std::vector<std::byte>>(1), 1}, {memory, 1});
    link.finish(detail::Link::keys);
  }
  EXPECT_TRUE(watched.expired());
  {
    detail::Link link(MPI_COMM_WORLD);
    const auto memory = std::make_shared<std::vector<std::byte>>(1);
    watched = memory;
    link.start(detail::Link::keys, {std::make_shared<std::vector<std::byte>>(1), 1}, {memory, 1});
  }
  MPI_Barrier(MPI_COMM_WORLD);
  EXPECT_FALSE(watched.expired());
}

TEST(Ring, AnotherThreadNeedsMoreThanFunneled) {
  int level = 0;
  MPI_Query_thread(&level);
  if (level >= MPI_THREAD_SERIALIZED) GTEST_SKIP() << "this MPI gave more than was asked for";
  Sharded<float> p({}, mpi::Layout::balanced);
  const std::jthread other(
      [&] { EXPECT_THAT([&] { p.run(); }, is_refused("MPI_THREAD_SERIALIZED")); });
}

TEST(Ring, LongMessagesGoInPiecesWhileThreadsCompute) {
  const std::size_t usual = std::exchange(detail::longest_message, 5000);
  ThreadPool pool(2);
  EXPECT_TRUE(Sharded<float>({.queries = 2300, .keys = 2300, .heads = 1, .kv_heads = 1},
                             mpi::Layout::balanced)
                  .is_right(Causal{}, {.executor = &pool}));
  detail::longest_message = usual;
}

TEST(Sharding, DealsEveryTokenOnceAndBalancesCausalWork) {
  for (const Index length : {0, 5, 1000, 1003}) {
    const mpi::Sharding sharding(length, 4);
    std::vector<int> holders(detail::to_size(length));
    for (int holder = 0; holder < 4; ++holder) {
      Index pairs = 0;
      for (Index local = 0; local < sharding.tokens(holder); ++local) {
        ++holders[detail::to_size(sharding.global_index(holder, local))];
        pairs += sharding.global_index(holder, local) + 1;
      }
      // Each of a rank's two chunks may have a token more than the others.
      EXPECT_LE(std::abs(pairs - length * (length + 1) / 8), 2 * length);
    }
    EXPECT_THAT(holders, testing::Each(1));
  }
  EXPECT_EQ(mpi::Sharding(80, 4).chunks(1)[1].global, 60);
  EXPECT_THAT([] { mpi::Sharding(80, 4).global_index(0, 20); }, is_refused("no token 20"));
}

TEST(Ring, OneRanksBadArgumentIsRefusedOnAll) {
  const auto expect_refusal = [](const std::string& words, const auto& spoil) {
    Sharded<float> p({}, mpi::Layout::balanced);
    Options options;
    if (rank() == ranks() - 1) spoil(p, options);
    EXPECT_THAT([&] { p.run({}, options); }, is_refused(words));
    EXPECT_THAT(p.local.d_q, testing::Each(testing::IsNan()));
  };
  static const float bias = 0;
  static const int lengths[] = {1};
  expect_refusal("soft_cap is -1", [](auto&, Options& options) { options.soft_cap = -1; });
  expect_refusal("cannot be sharded",
                 [](auto& p, Options&) { p.local.in.bias = bhqk(&bias, 1, 1, 1, 1); });
  expect_refusal("cannot be sharded",
                 [](auto& p, Options&) { p.local.in.lengths = Lengths::padded(lengths, {}); });
  expect_refusal("expected the Sharding's", [](auto& p, Options&) { p.sharding = {500, ranks()}; });
  expect_refusal("the communicator's", [](auto& p, Options&) { p.sharding = {70, 9}; });
  expect_refusal("Gradients::out", [](auto& p, Options&) { p.local.d.out = {}; });
  if (ranks() == 1) return;
  expect_refusal("differ in the dropout",
                 [](auto&, Options& options) { options.dropout = {0.5f, 1}; });
  expect_refusal("precision", [](auto&, Options& options) { options.precision = Precision::bf16; });
  expect_refusal("gradients asked for", [](auto& p, Options&) { p.local.d.k = {}; });
}

TEST(Ring, AMasksExceptionOnOneRankEndsTheCallOnAll) {
  Sharded<float> p({}, mpi::Layout::contiguous);
  const Predicate mask([](Index /*batch*/, Index /*head*/, Index query, Index key) {
    return query == 0 && key == 69 ? throw std::domain_error("from the mask") : true;
  });
  EXPECT_THAT([&] { p.run(mask); },
              testing::ThrowsMessage<std::logic_error>(testing::HasSubstr("from the mask")));
  EXPECT_THAT(p.local.out, testing::Each(testing::IsNan()));
  EXPECT_TRUE(p.is_right(Causal{}));
}

}  // namespace
}  // namespace flashway::test

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  testing::InitGoogleTest(&argc, argv);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
