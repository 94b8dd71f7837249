// Random sequences of PagedCache's operations against a plain model.
#include <map>
#include <numeric>
#include <set>

#include "flashway/reference.h"
#include "support/cached_tokens.h"
#include "support/random_mask.h"
#include "support/random_problem.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

FLASHWAY_SUITE_ON_EACH_TARGET(PagedModel);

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
    switch (choices_.between(0, 11)) {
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
      case 6:
        save_and_load(id);
        break;
      case 7:
        replace_copy();
        break;
      default:
        append();
    }
    check_contents();
  }

  void release_all() {
    replace_copy();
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
    // But for a quantised key, a token is stored the same wherever it goes.
    PagedCacheConfig roomy = config_;
    roomy.max_tokens = 0;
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
    for (const Index id : ids) follow_quantised_keys(id);
  }

  /// Their rounding depends on their page, so the model takes them over if they are near its own.
  void follow_quantised_keys(Index id) {
    if (config_.keys < CacheType::int8) return;
    const Index from = cache_.first_held(id);
    Side got = stored(cache_, id, from)[0];
    Side& own = sequences_.at(id).sides[0];
    for (Index token = 0; token < got.tokens(); ++token) {
      ASSERT_LT(error_of({got.token(token), got.token(token + 1)},
                         {own.token(from + token), own.token(from + token + 1)}),
                config_.keys == CacheType::int8 ? 0.02 : 0.3);
    }
    std::ranges::copy(got.values, own.token(from));
  }

  void save_and_load(Index id) {
    const std::vector<std::byte> bytes = cache_.save(id);
    Sequences after = sequences_;
    Held& held = after[-1] = sequences_.at(id);
    for (auto& [number, name] : held.pages) name = ++names_;
    Index loaded = -1;
    change_to(after, [&] { loaded = cache_.load(bytes); });
    if (loaded < 0) return;
    auto node = sequences_.extract(-1);
    node.key() = loaded;
    sequences_.insert(std::move(node));
    EXPECT_TRUE(cache_.save(loaded) == bytes);
  }

  /// The last copy still has what it had. Now and then the work goes on with the new one.
  void replace_copy() {
    for (const auto& [id, bytes] : copied_) EXPECT_TRUE(copy_.save(id) == bytes);
    copy_ = cache_;
    if (choices_.one_in(2)) std::swap(copy_, cache_);
    copied_.clear();
    for (const auto& [id, held] : sequences_) copied_[id] = cache_.save(id);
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
    follow_quantised_keys(id);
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
  PagedCache copy_ = cache_;
  std::map<Index, std::vector<std::byte>> copied_;
  Sequences sequences_;
  int names_ = 0;
};

TEST_P(PagedModel, RandomOperationsMatchAPlainModel) {
  for (std::uint64_t seed = 0; seed < case_count() / 3 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Choices choices(seed);
    CacheModel model(choices);
    for (int step = 0; step < 36 && !HasFailure(); ++step) model.step();
    model.release_all();
  }
}

}  // namespace
}  // namespace flashway::test
