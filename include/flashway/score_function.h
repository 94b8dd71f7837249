// A function of your own on each logit.
#pragma once

#include <hwy/base.h>

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>

#include "flashway/mask/concept.h"

namespace flashway {
namespace detail {

/// The logits of some queries of one head against some keys, as [key][query].
struct ScoreTile {
  float* logits;
  float* derivatives;  ///< If not null, it receives the derivative at each logit.
  Index pitch;
  Index sequence;
  Index head;
  Tokens queries;
  Tokens keys;
};

template <class F>
concept OfALogit = std::is_invocable_r_v<float, const F&, float, Index, Index, Index, Index>;

class ScoreLoop {
 public:
  virtual ~ScoreLoop() = default;
  /// The CPU has vectors of this many floats.
  virtual void apply(const ScoreTile& tile, Index vector_lanes) const = 0;
};

/// The loop is compiled in the user's file, and again for each wider vector, whatever its flags.
template <class Function, class Derivative>
class ScoreLoopFor final : public ScoreLoop {
 public:
  ScoreLoopFor(Function function, Derivative derivative)
      : function_(std::move(function)), derivative_(std::move(derivative)) {}

  void apply(const ScoreTile& tile, [[maybe_unused]] Index vector_lanes) const override {
#if HWY_ARCH_X86
    if (vector_lanes == 16) return on_avx512(tile);
    if (vector_lanes == 8) return on_avx2(tile);
#endif
    both(tile);
  }

 private:
#if HWY_ARCH_X86
  [[gnu::target("avx512f,avx512dq,avx512vl,avx512bw,fma"),
    gnu::flatten]] void on_avx512(const ScoreTile& tile) const {
    both(tile);
  }
  [[gnu::target("avx2,fma"), gnu::flatten]] void on_avx2(const ScoreTile& tile) const {
    both(tile);
  }
#endif

  [[gnu::always_inline]] void both(const ScoreTile& tile) const {
    if constexpr (OfALogit<Derivative>) {
      if (tile.derivatives != nullptr) map(derivative_, tile, tile.derivatives);
    }
    map(function_, tile, tile.logits);
  }

  /// At -O2, g++ vectorises only a loop of a known length whose stores alias nothing.
  template <class F>
  [[gnu::always_inline]] static void map(const F& f, ScoreTile tile, float* results) {
    constexpr Index run = 16;
    for (Index key = 0; key < tile.keys.count; ++key) {
      const auto at = [&](Index query) {
        return static_cast<float>(f(tile.logits[key * tile.pitch + query], tile.sequence, tile.head,
                                    tile.queries.position + query, tile.keys.position + key));
      };
      Index query = 0;
      for (; query + run <= tile.queries.count; query += run) {
        float values[run];
        for (Index i = 0; i < run; ++i) values[i] = at(query + i);
        for (Index i = 0; i < run; ++i) results[key * tile.pitch + query + i] = values[i];
      }
      for (; query < tile.queries.count; ++query) results[key * tile.pitch + query] = at(query);
    }
  }

  Function function_;
  Derivative derivative_;
};

}  // namespace detail

/// Replaces each logit x by `function(x, sequence, head, query position, key position)`, after the
/// bias, the soft cap and ALiBi. Several threads call it at once, also for pairs that the mask then
/// hides, but only with the positions of real tokens. Copies share the two functions.
class ScoreFunction {
 public:
  /// `derivative` takes the same arguments, and returns the function's derivative by x.
  template <detail::OfALogit Function, detail::OfALogit Derivative>
  ScoreFunction(Function function, Derivative derivative)
      : state_{std::make_shared<detail::ScoreLoopFor<Function, Derivative>>(std::move(function),
                                                                            std::move(derivative)),
               true} {}

  /// Without a derivative, which backward refuses.
  template <detail::OfALogit Function>
  explicit ScoreFunction(Function function)
      : state_{std::make_shared<detail::ScoreLoopFor<Function, std::nullptr_t>>(std::move(function),
                                                                                nullptr),
               false} {}

 private:
  friend detail::Access;
  struct State {
    std::shared_ptr<const detail::ScoreLoop> loop;
    bool has_derivative;
  };
  State state_;
};

}  // namespace flashway
