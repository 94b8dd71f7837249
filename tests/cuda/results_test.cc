// The results of calls: random mixes, and the rows and tokens that cuDNN says nothing about.
#include "gpu_problem.h"
#include "support/choices.h"
#include "support/random_problem.h"

namespace flashway::test {
namespace {

using Results = OnEachGpu;
INSTANTIATE_TEST_SUITE_P(On, Results, testing::Values(80, 90, 100, 0), name_of_gpu);

/// Draws a call, and keeps the lists that it borrows.
template <class T>
class RandomCall {
 public:
  explicit RandomCall(Choices& choices) : choices_(choices), sizes_(draw_sizes()), p(sizes_) {
    is_paged = sizes_.keys % 16 == 0 && choices.one_in(2);
    if (is_paged) p.add_pages(choices.among<Index>({4, 16}));
    if (!is_paged && choices.one_in(4)) lay_out_by_heads();
    draw_lengths();
    draw_mask();
    if (choices.one_in(4)) draw_bias();
    if (choices.one_in(4)) p.add_sinks(choices.between(1, 2), choices.one_in(2));
    if (choices.one_in(4)) p.options.scale = 0.11f;
    if (choices.one_in(6) && p.options.bias_order == BiasOrder::after_cap)
      p.options.soft_cap = 1.5f;
    if (choices.one_in(3)) p.values = cuda::Values::finite;
    for (View<T>* gradient : {&p.d.q, &p.d.k, &p.d.v}) {
      if (choices.one_in(6)) *gradient = {};
    }
    if (is_paged && choices.one_in(2)) p.result.lse = {};
  }

 private:
  Sizes draw_sizes() {
    const Index keys = choices_.one_in(3) ? 16 * choices_.between(1, 10) : choices_.between(2, 150);
    const Index kv_heads = choices_.between(1, 2);
    const auto dim = choices_.among<Index>({8, 12, 16, 40});
    return {.batch = choices_.between(1, 3),
            .queries = choices_.one_in(2) ? keys : choices_.among<Index>({1, 5, 70}),
            .keys = keys,
            .heads = kv_heads * choices_.between(1, 2),
            .kv_heads = kv_heads,
            .dim = dim,
            .v_dim = choices_.one_in(2) ? dim : choices_.among<Index>({5, 24})};
  }

  void lay_out_by_heads() {
    const auto turn = [](auto& view) {
      const Axes shape = view.shape();
      view = bhsd(view.data(), shape.batch, shape.heads, shape.seq, shape.dim);
    };
    turn(p.in.q), turn(p.in.k), turn(p.in.v), turn(p.result.out), turn(p.d.out), turn(p.d.k);
  }

  Ints list(Index count, Index lowest, Index highest, bool rises = false) {
    std::vector<Index>& values = lists_.emplace_back(detail::to_size(count));
    for (Index& value : values) value = choices_.between(lowest, highest);
    if (rises) std::ranges::sort(values);
    return values;
  }

  void draw_lengths() {
    const Index batch = sizes_.batch, queries = sizes_.queries, keys = sizes_.keys;
    Index sequences = batch;
    switch (choices_.between(0, 4)) {
      case 0:
        p.in.lengths = Lengths::padded(choices_.one_in(2) ? list(batch, 0, queries) : Ints(),
                                       list(batch, 0, keys));
        break;
      case 1:
        p.in.lengths =
            Lengths::ranges(list(batch, 0, queries / 2), list(batch, queries / 2, queries),
                            list(batch, 0, keys / 2), {});
        break;
      case 2:
        if (batch > 1 || is_paged) break;
        sequences = choices_.between(1, 5);
        p.in.lengths = Lengths::packed(list(sequences + 1, 0, queries, true),
                                       list(sequences + 1, 0, keys, true));
        break;
      default:
        break;
    }
    p.options.positions =
        choices_.among({Positions::top_left(), Positions::bottom_right(),
                        Positions::bottom_right(7), Positions::offset(choices_.between(-20, 60)),
                        Positions::offset(list(sequences, -5, 40), 3)});
  }

  void draw_mask() {
    p.mask = choices_.among<AnyMask>(
        {Full{}, Causal{}, Causal{}, Window::causal(choices_.between(1, 40)),
         Window{choices_.between(0, 30), choices_.between(0, 9)}, Window{.left = 11}});
    if (choices_.one_in(3)) {
      const bool in_runs = !choices_.one_in(4);
      const Ints q_ids = list(sizes_.batch * sizes_.queries, -1, 2 * sizes_.batch, in_runs);
      const bool are_shared = sizes_.queries == sizes_.keys && !choices_.one_in(4);
      p.mask = p.mask & Segments{q_ids, are_shared ? q_ids : list(sizes_.keys, -1, 3, in_runs)};
    } else if (choices_.one_in(6)) {
      p.mask = p.mask & Predicate([](Index sequence, Index head, Index query, Index key) {
                 return (query + head) % 7 != 0 && (sequence + query + key) % 3 != 0;
               });
    }
  }

  void draw_bias() {
    const auto all_or_one = [&](Index size) { return choices_.one_in(3) ? 1 : size; };
    const PairAxes shape{all_or_one(sizes_.batch), all_or_one(sizes_.heads),
                         all_or_one(sizes_.queries), choices_.one_in(8) ? 1 : sizes_.keys};
    p.add_bias(shape);
    for (float& value : p.bias) {
      if (choices_.one_in(5)) value = -INFINITY;
    }
    if (choices_.one_in(4)) p.options.bias_order = BiasOrder::before_scale;
    if (choices_.one_in(3)) p.d.bias = {};
    if (choices_.one_in(3)) {
      for (const float value : p.bias) p.narrow_bias.push_back(hwy::ConvertScalarTo<T>(value));
      p.in.bias = bhqk(p.narrow_bias.data(), shape.batch, shape.heads, shape.queries, shape.keys);
    } else if (choices_.one_in(4)) {
      factors_ = {0.5f, 1, 2, 3};
      p.in.bias = Bias::additive_mask(
          bhqk(p.bias.data(), shape.batch, shape.heads, shape.queries, shape.keys),
          {factors_.data(), sizes_.heads});
      p.d.bias = {};
    }
  }

  Choices& choices_;
  Sizes sizes_;
  std::list<std::vector<Index>> lists_;
  std::vector<float> factors_;

 public:
  GpuProblem<T> p;
  bool is_paged = false;
};

/// Returns whether cuDNN took the call.
template <class T>
bool expect_right_or_refused(std::uint64_t seed) {
  Choices choices(seed);
  RandomCall<T> call(choices);
  try {
    EXPECT_TRUE(call.p.is_right_on_gpu(!call.is_paged)) << "seed " << seed;
    return true;
  } catch (const Error& refusal) {
    // As the manual's table has it.
    EXPECT_THAT(refusal.what(),
                testing::ContainsRegex("refuses backward with .*(a soft cap|one query)"))
        << "seed " << seed;
    return false;
  }
}

TEST_P(Results, EveryMixMatchesTheReference) {
  // A GPU compiles kernels for each mix, so --gtest_random_seed shares them out among processes.
  const std::uint64_t first = std::uint64_t{1000000} * static_cast<unsigned>(GetParam()) +
                              case_count() * static_cast<unsigned>(GTEST_FLAG_GET(random_seed));
  std::uint64_t served = 0;
  for (std::uint64_t seed = first; seed < first + case_count(); ++seed) {
    if (seed % 2 == 0 ? expect_right_or_refused<bf16>(seed) : expect_right_or_refused<f16>(seed))
      ++served;
  }
  EXPECT_GT(served, case_count() * 2 / 3);
}

template <class T>
void poison(const View<const T>& tensor, Index batch, detail::Range tokens, float value = NAN) {
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    for (Index head = 0; head < tensor.shape().heads; ++head) {
      for (Index channel = 0; channel < tensor.shape().dim; ++channel)
        detail::store_float(value, const_cast<T*>(tensor.address(batch, token, head, channel)));
    }
  }
}

TEST_P(Results, ARowWithoutKeysIsZero) {
  GpuProblem<bf16> p({.batch = 2, .queries = 70, .keys = 30});
  p.mask = Causal{};
  p.options.positions = Positions::bottom_right();
  for (const cuda::Values values : {cuda::Values::any, cuda::Values::finite}) {
    p.values = values;
    p.run_on_gpu();
    EXPECT_EQ(p.lse[39], -INFINITY);
    EXPECT_EQ(floats_of(p.out)[0], 0);
    EXPECT_EQ(floats_of(p.d_q)[0], 0);
    EXPECT_TRUE(p.is_right_on_gpu());
  }
  p.add_bias({1, 1, 70, 30});
  std::fill_n(p.bias.begin() + std::ptrdiff_t{60} * 30, 30, -1e30f);
  EXPECT_TRUE(p.is_right_on_gpu());
  p.add_sinks(1);
  EXPECT_TRUE(p.is_right_on_gpu());
}

TEST_P(Results, ACallWithoutPairsWritesZeros) {
  for (const Sizes sizes : {Sizes{.keys = 0}, Sizes{.queries = 0}, Sizes{.batch = 0}}) {
    GpuProblem<bf16> p(sizes);
    p.add_sinks(1);
    EXPECT_TRUE(p.is_right_on_gpu());
  }
}

TEST_P(Results, PaddingMayHoldAnything) {
  for (const float garbage : {NAN, INFINITY, 3e38f}) {
    GpuProblem<bf16> p({.batch = 2});
    p.q_list = {33, 70};
    p.in.lengths = Lengths::padded(p.q_list, p.q_list);
    for (const auto& tensor : {p.in.q, p.in.k, p.in.v, p.d.out})
      poison(tensor, 0, {33, 70}, garbage);
    EXPECT_TRUE(p.is_right_on_gpu()) << garbage;
    p.add_bias({2, 1, 1, 70});
    std::fill(p.bias.begin() + 33, p.bias.begin() + 70, garbage);
    EXPECT_TRUE(p.is_right_on_gpu()) << garbage;
  }
}

TEST_P(Results, TheUnusedSlotsAndEntriesOfPagesMayHoldAnything) {
  GpuProblem<f16> p({.queries = 1, .keys = 96});
  p.add_pages(16);
  p.kv_list = {70};
  p.in.lengths = Lengths::padded({}, p.kv_list);
  p.mask = Window::causal(30);
  p.options.positions = Positions::bottom_right();
  p.table.front() = p.table.back() = -7;
  p.values = cuda::Values::finite;
  EXPECT_TRUE(p.is_right_on_gpu(false));
  poison(p.in.v, p.table[4], {6, 16});
  p.values = cuda::Values::any;
  EXPECT_TRUE(p.is_right_on_gpu(false));
}

TEST_P(Results, ANanReachesOnlyWhatDependsOnIt) {
  for (const int place : {0, 1, 2, 3, 4}) {
    GpuProblem<bf16> p;
    for (Index token = 0; token < 70; ++token) p.q_list.push_back(token / 40);
    p.mask = Window::causal(9) & Segments{p.q_list, p.q_list};
    if (place == 4) {
      p.add_bias({1, 4, 70, 70});
      p.bias[20 * 70 + 18] = p.bias[30 * 70 + 35] = NAN;  // The second is hidden.
    } else {
      poison(std::array{p.in.q, p.in.k, p.in.v, p.d.out}[detail::to_size(place)], 0, {20, 21});
    }
    p.run_on_gpu();
    const auto got = p.results();
    reference::forward(p.in, p.result, p.mask);
    reference::backward(p.in, p.result, p.d, p.mask);
    auto want = p.results();
    // A value's NaN spoils its queries' whole rows, so also their weights.
    if (place == 2) want.erase("lse"), want.erase("dV");
    for (const auto& [name, numbers] : want)
      EXPECT_TRUE(is_near(name.c_str(), got.at(name), numbers, p.tolerance)) << place;
    EXPECT_TRUE(std::isnan(got.at("dQ")[std::size_t{20} * 4 * 32]));
    EXPECT_TRUE(std::isfinite(got.at("dV")[std::size_t{29} * 2 * 16]));
  }
}

TEST_P(Results, ListsMayBeInDeviceMemory) {
  GpuProblem<bf16> p({.batch = 2});
  for (Index token = 0; token < 70; ++token) p.q_list.push_back(token / 25);
  p.kv_list = {60, 45};
  p.mask = Causal{} & Segments{p.q_list, p.q_list};
  p.in.lengths = Lengths::padded(p.kv_list, p.kv_list);
  reference::forward(p.in, p.result, p.mask);
  const std::vector<float> want = floats_of(p.out);

  Mirror mirror;
  const Ints ids(mirror.add(p.q_list), 70), lengths(mirror.add(p.kv_list), 2);
  std::ranges::fill(p.q_list, -1);
  p.mask = Causal{} & Segments{ids, ids};
  p.in.lengths = Lengths::padded(lengths, lengths);
  p.poison_results();
  p.run_on_gpu();
  EXPECT_TRUE(is_near("out", floats_of(p.out), want, p.tolerance));

  p.mask = p.mask & Chunked{8};
  EXPECT_THAT([&] { p.run_on_gpu(); }, is_refused("the segment ids are on the GPU"));
}

}  // namespace
}  // namespace flashway::test
