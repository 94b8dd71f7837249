// Prefill, decode, pages, merge and the KV cache, against one prefill in the reference.
#include "flashway/kv_cache.h"
#include "flashway/reference.h"
#include "support/dense.h"

namespace flashway::test {
namespace {

using detail::to_size;

/// A float sequence whose K and V are exact in bf16, and the reference's output for all of it.
struct Conversation : Dense<float> {
  static constexpr Index length = 600;

  explicit Conversation(const AnyMask& mask, const Options& options = {})
      : Dense(
            {.queries = length, .keys = length, .heads = 8, .kv_heads = 2, .dim = 32, .v_dim = 48}),
        want(out) {
    for (auto* values : {&k, &v}) {
      for (float& value : *values) value = hwy::F32FromBF16(hwy::BF16FromF32(value));
    }
    in.sinks = Sinks::per_head(sinks);
    reference::forward(in, {bshd(want.data(), 1, length, 8, 48)}, mask, options);
  }

  double error() const {
    return reference::compare(result.out, bshd(want.data(), 1, length, 8, 48)).error;
  }

  std::vector<float> sinks = normals(8, 9);
  std::vector<float> want;
};

TEST(Serving, AnyChunkingAgreesWithOnePrefill) {
  const std::vector<float> slopes{0.01f, 0.02f, 0.03f, 0.04f, 0.05f, 0.06f, 0.07f, 0.08f};
  for (const Index window : {0, 1, 37}) {
    Options options{.soft_cap = 9, .alibi_slopes = slopes, .dropout = {0.1f, 2}};
    Conversation c(window > 0 ? Window::causal(window) : Window{.right = 0}, options);
    for (const Index chunk : {600, 128, 50, 4, 1}) {
      std::ranges::fill(c.out, NAN);
      KVCache<bf16> cache({.kv_heads = 2, .dim = 32, .v_dim = 48, .window = window});
      for (Index first = 0; first < Conversation::length; first += chunk) {
        const Index count = std::min(chunk, Conversation::length - first);
        // A rejected guess, as in speculative decoding.
        cache.append(c.in.k.slice_seq(0, 3), c.in.v.slice_seq(7, 3));
        cache.roll_back(3);
        cache.append(c.in.k.slice_seq(first, count), c.in.v.slice_seq(first, count));
        Inputs<float, bf16> in = cache.inputs(c.in.q.slice_seq(first, count));
        in.sinks = c.in.sinks;
        options.positions = cache.positions();
        forward(in, {c.result.out.slice_seq(first, count)}, cache.mask(), options);
      }
      EXPECT_LT(c.error(), 5e-6) << "window " << window << ", chunks of " << chunk;
      EXPECT_EQ(cache.length(), Conversation::length);
      if (window > 0) {
        EXPECT_LE(cache.capacity(), 6 * window + 4 * chunk + 12 + 4 * cache.roll_back_depth);
      }
    }
  }
}

TEST(Serving, PagesAgreeWithOnePrefill) {
  Conversation c(Causal{});
  for (const Index page_size : {1, 16, 77}) {
    for (const Index chunk : {200, 1}) {
      std::ranges::fill(c.out, NAN);
      const Index pages = Conversation::length / page_size + 2;
      std::vector<f16> k = poisoned<f16>(pages * page_size * 2 * 32);
      std::vector<f16> v = poisoned<f16>(pages * page_size * 2 * 48);
      const auto k_pages = bshd(k.data(), pages, page_size, 2, 32);
      const auto v_pages = bshd(v.data(), pages, page_size, 2, 48);
      std::vector<int> table(to_size(pages), -1);
      for (Index used[] = {0}; used[0] < Conversation::length;) {
        for (const Index end = used[0] + chunk; used[0] < end; ++used[0]) {
          const Index page = pages - 1 - used[0] / page_size;
          table[to_size(used[0] / page_size)] = static_cast<int>(page);
          for (const auto& [from, to] : {std::pair{c.in.k, k_pages}, {c.in.v, v_pages}}) {
            for (Index i = 0; i < 2 * to.shape().dim; ++i) {
              detail::store_float(from.address(0, used[0], 0)[i],
                                  to.address(page, used[0] % page_size, 0) + i);
            }
          }
        }
        forward<float, f16>({.q = c.in.q.slice_seq(used[0] - chunk, chunk),
                             .k = k_pages,
                             .v = v_pages,
                             .sinks = c.in.sinks,
                             .lengths = Lengths::padded({}, used),
                             .pages = {table, std::ssize(table)}},
                            {c.result.out.slice_seq(used[0] - chunk, chunk)}, Causal{},
                            {.positions = Positions::bottom_right()});
      }
      EXPECT_LT(c.error(), 5e-6) << "pages of " << page_size << ", chunks of " << chunk;
    }
  }
}

TEST(Serving, OnePackedCallMixesPrefillAndDecodeOverSharedPages) {
  Conversation c(Causal{});
  // Three requests with the same text, and so the same pages: two decode, and one prefills.
  const int q_starts[] = {0, 1, 100, 101};
  const int kv_starts[] = {0, 500, 1099, 1699};
  std::vector<int> table(90);
  for (std::size_t i = 0; i < table.size(); ++i) table[i] = static_cast<int>(i % 30);
  c.out = c.want;
  const View<float> out = c.result.out.slice_seq(499, 101);
  std::fill_n(out.data(), 101 * 8 * 48, NAN);
  forward({.q = c.in.q.slice_seq(499, 101),
           .k = bshd(c.k.data(), 30, 20, 2, 32),
           .v = bshd(c.v.data(), 30, 20, 2, 48),
           .sinks = c.in.sinks,
           .lengths = Lengths::packed(q_starts, kv_starts),
           .pages = {table, 30}},
          {out}, Causal{}, {.positions = Positions::bottom_right()});
  EXPECT_LT(c.error(), 5e-6);
}

/// With q = 0, each sequence's output is the mean of the values that it sees.
std::vector<float> means_over_pages(const std::vector<float>& pool, Index page_size, Pages pages,
                                    const std::vector<int>& lengths, const AnyMask& mask = {}) {
  const std::vector<float> q(lengths.size());
  std::vector<float> out = poisoned(std::ssize(q));
  const auto values = bshd(pool.data(), std::ssize(pool) / page_size, page_size, 1, 1);
  forward({.q = bshd(q.data(), std::ssize(q), 1, 1, 1),
           .k = values,
           .v = values,
           .lengths = Lengths::padded({}, lengths),
           .pages = pages},
          {bshd(out.data(), std::ssize(q), 1, 1, 1)}, mask,
          {.positions = Positions::bottom_right()});
  return out;
}

TEST(Serving, ATableMayHaveSpareRows) {
  const std::vector<float> pool{1, 2, 3, 4, 5, 6, 7, 8};
  const int table[] = {0, 1, 2, 3, 0, 0, 0, 0};
  EXPECT_THAT(means_over_pages(pool, 2, {table, 2}, {4, 4}), testing::ElementsAre(2.5f, 6.5f));
  EXPECT_THAT([&] { means_over_pages(pool, 2, {table}, {4, 4}); }, is_refused("no per_row"));
  for (const Index per_row : {-1, 0, 3, 8}) {
    EXPECT_THAT([&] { means_over_pages(pool, 2, {table, per_row}, {4, 4}); },
                is_refused("Pages::per_row"));
  }
}

TEST(Serving, ATableWithoutColumnsHasNoKeys) {
  const std::vector<float> pool{1, 2, 3, 4};
  const std::vector<int> table;
  EXPECT_THAT(means_over_pages(pool, 2, {table, 0}, {0, 0}), testing::ElementsAre(0, 0));
  EXPECT_THAT([&] { means_over_pages(pool, 2, {table, 0}, {0, 1}); }, is_refused("within 0 to 0"));
  EXPECT_THAT([&] { means_over_pages(pool, 2, {table}, {2, 2}); }, is_refused("no per_row"));
}

TEST(Serving, ARowsBitsDoNotDependOnTheFormOfItsBatchsDenseMask) {
  for (const Index queries : {1, 3}) {
    Dense p({.batch = 2, .queries = queries, .keys = 2000, .heads = 1, .kv_heads = 1});
    std::vector<std::uint8_t> visible(detail::to_size(2 * queries * 2000), 1);
    const auto view = bhqk(visible.data(), 2, 1, queries, 2000);
    for (Index padding = 7; padding < 1000; padding += 37) {
      for (Index row = 0; row < queries; ++row) std::fill_n(view.address(0, 0, row, 0), padding, 0);
      const auto with = [&](const DenseMask& mask) {
        forward(p.in, p.result, mask, {}, BlockSizes{.kv = 24});
        return p.out;
      };
      EXPECT_TRUE(
          same_bits(with(DenseMask(view, RequireSegments{})), with(DenseMask(view, KeepDense{}))))
          << padding;
    }
  }
}

TEST(Serving, PagesThatTheMaskHidesMayBeFreed) {
  const std::vector<float> pool{13, 14, NAN, NAN, 9, 10, 11, 12};
  const int table[] = {-1, 77, 1, 0};
  const Predicate last_five([](Index, Index, Index query, Index key) { return key > query - 5; });
  for (const AnyMask& mask : {AnyMask(Window::causal(5)), AnyMask(last_five)}) {
    EXPECT_THAT(means_over_pages(pool, 4, {table, 4}, {14}, mask), testing::ElementsAre(12));
  }
  EXPECT_THAT([&] { means_over_pages(pool, 4, {table, 4}, {14}, Window::causal(7)); },
              is_refused("entry 1 of row 0 of the page table is 77"));
}

TEST(Serving, APagedBatchMayBeEmpty) {
  Dense p({.batch = 3, .queries = 2, .keys = 16});
  const std::vector<int> table;
  p.in.pages = {table, 0};
  const View<const float> q = p.in.q;
  p.in.q = q.slice_batch(0, 0);
  EXPECT_NO_THROW(forward(p.in, {p.result.out.slice_batch(0, 0)}));

  const int starts[] = {0};
  p.in.q = q.slice_batch(0, 1);
  p.in.lengths = Lengths::packed(starts, starts);
  p.out.resize(p.out.size() / 3);
  forward(p.in, {p.result.out.slice_batch(0, 1)});
  EXPECT_THAT(p.out, testing::Each(0.0f));
}

TEST(Serving, LatentAttentionReadsVFromK) {
  for (const Index heads : {16, 128}) {
    Dense<bf16> p(
        {.queries = 1, .keys = 600, .heads = heads, .kv_heads = 1, .dim = 576, .v_dim = 512});
    p.in.v = p.in.k.slice_dim(0, 512);
    const Options options{.scale = 1 / std::sqrt(192.0f)};
    forward(p.in, p.result, Full{}, options);
    const auto report = reference::check_forward(p.in, p.result, Full{}, options);
    EXPECT_TRUE(report.ok()) << report;
  }
}

TEST(Merge, JoinsResultsWhereEitherSideSawNoKey) {
  // Rows 0 to 4 see no key, the next only the first part's, and the last only the second's.
  const Window window = Window::causal(20);
  const Sizes sizes{.batch = 2, .queries = 90};
  Dense total(sizes);
  Dense part(sizes);
  const auto attend = [&](const Dense<float>& p, Index first, Index count) {
    forward({p.in.q, p.in.k.slice_seq(first, count), p.in.v.slice_seq(first, count)}, p.result,
            window, {.positions = Positions::offset(-5, first)});
  };
  attend(total, 0, 30);
  attend(part, 30, 40);
  std::fill_n(part.out.begin(), 20 * 4 * 16, NAN);  // Rows that saw no key may hold anything.
  merge(total.result, part.result);
  const auto report = reference::check_forward(total.in, total.result, window,
                                               {.positions = Positions::offset(-5)});
  EXPECT_TRUE(report.ok()) << report;

  EXPECT_THAT([&] { merge(total.result, {part.result.out}); },
              is_refused("second lse has 0 values"));
  EXPECT_THAT([&] { merge(total.result, total.result); }, is_refused("same address"));
  EXPECT_THAT([&] { merge(total.result, Dense().result); }, is_refused("second out has shape"));
}

TEST(KVCache, RowsMayHaveTheirOwnLengths) {
  Dense p({.batch = 2, .queries = 9, .keys = 9});
  KVCache<float> cache({.batch = 2, .kv_heads = 2, .dim = 32, .v_dim = 16, .window = 4});
  const int counts[] = {9, 5};
  cache.append(p.in.k, p.in.v, counts);
  forward(cache.inputs(p.in.q), p.result, cache.mask(), {.positions = cache.positions()});
  p.in.lengths = Lengths::padded(counts, counts);
  EXPECT_TRUE(reference::check_forward(p.in, p.result, Window::causal(4)).ok());
  cache.roll_back(2);
  EXPECT_EQ(cache.length(0), 7);
  EXPECT_EQ(cache.length(1), 3);
  cache.clear();
  EXPECT_EQ(cache.length(0), 0);
}

TEST(KVCache, ClearAlsoForgetsTheKeysThatAWindowLetGo) {
  Dense p({.queries = 9, .keys = 9});
  KVCache<float> cache({.kv_heads = 2, .dim = 32, .v_dim = 16, .window = 4});
  for (int turn = 0; turn < 50; ++turn) cache.append(p.in.k, p.in.v);
  ASSERT_LT(cache.capacity(), cache.length());
  cache.clear();
  EXPECT_EQ(cache.length(), 0);
  cache.append(p.in.k, p.in.v);
  forward(cache.inputs(p.in.q), p.result, cache.mask(), {.positions = cache.positions()});
  EXPECT_TRUE(reference::check_forward(p.in, p.result, Window::causal(4)).ok());
}

TEST(KVCache, RefusesQueriesWhoseKeysAreGone) {
  const Dense p({.queries = 400, .keys = 400});
  KVCache<float> cache({.kv_heads = 2, .dim = 32, .v_dim = 16, .window = 4});
  for (const Index first : {0, 200}) {
    cache.append(p.in.k.slice_seq(first, 200), p.in.v.slice_seq(first, 200));
  }
  EXPECT_THAT([&] { cache.inputs(p.in.q.slice_seq(135, 265)); },
              is_refused("expected at most 264"));
  EXPECT_EQ(cache.inputs(p.in.q.slice_seq(136, 264)).q.shape().seq, 264);
}

TEST(KVCache, TheStatedDepthCanAlwaysBeRolledBack) {
  const float zero = 0;
  for (const auto& [drafted, rejected] : {std::pair<Index, Index>{5, 3}, {65, 64}}) {
    KVCache<float> cache({.kv_heads = 1, .dim = 1, .window = 128});
    for (int round = 0; round < 1000; ++round) {
      for (Index draft = 0; draft < drafted; ++draft) {
        const auto position = static_cast<float>(cache.length());
        cache.append(bshd(&zero, 1, 1, 1, 1), bshd(&position, 1, 1, 1, 1));
      }
      cache.roll_back(rejected);
      const auto next = static_cast<float>(cache.length());
      cache.append(bshd(&zero, 1, 1, 1, 1), bshd(&next, 1, 1, 1, 1));
      float mean = NAN;
      forward(cache.inputs(bshd(&zero, 1, 1, 1, 1)), {bshd(&mean, 1, 1, 1, 1)}, cache.mask(),
              {.positions = cache.positions()});
      ASSERT_FLOAT_EQ(mean, (next + std::max(0.0f, next - 127)) / 2);
    }
  }
}

TEST(KVCache, AWindowGivesBackALongPromptsMemory) {
  const Dense p({.queries = 1, .keys = 5000});
  KVCache<f16> cache({.kv_heads = 2, .dim = 32, .v_dim = 16, .window = 8});
  cache.append(p.in.k, p.in.v);
  cache.append(p.in.k.slice_seq(0, 1), p.in.v.slice_seq(0, 1));
  EXPECT_LE(cache.capacity(), 2 * (8 + cache.roll_back_depth));
  EXPECT_THAT([&] { cache.roll_back(66); },
              is_refused("cannot roll back 66 tokens; expected at most 65"));
  EXPECT_THAT([&] { cache.append(p.in.k, p.in.k); }, is_refused("appended v has shape"));
  EXPECT_EQ(cache.length(), 5001);
  EXPECT_THAT([] { KVCache<float>({.kv_heads = 1}); }, is_refused("head size 0"));
}

}  // namespace
}  // namespace flashway::test
