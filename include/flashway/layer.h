// An attention layer for model code written with Eigen.
#pragma once

#include <Eigen/Core>
#include <atomic>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "flashway/eigen.h"
#include "flashway/flashway.h"
#include "flashway/layer/argument_copies.h"
#include "flashway/layer/config.h"
#include "flashway/layer/lasting_mask.h"

namespace flashway {
namespace detail {

/// For a layer that is given no seed. They follow the order in which a program builds its layers,
/// and are scrambled so as to differ from the small seeds that other layers may be given.
inline std::uint64_t next_layer_seed() {
  static std::atomic<std::uint64_t> layers = 0;
  return scramble(layers++);
}

}  // namespace detail

/// Attention over matrices of [batch · tokens, heads · dim], of float, Eigen::bfloat16 or
/// Eigen::half. It keeps what backward needs, and takes any lengths from step to step.
template <class Scalar = float>
class DotProductAttention {
  using T = detail::Viewed<void, Scalar>;

 public:
  using Matrix = Eigen::Matrix<Scalar, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  /// Takes any Eigen expression, and copies it only if it is not row-major memory.
  using Argument = Eigen::Ref<const Matrix>;

  /// The gradients of the last step's inputs. A list is empty if there is no such gradient.
  struct InputGradients {
    Matrix q, k, v;
    std::vector<float> bias;  ///< Contiguous, in the bias's shape.
    std::vector<float> sinks;
  };

  explicit DotProductAttention(const LayerConfig& config) : config_(config) {
    if (config_.kv_heads == 0) config_.kv_heads = config_.heads;
    if (config_.v_dim == 0) config_.v_dim = config_.dim;
    detail::require(config_.heads >= 1, "the layer has ", config_.heads,
                    " heads; expected 1 or more");
    detail::require(config.options.workspace == nullptr,
                    "the layer was given a Workspace; expected none, as it has its own");
    std::optional<std::uint64_t>& seed = config_.options.dropout.seed;
    if (!seed) seed = detail::next_layer_seed();
    // Empty calls refuse a bad configuration now, and not at the first step.
    Options options = config_.options;
    options.positions = {};
    const auto empty = [](Index heads, Index dim) { return bshd<T, T>(nullptr, 0, 0, heads, dim); };
    for (const BlockSizes blocks : {config.forward_blocks, config.backward_blocks}) {
      flashway::forward<T>({empty(config_.heads, config_.dim), empty(config_.kv_heads, config_.dim),
                            empty(config_.kv_heads, config_.v_dim)},
                           {empty(config_.heads, config_.v_dim)}, Full(), options, blocks);
    }
    config_.options.alibi_slopes = config_copies_.copy(config.options.alibi_slopes);
    config_.options.positions = config_copies_.copy(config.options.positions);
    config_.options.score = config_copies_.copy(config.options.score);
    config_.options.workspace = workspace_.get();
  }

  DotProductAttention(DotProductAttention&&) noexcept = default;
  DotProductAttention& operator=(DotProductAttention&&) noexcept = default;
  ~DotProductAttention() = default;

  /// Training, the initial mode, applies dropout and keeps the inputs for backward.
  void train() { training_ = true; }
  /// Evaluation does neither.
  void eval() { training_ = false; }
  bool training() const { return training_; }

  /// The dropout of the next step: the configured rate, with a new seed after each training step.
  Dropout next_dropout() const {
    if (!training_) return {};
    const Dropout& configured = config_.options.dropout;
    return {configured.rate, detail::scramble(configured.seed.value_or(0)) + steps_};
  }

  /// Returns [batch · queries, heads · V dim], which the next forward overwrites.
  const Matrix& forward(const Argument& q, const Argument& k, const Argument& v,
                        const LayerStep& step = {}) {
    check_width("q", q, config_.heads, config_.dim);
    check_width("k", k, config_.kv_heads, config_.dim);
    check_width("v", v, config_.kv_heads, config_.v_dim);
    Options options = config_.options;
    options.dropout = next_dropout();
    options.positions = step.positions.value_or(options.positions);
    // Into a second matrix, since the last output may be an input, and a refusal must not lose it.
    next_out_.resize(q.rows(), config_.heads * config_.v_dim);
    next_lse_.resize(detail::to_size(training_ ? q.rows() * config_.heads : 0));
    flashway::forward(inputs(q, k, v, step),
                      {view(next_out_, config_.heads, step.batch), next_lse_}, step.mask, options,
                      config_.forward_blocks);
    can_go_backward_ = false;
    if (training_) remember(q, k, v, step, options);
    out_.swap(next_out_);
    lse_.swap(next_lse_);
    return out_;
  }

  /// Takes the gradient of the last forward's output. The next backward overwrites the result.
  const InputGradients& backward(const Argument& d_out) {
    detail::require(can_go_backward_, "backward needs a forward in training mode before it");
    check_width("d_out", d_out, config_.heads, config_.v_dim);
    const Index batch = step_.batch;
    const detail::BiasState& given = detail::Access::state(step_.bias);
    const PairAxes bias = step_.bias_gradient && !given.is_additive_mask ? given.shape : PairAxes();
    d_.q.resizeLike(q_);
    d_.k.resizeLike(k_);
    d_.v.resizeLike(v_);
    d_.bias.resize(detail::to_size(bias.batch * bias.heads * bias.queries * bias.keys));
    d_.sinks.resize(detail::to_size(detail::Access::state(step_.sinks).logits.size()));
    flashway::backward<T>(inputs(q_, k_, v_, step_), {view(out_, config_.heads, batch), lse_},
                          {.out = view(d_out, config_.heads, batch),
                           .q = view(d_.q, config_.heads, batch),
                           .k = view(d_.k, config_.kv_heads, batch),
                           .v = view(d_.v, config_.kv_heads, batch),
                           .bias = d_.bias.empty() ? PairView<float>()
                                                   : bhqk(d_.bias.data(), bias.batch, bias.heads,
                                                          bias.queries, bias.keys),
                           .sinks = d_.sinks},
                          step_.mask, step_options_, config_.backward_blocks);
    return d_;
  }

 private:
  static void check_width(const char* name, const Argument& matrix, Index heads, Index dim) {
    detail::require(matrix.cols() == heads * dim, name, " has ", matrix.cols(),
                    " columns; expected ", heads * dim, ", for ", heads, " heads of size ", dim);
  }

  template <class M>
  Inputs<T> inputs(const M& q, const M& k, const M& v, const LayerStep& step) const {
    return {view(q, config_.heads, step.batch),
            view(k, config_.kv_heads, step.batch),
            view(v, config_.kv_heads, step.batch),
            step.bias,
            step.sinks,
            step.lengths};
  }

  void remember(const Argument& q, const Argument& k, const Argument& v, const LayerStep& step,
                const Options& options) {
    q_ = q;
    k_ = k;
    v_ = v;
    step_copies_ = {};
    step_ = {.batch = step.batch,
             .mask = detail::lasting_mask(
                 detail::describe(inputs(q, k, v, step), Outputs<T>{}, step.mask, options, {}),
                 step.mask),
             .bias = step_copies_.copy(step.bias),
             .sinks = step_copies_.copy(step.sinks),
             .lengths = step_copies_.copy(step.lengths),
             .bias_gradient = step.bias_gradient};
    step_options_ = options;
    step_options_.positions = step_copies_.copy(options.positions);
    ++steps_;
    can_go_backward_ = true;
  }

  LayerConfig config_;
  detail::ArgumentCopies config_copies_;
  std::unique_ptr<Workspace> workspace_ = std::make_unique<Workspace>();
  bool training_ = true;
  std::uint64_t steps_ = 0;

  bool can_go_backward_ = false;
  Matrix q_, k_, v_, out_, next_out_;
  std::vector<float> lse_, next_lse_;
  LayerStep step_;
  Options step_options_;
  detail::ArgumentCopies step_copies_;
  InputGradients d_;
};

}  // namespace flashway
