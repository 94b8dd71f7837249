// Finds the fastest block sizes for one problem on this machine.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <numeric>
#include <vector>

#include "flashway/attention.h"
#include "flashway/workspace.h"

namespace flashway {

/// The median times of one candidate, in seconds.
struct BlockTiming {
  BlockSizes blocks{};
  double forward = 0;
  double backward = 0;  ///< 0 if backward is not tuned.
};

/// How tune() spends its time.
struct TuneOptions {
  /// It starts no candidate after this long, but always times AutoBlocks.
  double seconds = 5;
  bool backward = true;  ///< Turn it off for pages, mixed types or int8, which have no backward.
  std::vector<Index> q_sizes{32, 64, 128, 256, 512, 1024};
  std::vector<Index> kv_sizes{32, 64, 128, 256, 512};
  /// Called after each measurement, with the share of the time that is spent, from 0 to 1.
  std::function<void(double spent, const BlockTiming&)> progress{};
};

/// What tune() found.
struct Tuning {
  BlockSizes forward{};
  BlockSizes backward{};
  /// The candidates that there was time for. The first is `BlockSizes{}`, which is AutoBlocks.
  std::vector<BlockTiming> timings{};
};

namespace detail {

/// AutoBlocks, then the pairs of sizes. Of the sizes that cover a whole axis, only one is kept.
inline std::vector<BlockSizes> candidates(const TuneOptions& tuning, const MaskExtent& extent) {
  const auto distinct = [](const char* name, std::vector<Index> sizes, Index axis) {
    std::sort(sizes.begin(), sizes.end());
    require(!sizes.empty() && sizes.front() >= 1, name, " must list one or more positive sizes");
    const auto same = [&](Index a, Index b) { return std::min(a, axis) == std::min(b, axis); };
    sizes.erase(std::unique(sizes.begin(), sizes.end(), same), sizes.end());
    return sizes;
  };
  std::vector<BlockSizes> all{{}};
  for (const Index q : distinct("TuneOptions::q_sizes", tuning.q_sizes, extent.queries)) {
    for (const Index kv : distinct("TuneOptions::kv_sizes", tuning.kv_sizes, extent.keys)) {
      all.push_back({q, kv});
    }
  }
  // A short budget goes to the likely winners first.
  const auto rank = [](BlockSizes blocks) {
    const Index distance = std::max(blocks.q, Index{256}) / std::min(blocks.q, Index{256}) +
                           std::max(blocks.kv, Index{128}) / std::min(blocks.kv, Index{128});
    return std::array{distance, blocks.q, blocks.kv};
  };
  std::sort(all.begin() + 1, all.end(),
            [&](BlockSizes a, BlockSizes b) { return rank(a) < rank(b); });
  return all;
}

/// One candidate's times. They are kept sorted, as a small problem gets many thousands of turns and
/// each turn reports the medians.
class TurnHistory {
 public:
  /// Returns the middle time of each pass, over `turn` and all before it.
  BlockTiming add(const BlockTiming& turn) {
    const auto median_with = [](std::vector<double>& sorted, double time) {
      sorted.insert(std::ranges::upper_bound(sorted, time), time);
      return sorted[sorted.size() / 2];
    };
    return {turn.blocks, median_with(forward_, turn.forward),
            median_with(backward_, turn.backward)};
  }

 private:
  std::vector<double> forward_;
  std::vector<double> backward_;
};

/// The numbers of AutoBlocks and of the three fastest candidates of each pass that was timed.
inline std::vector<std::size_t> leaders(const std::vector<BlockTiming>& timings) {
  std::vector<std::size_t> numbers;
  for (std::size_t number = 0; number < timings.size(); ++number) {
    const auto leads = [&](double BlockTiming::* pass) {
      const double own = timings[number].*pass;
      const auto is_faster = [&](double other) { return other < own; };
      return own > 0 && std::ranges::count_if(timings, is_faster, pass) < 3;
    };
    if (number == 0 || leads(&BlockTiming::forward) || leads(&BlockTiming::backward)) {
      numbers.push_back(number);
    }
  }
  return numbers;
}

/// A contiguous tensor that owns its elements.
class OwnedTensor {
 public:
  OwnedTensor(const Axes& shape, ElementType type)
      : bytes_(to_size(shape.batch * shape.seq * shape.heads * shape.dim * size_of(type))),
        tensor_(
            erase(bytes_.data(), type, shape,
                  {shape.seq * shape.heads * shape.dim, shape.heads * shape.dim, shape.dim, 1})) {}

  const Tensor& tensor() const { return tensor_; }

 private:
  std::vector<std::byte> bytes_;
  Tensor tensor_;
};

template <class Function>
double seconds_for(const Function& function) {
  const auto start = std::chrono::steady_clock::now();
  function();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Spends the budget on measure(BlockSizes). Returns the medians of the candidates that had a turn.
template <class Measure>
std::vector<BlockTiming> take_turns(const std::vector<BlockSizes>& candidates,
                                    const TuneOptions& tuning, const Measure& measure) {
  double spent = seconds_for([&] { measure({}); });  // Warms the caches and the threads.
  std::vector<BlockTiming> timings;
  std::vector<TurnHistory> histories(candidates.size());
  const auto take_turn = [&](std::size_t number) {
    if (number == timings.size()) timings.emplace_back();
    timings[number] = histories[number].add(measure(candidates[number]));
    if (tuning.progress) {
      tuning.progress(spent < tuning.seconds ? spent / tuning.seconds : 1, timings[number]);
    }
  };

  std::vector<std::size_t> round(candidates.size());
  std::iota(round.begin(), round.end(), std::size_t{0});
  for (;;) {
    for (const std::size_t number : round) {
      spent += seconds_for([&] { take_turn(number); });
      if (spent >= tuning.seconds) return timings;
    }
    if (spent >= tuning.seconds / 3) round = leaders(timings);
  }
}

/// tune(), for a call that has no results yet.
template <Mask M>
Tuning tune_call(Call call, const M& mask, const TuneOptions& tuning) {
  require(tuning.seconds >= 0 && hwy::ScalarIsFinite(tuning.seconds), "TuneOptions::seconds is ",
          tuning.seconds, "; expected a finite time from 0 up");
  require(
      !tuning.backward || (call.q.type == call.k.type && call.q.type == call.v.type &&
                           call.page_table.empty() && call.options.precision != Precision::int8),
      "pages, mixed types and Precision::int8 have no backward; set TuneOptions::backward to "
      "false");
  const MaskExtent extent = validate_inputs(call);
  const std::vector<BlockSizes> sizes = candidates(tuning, extent);

  Workspace workspace;
  if (call.options.workspace == nullptr) call.options.workspace = &workspace;
  const Axes& shape = call.q.shape;
  const OwnedTensor out({shape.batch, shape.seq, shape.heads, call.v_dim()}, call.q.type);
  std::vector<float> lse(to_size(shape.batch * shape.heads * shape.seq));
  call.out = out.tensor();
  call.lse = lse;
  const OwnedTensor d_q(tuning.backward ? shape : Axes(), call.q.type);
  const OwnedTensor d_k(tuning.backward ? call.k.shape : Axes(), call.q.type);
  const OwnedTensor d_v(tuning.backward ? call.v.shape : Axes(), call.q.type);
  // The output serves as its own gradient: the values do not change the time.
  const GradientCall d{call.out, {}, d_q.tensor(), d_k.tensor(), d_v.tensor(), {}, {}};

  const auto forward = [&] { run_forward(call, erase_mask(mask, validate_forward(call))); };
  const auto backward = [&] {
    run_backward(call, d, erase_mask(mask, validate_backward(call, d)));
  };
  Tuning found;
  found.timings = take_turns(sizes, tuning, [&](BlockSizes blocks) {
    call.blocks = blocks;
    return BlockTiming{blocks, seconds_for(forward), tuning.backward ? seconds_for(backward) : 0};
  });
  found.forward = std::ranges::min(found.timings, {}, &BlockTiming::forward).blocks;
  found.backward = std::ranges::min(found.timings, {}, &BlockTiming::backward).blocks;
  return found;
}

}  // namespace detail

/// Times block sizes on `in`, which it only reads. The candidates take turns, round after round,
/// and each counts with its median time. After a third of the budget, a round has only AutoBlocks
/// and those that lead then, so a candidate that met a quiet moment has to prove itself again.
template <class T = float, class K = T, Mask M = Full, class V = K>
Tuning tune(const Inputs<T, K, V>& in, const M& mask = {}, Options options = {},
            const TuneOptions& tuning = {}) {
  return detail::tune_call(detail::describe(in, Outputs<T>(), mask, options, {}), mask, tuning);
}

}  // namespace flashway
