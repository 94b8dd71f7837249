// What a kind of matmul is. Each kind is a file beside this one, and a row in selector-inl.h.
//
// A kind owns the packed copies of its operands, and decides their layout and their rounding. The
// loops see it through the two interfaces below. A tile is microseconds of work, so the virtual
// calls cost nothing measurable.
#pragma once

#include <concepts>
#include <memory>

#include "flashway/cpu/backward/key_sums.h"
#include "flashway/cpu/tile/visibility.h"

namespace flashway::detail {

/// What one thread's matmul is built from. It takes all its memory from the arena then.
struct MatmulContext {
  const Plan& plan;
  Arena& arena;
  const KvReader& k;
  const KvReader& v;
  Lookahead& lookahead;
};

/// Forward's two matmuls. A hidden pair adds nothing, even if its key or value is NaN, and no row's
/// bits depend on another row.
class ForwardMatmul {
 public:
  /// Reads the queries of one of a task's panels, and zeroes its output.
  virtual void begin(const Task& task, Index panel) = 0;
  /// scores[key][lane] = scale · key · query. Returns each lane's largest score if it has those at
  /// hand, and else null.
  virtual const float* scores(const Task& task, const KeyBlock& block, const VisibleTile& at,
                              float* scores) = 0;
  /// As Kernels::exp_and_sum, but it leaves the weights in the form that accumulate() takes.
  virtual void exp_and_sum(const Tile& tile, const float* keep, SoftmaxState& state,
                           float* logits) = 0;
  /// output[lane] = rescale[lane] · output[lane] + Σ weights[key][lane] · value[key]. It may
  /// overwrite the weights, and put the sum off until output().
  virtual void accumulate(const VisibleTile& at, float* weights, const float* rescale) = 0;
  /// A panel's output so far, as [lane][channel], valid until the next call. Only zero_output() or
  /// begin() may follow for that panel.
  virtual Matrix output(Index panel, Index lanes) = 0;
  virtual void zero_output(Index panel, Index lanes) = 0;

 protected:
  ~ForwardMatmul() = default;
};

/// Backward's five matmuls, under the same two rules.
class BackwardMatmul {
 public:
  /// Reads a panel's Q and dO, zeroes its dQ, and gives each lane's dO · O. It takes dO as rounded
  /// for dP, so that a mean of the values cancels in dP - Δ.
  virtual void begin(const Task& task, Index panel, PerLane<float>& d_out_dot_out) = 0;
  /// Reads a block's K and V.
  virtual void begin_block(const Tokens& keys) = 0;
  /// S = scale · K Qᵀ
  virtual void scores(const VisibleTile& at, float* tile) = 0;
  /// dP = V dOᵀ
  virtual void d_weights(const VisibleTile& at, float* tile) = 0;
  /// P = exp(logit - shift - log_sum) and dS = P ∘ (dP - Δ), in the forms that the next three
  /// take. `sums` may be null.
  virtual GradientCells softmax_gradient(const Tile& tile, const GradientState& state,
                                         const GradientTiles& tiles, RowSums* sums) = 0;
  /// dV += P dO
  virtual void add_d_values(const VisibleTile& at, const float* weights, Matrix sums) = 0;
  /// dK += dS Q
  virtual void add_d_keys(const VisibleTile& at, const float* d_scores, Matrix sums) = 0;
  /// dQ += dSᵀ K
  virtual void add_d_queries(const VisibleTile& at, const float* d_scores_by_keys) = 0;
  /// Adds a tile to each lane's Σ share · key. It is called only if dQ is corrected.
  virtual void add_weighted_keys(const VisibleTile& at, const float* shares,
                                 const RowSums& sums) = 0;
  /// A kind may put off the additions above until this, which follows a block's last tile.
  virtual void end_block() {}
  /// Writes scale · (dQ + corrections[lane] · the lane's weighted keys).
  virtual void write_d_queries(Index panel, const PerLane<float>& corrections) = 0;

 protected:
  ~BackwardMatmul() = default;
};

/// Where O or dS is rounded to 16 bits, the errors in a row's dS have a sum that is not 0. That
/// moves dQ along the mean of the row's keys: by tens of percent, if they share a direction.
inline bool corrects_d_queries(const Plan& plan, const GradientCall& d) {
  return d.q.given() && (plan.call.out.type != ElementType::f32 ||
                         plan.matmul.arithmetic.weights != Rounding::none);
}

/// A kind of matmul on panels, which serves the calls that have its `arithmetic`.
/// `is_built` says whether this instruction set has the kind at all, and `least_reach` which passes
/// compile it. A kind also names the class that implements ForwardMatmul as `Forward`, and if it
/// has one, that for backward as `Backward`.
template <class Kind>
concept MatmulKind = requires(const Call& call) {
  { Kind::is_built } -> std::convertible_to<bool>;
  { Kind::least_reach } -> std::convertible_to<Reach>;
  { Kind::arithmetic } -> std::convertible_to<Arithmetic>;
  { Kind::traits(call) } -> std::same_as<MatmulTraits>;
  typename Kind::Forward;
};

template <class Kind>
concept HasBackward = requires { typename Kind::Backward; };

template <class Interface, std::derived_from<Interface> Matmul, class... More>
Interface* make_matmul(const MatmulContext& context, More... more) {
  return std::construct_at(context.arena.take<Matmul>(1), context, more...);
}

/// A kind with its type erased.
struct ForwardChoice {
  MatmulTraits traits;
  ForwardMatmul* (*make)(const MatmulContext&);
};

struct BackwardChoice {
  MatmulTraits traits;
  BackwardMatmul* (*make)(const MatmulContext&, const GradientCall&);
};

/// The kinds for the sorts of task that a forward call may have.
struct ForwardChoices {
  ForwardChoice for_panels, for_decoding, for_gathered_panels;
  Wideners widen_keys{}, widen_values{};
};

struct BackwardChoices {
  BackwardChoice for_panels, for_gathered_panels;
};

/// One thread's matmuls for a forward call. It builds only those that the plan's tasks need.
class ForwardMatmuls {
 public:
  ForwardMatmuls(const ForwardChoices& choices, const MatmulContext& context) {
    const Plan& plan = context.plan;
    if (plan.any_panels) for_panels_ = choices.for_panels.make(context);
    const auto shared_or_new = [&](const ForwardChoice& choice) {
      return plan.any_panels && choice.make == choices.for_panels.make ? for_panels_
                                                                       : choice.make(context);
    };
    if (plan.decode_heads > 0) for_decoding_ = shared_or_new(choices.for_decoding);
    if (plan.any_panels && plan.gatherings != nullptr)
      for_gathered_panels_ = shared_or_new(choices.for_gathered_panels);
  }

  ForwardMatmul& of(const Task& task) const {
    if (task.tiling.decode) return *for_decoding_;
    return task.tiling.gathers ? *for_gathered_panels_ : *for_panels_;
  }

 private:
  ForwardMatmul* for_panels_ = nullptr;
  ForwardMatmul* for_decoding_ = nullptr;
  ForwardMatmul* for_gathered_panels_ = nullptr;
};

}  // namespace flashway::detail
