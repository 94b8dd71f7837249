// A random call of the indexer: any types, strides, lengths and mask.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "flashway/indexer.h"
#include "flashway/indexer/reference.h"
#include "support/blocks.h"
#include "support/channels.h"
#include "support/random_geometry.h"

namespace flashway::test {

class IndexerProblem {
  Choices& choices_;
  IntLists ints_;
  Geometry geometry_;
  MaskExtent extent_;

 public:
  explicit IndexerProblem(Choices& choices)
      : choices_(choices),
        geometry_(choices, {.longest = 150, .widest = 70}, ints_),
        extent_{geometry_.extent.batch, geometry_.extent.sequences, 1, geometry_.extent.queries,
                geometry_.extent.keys},
        mask(choices.one_in(4) ? RandomMask{{}, [](const Pair&) { return true; }, "no mask", {}}
                               : draw_mask(choices, extent_, ints_)) {
    using enum detail::ElementType;
    const bool has_blocks = choices.one_in(5);
    const Index dim = has_blocks ? 32 * choices.between(1, 2) : geometry_.dim;
    const Index heads = geometry_.extent.heads;
    const Channels of_keys(choices, choices.among({1e-3f, 1.0f, 30.0f}), 3);
    call_.q = draw({extent_.batch, extent_.queries, heads, dim}, Channels(choices, 1, 3));
    call_.weights = draw({extent_.batch, extent_.queries, heads, 1}, Channels(choices, 0.1f, 1));
    if (has_blocks) {
      const auto keys = std::make_shared<RandomTokens>(
          choices, choices.among({q8_0, q4_0, q4_1, q5_0, q5_1, iq4_nl}),
          Axes{extent_.batch, extent_.keys, 1, dim});
      call_.k = keys->tensor;
      owned_.push_back(keys);
    } else {
      call_.k = draw({extent_.batch, extent_.keys, 1, dim}, of_keys);
      if (choices.one_in(2)) spoil_some_keys();
    }
    if (choices.one_in(4)) draw_additive_mask();
    call_.lengths = detail::Access::state(geometry_.lengths);
    call_.options.positions = choices.one_in(3) ? Positions::top_left() : Positions::bottom_right();
    call_.mask_traits = mask.mask.traits();
  }

  /// Runs both calls on one thread and on `executor`, and says what is wrong. Empty if nothing is.
  std::string faults(Executor* executor) {
    const Four pairs{extent_.batch, 1, extent_.queries, extent_.keys};
    const Index count = choices_.between(0, choices_.among<Index>({8, 40, extent_.keys + 5}));
    const StridedTensor<double> exact(choices_, pairs);
    const auto erased = detail::erase_mask(mask.mask, detail::validate_inputs(call_));
    detail::NaiveIndexer(call_, erased).key_scores(exact.pairs());

    const StridedTensor<float> scores(choices_, pairs);
    const StridedTensor<std::int32_t> lists(choices_, {extent_.batch, 1, extent_.queries, count});
    detail::validate(call_, scores.pairs());
    detail::validate(call_, lists.pairs());
    const auto run_on = [&](Executor* threads) {
      scores.poison();
      lists.poison();
      lists.for_each([](const Four& /*at*/, std::int32_t& key) { key = -7; });  // Poison is -1.
      call_.options.executor = threads;
      detail::run_key_scores(call_, scores.pairs(), erased);
      detail::run_top_keys(call_, lists.pairs(), erased);
      return std::pair{std::vector(scores.bytes().begin(), scores.bytes().end()),
                       std::vector(lists.bytes().begin(), lists.bytes().end())};
    };
    ThreadPool one(1);
    if (run_on(&one) != run_on(executor)) return "the bits depend on the threads";
    if (!scores.gaps_untouched() || !lists.gaps_untouched()) return "a gap was written";

    for (Index batch = 0; batch < extent_.batch; ++batch) {
      const std::vector<double> key_sizes = sizes_of_keys(batch);
      for (Index query = 0; query < extent_.queries; ++query) {
        const std::vector<double> slack = tolerances(batch, query, key_sizes);
        std::vector<Scored> keys;
        keys.reserve(slack.size());
        for (Index key = 0; key < extent_.keys; ++key) {
          keys.push_back({key, exact[{batch, 0, query, key}], scores[{batch, 0, query, key}],
                          slack[to_size(key)]});
        }
        std::vector<Index> list(to_size(count));
        for (Index place = 0; place < count; ++place)
          list[to_size(place)] = lists[{batch, 0, query, place}];
        if (const std::string fault = fault_in_row(keys, list); !fault.empty())
          return fault + ", in row " + std::to_string(batch) + ", query " + std::to_string(query);
      }
    }
    return "";
  }

  const RandomMask mask;

 private:
  static constexpr double endless = std::numeric_limits<double>::infinity();

  struct Scored {
    Index key;
    double exact;  ///< No input is infinite, so this is -∞ only for a hidden pair.
    double got;
    double tolerance;
  };

  static std::string fault_in_row(std::vector<Scored> keys, const std::vector<Index>& list) {
    for (const auto& [key, exact, got, tolerance] : keys) {
      if (std::isnan(exact) ? !std::isnan(got)
                            : got != exact && !(std::abs(got - exact) <= tolerance))
        return "the score of key " + std::to_string(key) + " is wrong";
    }
    std::erase_if(keys, [](const Scored& key) { return key.exact == -endless; });
    const auto rank = [](double score) { return std::isnan(score) ? endless : score; };

    // By the reference, no key that is left out may beat a chosen one by more than their errors.
    double worst_chosen = endless, best_left = -endless;
    for (const Scored& key : keys) {
      if (std::ranges::find(list, key.key) != list.end()) {
        worst_chosen = std::min(worst_chosen, rank(key.exact + key.tolerance));
      } else {
        best_left = std::max(best_left, rank(key.exact - key.tolerance));
      }
    }
    if (best_left > worst_chosen) return "a better key was left out";

    // Among the scores that were just checked, the rules leave only one list.
    std::ranges::sort(keys, {},
                      [&](const Scored& key) { return std::pair{-rank(key.got), key.key}; });
    keys.resize(std::min(keys.size(), list.size()));
    std::ranges::sort(keys, {}, &Scored::key);
    std::vector<Index> expected(list.size(), -1);
    std::ranges::transform(keys, expected.begin(), &Scored::key);
    return list == expected ? "" : "the list breaks the rules for ties, order or unused places";
  }

  /// |k|, as [key][channel].
  std::vector<double> sizes_of_keys(Index batch) const {
    std::vector<double> sizes;
    sizes.reserve(to_size(extent_.keys * call_.dim()));
    for (Index i = 0; i < extent_.keys * call_.dim(); ++i)
      sizes.push_back(std::abs(call_.k.load(batch, i / call_.dim(), 0, i % call_.dim())));
    return sizes;
  }

  /// A term weight · q · k is rounded at most `dim` times in its product, `heads` times in the sum
  /// of the heads, and once with the additive mask, whose values are below 1. max(x, 0) enlarges no
  /// error. One more rounding covers the products of those errors.
  std::vector<double> tolerances(Index batch, Index query, const std::vector<double>& keys) const {
    std::vector<double> sizes(to_size(call_.dim()));
    for (Index head = 0; head < call_.heads(); ++head) {
      const double weight = call_.weights.load(batch, query, head, 0);
      for (Index c = 0; c < call_.dim(); ++c)
        sizes[to_size(c)] += std::abs(weight * call_.q.load(batch, query, head, c));
    }
    const double added = call_.additive_mask.given() ? 1 : 0;
    std::vector<double> all;
    for (auto key = keys.begin(); key != keys.end(); key += call_.dim()) {
      all.push_back(static_cast<double>(call_.dim() + call_.heads() + 2) * 0x1p-24 *
                    std::inner_product(sizes.begin(), sizes.end(), key, added));
    }
    return all;
  }

  /// Of any element type and strides.
  template <class Value>
  detail::Tensor draw_with(const Four& sizes, const Value& value) {
    using enum detail::ElementType;
    return detail::visit_element(choices_.among({f32, f32, bf16, f16}), [&]<class T>(T) {
      const auto tensor = std::make_shared<StridedTensor<T>>(choices_, sizes);
      tensor->for_each(
          [&](const Four& at, T& element) { detail::store_float(value(at), &element); });
      owned_.push_back(tensor);
      return detail::erase(tensor->view());
    });
  }

  detail::Tensor draw(const Four& sizes, const Channels& channels) {
    return draw_with(
        sizes, [&](const Four& at) { return channels.draw(at[1], at[2] * sizes[3] + at[3]); });
  }

  /// Puts NaN in some keys, whether they are hidden or not.
  void spoil_some_keys() {
    for (Index i = 0; i < extent_.batch * extent_.keys; ++i) {
      if (!choices_.one_in(30)) continue;
      const Index channel = choices_.between(0, call_.dim() - 1);
      detail::store_float(std::nanf(""),
                          call_.k.address(i / extent_.keys, i % extent_.keys, 0, channel),
                          call_.k.type);
    }
  }

  void draw_additive_mask() {
    const Four sizes{choices_.among<Index>({1, extent_.batch}), 1,
                     choices_.among<Index>({1, extent_.queries}), extent_.keys};
    const detail::Tensor values = draw_with(sizes, [&](const Four& at) {
      const bool hides = (at[3] / 80 + at[2] / 7) % 3 == 2 || choices_.one_in(4);
      return hides ? -INFINITY : std::sin(choices_.normal());
    });
    const auto [batch, heads, queries, keys] = values.strides;
    call_.additive_mask = {
        values.data, values.type, {sizes[0], 1, sizes[2], sizes[3]}, {batch, heads, queries, keys}};
  }

  std::vector<std::shared_ptr<void>> owned_;
  detail::IndexerCall call_;
};

}  // namespace flashway::test
