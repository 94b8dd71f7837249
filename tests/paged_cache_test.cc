// PagedCache: random sequences of its operations against a plain model, and what it promises.
#include "flashway/paged_cache.h"

#include <map>
#include <numeric>
#include <set>

#include "flashway/reference.h"
#include "support/dense.h"
#include "support/random_mask.h"
#include "support/random_problem.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

using detail::to_size;
using Floats = std::vector<float>;

FLASHWAY_SUITE_ON_EACH_TARGET(Paged);

constexpr std::array cache_types{CacheType::f32, CacheType::bf16, CacheType::f16, CacheType::int8,
                                 CacheType::int4};

/// A sequence of one side's tokens, [tokens, heads, dim].
struct Side {
  Index heads, dim;
  Floats values{};

  Index tokens() const { return std::ssize(values) / (heads * dim); }
  View<float> view() { return bshd(values.data(), 1, tokens(), heads, dim); }
  float* token(Index number) { return values.data() + number * heads * dim; }
  void resize(Index count) { values.resize(to_size(count * heads * dim)); }
};

/// With a mean, and an outlier channel.
Side realistic(Choices& choices, Index tokens, Index heads, Index dim, float size = 1) {
  Side side{heads, dim};
  side.resize(tokens);
  for (std::size_t i = 0; i < side.values.size(); ++i) {
    side.values[i] = size * (choices.normal() + (i % to_size(dim) == 1 ? 4.0f : 0.3f));
  }
  return side;
}

double error_of(const Floats& got, const Floats& want) {
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < want.size(); ++i) {
    error += std::pow(double{got[i]} - want[i], 2);
    norm += std::pow(double{want[i]}, 2);
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

std::array<Side, 2> stored(const PagedCache& cache, Index id, Index from = 0) {
  const PagedCacheConfig& config = cache.config();
  std::array sides{Side{config.kv_heads, config.dim}, Side{config.kv_heads, config.v_dim}};
  for (Side& side : sides) side.resize(cache.length(id) - from);
  cache.read(id, from, sides[0].view(), sides[1].view());
  return sides;
}

/// Keeps each sequence whole, as floats, with a name for each page to tell which are shared.
class CacheModel {
 public:
  explicit CacheModel(Choices& choices)
      : choices_(choices),
        config_{.kv_heads = choices.between(1, 3),
                .dim = choices.among<Index>({1, 7, 16, 40, 64, 80}),
                .v_dim = choices.among<Index>({3, 16, 48, 64, 100}),
                .keys = cache_types[to_size(choices.between(0, 4))],
                .values = cache_types[to_size(choices.between(0, 4))],
                .max_tokens = 64 * choices.among<Index>({4, 12, 60}),
                .window = choices.among<Index>({0, 0, 1, 30, 100}),
                .roll_back_depth = choices.among<Index>({0, 9, 64})},
        cache_(config_) {}

  void step() {
    if (sequences_.empty() || choices_.one_in(12)) {
      sequences_.emplace(cache_.add_sequence(), Held{{Side{config_.kv_heads, config_.dim},
                                                      Side{config_.kv_heads, config_.v_dim}}});
    }
    const Index id =
        std::next(sequences_.begin(), choices_.between(0, std::ssize(sequences_) - 1))->first;
    switch (choices_.between(0, 9)) {
      case 0:
        sequences_.emplace(cache_.fork(id), sequences_.at(id));
        break;
      case 1:
        release(id);
        break;
      case 2:
        roll_back(id);
        break;
      case 3:
        keep(id);
        break;
      case 4:
        attend<float>();
        break;
      case 5:
        choices_.one_in(3) ? attend<f16>() : attend<bf16>();
        break;
      default:
        append();
    }
    check_contents();
  }

  void release_all() {
    while (!sequences_.empty()) release(sequences_.begin()->first);
    EXPECT_EQ(cache_.bytes_used(), 0);
    EXPECT_EQ(cache_.free_tokens(), config_.max_tokens);
  }

 private:
  struct Held {
    std::array<Side, 2> sides;
    std::map<Index, int> pages{};

    Index length() const { return sides[0].tokens(); }
  };
  using Sequences = std::map<Index, Held>;

  static Index pages_held(const Sequences& sequences) {
    std::set<int> names;
    for (const auto& [id, held] : sequences) {
      for (const auto& [number, name] : held.pages) names.insert(name);
    }
    return std::ssize(names);
  }

  /// A page that is written becomes one of its own.
  void write(Held& held, Index begin, Index end) {
    for (Index position = begin; position < end; ++position) held.pages[position / 64] = ++names_;
  }

  static void cut(Held& held, Index length) {
    for (Side& side : held.sides) side.resize(length);
    std::erase_if(held.pages, [&](const auto& page) { return page.first * 64 >= length; });
  }

  /// The most tokens, from the end, whose queries have their whole windows.
  Index with_whole_windows(const Held& held) const {
    const Index first = held.pages.empty() ? held.length() : 64 * held.pages.begin()->first;
    return first == 0 ? held.length() : held.length() - first - (config_.window - 1);
  }

  /// The cache must refuse exactly the changes that need more pages than it has.
  template <class Change>
  void change_to(const Sequences& after, const Change& change) {
    if (64 * pages_held(after) > config_.max_tokens) {
      EXPECT_THROW(change(), CacheFull);
    } else {
      change();
      sequences_ = after;
    }
  }

  std::vector<Index> some_ids() {
    std::vector<Index> ids;
    for (const auto& [id, held] : sequences_) {
      if (!choices_.one_in(3)) ids.insert(choices_.one_in(2) ? ids.begin() : ids.end(), id);
    }
    return ids;
  }

  void append() {
    const std::vector<Index> ids = some_ids();
    std::vector<Index> counts(ids.size());
    for (Index& count : counts) count = choices_.between(0, choices_.among<Index>({1, 3, 70, 300}));
    const Index total = std::reduce(counts.begin(), counts.end());
    std::array given{realistic(choices_, total, config_.kv_heads, config_.dim),
                     realistic(choices_, total, config_.kv_heads, config_.v_dim)};
    // A token is stored the same wherever it goes, so another cache tells how.
    PagedCacheConfig roomy = config_;
    roomy.max_tokens = total + 1;
    PagedCache other(roomy);
    other.append(other.add_sequence(), given[0].view(), given[1].view());
    std::array<Side, 2> tokens = stored(other, 0);

    Sequences after = sequences_;
    Index first = 0;
    for (std::size_t i = 0; i < ids.size(); first += counts[i++]) {
      Held& held = after.at(ids[i]);
      const Index oldest_key = held.length() - config_.roll_back_depth - (config_.window - 1);
      if (config_.window > 0 && counts[i] > 0) {
        std::erase_if(held.pages,
                      [&](const auto& page) { return (page.first + 1) * 64 <= oldest_key; });
      }
      write(held, held.length(), held.length() + counts[i]);
      for (const std::size_t side : {0U, 1U}) {
        Floats& values = held.sides[side].values;
        values.insert(values.end(), tokens[side].token(first),
                      tokens[side].token(first + counts[i]));
      }
    }
    if (ids.empty()) return;
    change_to(after, [&] { cache_.append(ids, counts, given[0].view(), given[1].view()); });
  }

  void release(Index id) {
    cache_.release(id);
    sequences_.erase(id);
    EXPECT_THAT([&] { cache_.length(id); }, is_refused("was released"));
  }

  void roll_back(Index id) {
    Held& held = sequences_.at(id);
    const Index most = with_whole_windows(held);
    if (!held.pages.empty()) {
      EXPECT_THAT([&] { cache_.roll_back(id, most + 1); }, is_refused("cannot roll back"));
    }
    const Index tokens = choices_.between(0, std::clamp<Index>(most, 0, 90));
    cache_.roll_back(id, tokens);
    cut(held, held.length() - tokens);
  }

  void keep(Index id) {
    Sequences after = sequences_;
    Held& held = after.at(id);
    const Index from =
        held.length() - choices_.between(0, std::max<Index>(0, with_whole_windows(held)));
    std::vector<Index> numbers;
    for (Index number = 0; number < held.length() - from; ++number) {
      if (choices_.one_in(8)) continue;
      const Index position = from + std::ssize(numbers);
      numbers.push_back(number);
      if (position == from + number) continue;
      write(held, position, position + 1);
      for (Side& side : held.sides)
        std::copy(side.token(from + number), side.token(from + number + 1), side.token(position));
    }
    // It copies shared pages before it frees those at the end.
    const Sequences before_the_cut = after;
    change_to(before_the_cut, [&] { cache_.keep(id, from, numbers); });
    if (64 * pages_held(after) <= config_.max_tokens)
      cut(sequences_.at(id), from + std::ssize(numbers));
  }

  /// The reference gets a batch row for each sequence, with all of its keys.
  template <class T>
  void attend() {
    const std::vector<Index> ids = some_ids();
    const auto batch = std::ssize(ids);
    auto queries = choices_.among<Index>({1, 1, 3, 20, 90});
    std::vector<Index> lengths;
    for (const Index id : ids) {
      queries = std::min(queries, with_whole_windows(sequences_.at(id)));
      lengths.push_back(cache_.length(id));
    }
    if (batch == 0 || queries <= 0) return;
    const Index keys = std::ranges::max(lengths);
    const Index heads = config_.kv_heads * choices_.among<Index>({1, 3, 4, 7});
    std::array all{Side{config_.kv_heads, config_.dim}, Side{config_.kv_heads, config_.v_dim}};
    for (const std::size_t side : {0U, 1U}) {
      all[side].resize(batch * keys);
      for (Index row = 0; row < batch; ++row)
        std::ranges::copy(sequences_.at(ids[to_size(row)]).sides[side].values,
                          all[side].token(row * keys));
    }
    Floats wide_q = realistic(choices_, batch * queries, heads, config_.dim, 0.3f).values;
    std::vector<T> q(wide_q.size());
    for (std::size_t i = 0; i < q.size(); ++i) {
      detail::store_float(wide_q[i], &q[i]);
      wide_q[i] = detail::load_float(&q[i]);
    }

    IntLists lists;
    const RandomMask mask = draw_mask(choices_, {batch, batch, heads, queries, keys}, lists);
    const Floats bias = realistic(choices_, queries, heads, keys).values;
    const Floats sinks = realistic(choices_, 1, 1, 2).values;
    const Floats slopes(choices_.one_in(3) ? to_size(heads) : 0, 0.01f);
    Options options{.soft_cap = choices_.one_in(3) ? 5.0f : 0,
                    .alibi_slopes = slopes,
                    .dropout = {choices_.one_in(4) ? 0.2f : 0, 7}};
    const CacheInputs<T> in{
        .q = bshd(q.data(), batch, queries, heads, config_.dim),
        .sequences = ids,
        .bias = choices_.one_in(3) ? Bias(bhqk(bias.data(), 1, heads, queries, keys)) : Bias(),
        .sinks = choices_.one_in(3) ? Sinks::shared(sinks) : Sinks()};
    Floats out = poisoned(batch * queries * heads * config_.v_dim);
    Floats lse = poisoned(batch * heads * queries);
    const Outputs<float> result{bshd(out.data(), batch, queries, heads, config_.v_dim), lse};
    cache_.attend(in, result, mask.mask, options);

    const Inputs<float> plain{
        bshd(wide_q.data(), batch, queries, heads, config_.dim),
        bshd(all[0].values.data(), batch, keys, config_.kv_heads, config_.dim),
        bshd(all[1].values.data(), batch, keys, config_.kv_heads, config_.v_dim),
        in.bias,
        in.sinks,
        Lengths::padded({}, lengths)};
    const AnyMask both =
        mask.mask & Window{.left = config_.window > 0 ? config_.window - 1 : Window::unbounded};
    options.positions = Positions::bottom_right();
    if (std::same_as<T, bf16>) options.precision = Precision::bf16;
    if (std::max(config_.keys, config_.values) < CacheType::int8) {
      const reference::Report report = reference::check_forward(plain, result, both, options);
      EXPECT_TRUE(report.ok()) << mask.name << report;
    } else {
      Floats want = poisoned(std::ssize(out));
      reference::forward(plain, {bshd(want.data(), batch, queries, heads, config_.v_dim)}, both,
                         options);
      EXPECT_LT(error_of(out, want), 0.02) << mask.name;
    }
  }

  void check_contents() {
    EXPECT_EQ(cache_.free_tokens(), config_.max_tokens - 64 * pages_held(sequences_));
    for (auto& [id, held] : sequences_) {
      ASSERT_EQ(cache_.length(id), held.length());
      const Index from = cache_.first_held(id);
      if (!held.pages.empty()) {
        ASSERT_EQ(from, 64 * held.pages.begin()->first);
      }
      if (!choices_.one_in(4)) continue;
      const std::array<Side, 2> got = stored(cache_, id, from);
      for (const std::size_t side : {0U, 1U}) {
        EXPECT_TRUE(std::equal(got[side].values.begin(), got[side].values.end(),
                               held.sides[side].token(from)));
      }
    }
  }

  Choices& choices_;
  PagedCacheConfig config_;
  PagedCache cache_;
  Sequences sequences_;
  int names_ = 0;
};

TEST_P(Paged, RandomOperationsMatchAPlainModel) {
  for (std::uint64_t seed = 0; seed < case_count() / 3 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Choices choices(seed);
    CacheModel model(choices);
    for (int step = 0; step < 30 && !HasFailure(); ++step) model.step();
    model.release_all();
  }
}

/// One sequence of 2 KV heads, and queries for 6 heads.
struct OneSequence {
  Choices choices{1};
  Side q, k, v;
  PagedCache cache;
  std::vector<Index> ids{cache.add_sequence()};

  OneSequence(CacheType type, Index tokens, Index dim = 64)
      : q(realistic(choices, tokens, 6, dim, 0.3f)),
        k(realistic(choices, tokens, 2, dim)),
        v(realistic(choices, tokens, 2, dim)),
        cache({.kv_heads = 2,
               .dim = dim,
               .keys = type,
               .values = type,
               .max_tokens = 4 * tokens + 256}) {}

  void append() { cache.append(ids[0], k.view(), v.view()); }

  /// The output of the last queries.
  Side attend(Index queries, const AnyMask& mask = Causal{}, const Options& options = {}) {
    Side out{6, v.dim, poisoned(queries * 6 * v.dim)};
    cache.attend({.q = q.view().slice_seq(q.tokens() - queries, queries), .sequences = ids},
                 {out.view()}, mask, options);
    return out;
  }
};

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
  EXPECT_THAT([] { PagedCache({.kv_heads = 1, .dim = 8}); }, is_refused("max_tokens is 0"));
}

}  // namespace
}  // namespace flashway::test
