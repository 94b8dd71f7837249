// What cuda::DotProductAttention keeps on the GPU.
#include <utility>
#include <vector>

#include "flashway/detail/validate.h"
#include "flashway/layer/lasting_mask.h"
#include "pass.h"

namespace flashway::detail::cudnn {
namespace {

/// Tensors that are freed together.
class OwnedTensors {
 public:
  template <class Shape>
  Erased<Shape> add(Device& device, ElementType type, const Shape& shape) {
    const Four sizes = as_array(shape), strides = contiguous_strides(sizes);
    const Index bytes = checked_product({sizes[0], sizes[1], sizes[2], sizes[3], size_of(type)},
                                        "the size of a tensor");
    return erase(memory_.emplace_back(device.allocate(bytes)).get(), type, shape,
                 Shape{strides[0], strides[1], strides[2], strides[3]});
  }

  Span<float> add(Device& device, Index floats) {
    return {reinterpret_cast<float*>(add(device, ElementType::f32, Axes{1, 1, 1, floats}).data),
            floats};
  }

  template <class Shape>
  Erased<Shape> add_copy(Device& device, const Erased<Shape>& from) {
    if (!from.given()) return from;
    const Erased<Shape> to = add(device, from.type, from.shape);
    device.run(Copy{array_of(from), array_of(to)});
    return to;
  }

 private:
  std::vector<DeviceMemory> memory_;
};

void check_heads(const char* name, const Tensor& tensor, Index heads, Index dim) {
  require(tensor.shape.heads == heads && tensor.shape.dim == dim, name, " has shape ", tensor.shape,
          "; expected ", heads, " heads of size ", dim);
}

}  // namespace

struct Layer::State {
  std::shared_ptr<Device> device;
  LayerConfig config;
  Values values;
  std::unique_ptr<HostArguments> configured{};  ///< It owns the lists of the configured positions.
  OwnedTensors of_step{}, of_gradients{};
  std::unique_ptr<HostArguments> step{};  ///< Null unless backward may follow.
  bool has_bias_gradient = false;
};

Layer::Layer(const LayerConfig& config, ElementType type, Stream stream, Values values)
    : state_(new State{open_device(stream), config, values}) {
  LayerConfig& own = state_->config;
  if (own.kv_heads == 0) own.kv_heads = own.heads;
  if (own.v_dim == 0) own.v_dim = own.dim;
  require(own.heads >= 1, "the layer has ", own.heads, " heads; expected 1 or more");
  // An empty call refuses a bad configuration now, and not at the first step.
  const auto empty = [&](Index heads, Index dim) {
    return Tensor{nullptr, type, {0, 0, heads, dim}};
  };
  Call call{};
  call.q = empty(own.heads, own.dim);
  call.k = empty(own.kv_heads, own.dim);
  call.v = empty(own.kv_heads, own.v_dim);
  call.options = own.options;
  for (const BlockSizes blocks : {own.forward_blocks, own.backward_blocks}) {
    call.blocks = blocks;
    refuse_unsupported(call);
  }
  state_->configured = std::make_unique<HostArguments>(*state_->device, call, AnyMask());
  own.options = state_->configured->call.options;
  call.options.positions = {};
  validate_inputs(call);
}

Layer::Layer(Layer&& other) noexcept = default;
Layer& Layer::operator=(Layer&& other) noexcept = default;
Layer::~Layer() = default;

Tensor Layer::forward(const Call& inputs, const LayerStep& step, bool is_training) {
  require(state_ != nullptr, "the layer was moved from");
  Device& device = *state_->device;
  const LayerConfig& config = state_->config;
  check_heads("q", inputs.q, config.heads, config.dim);
  check_heads("k", inputs.k, config.kv_heads, config.dim);
  check_heads("v", inputs.v, config.kv_heads, config.v_dim);
  require(step.batch == 1 || step.batch == inputs.q.shape.batch, "LayerStep::batch is ", step.batch,
          ", but q has ", inputs.q.shape.batch, " rows");
  Call given = inputs;
  given.options = config.options;
  given.options.positions = step.positions.value_or(config.options.positions);
  auto arguments = std::make_unique<HostArguments>(device, given, step.mask);
  Call& call = arguments->call;
  validate_inputs(call);

  // Into new memory, since the last output may be an input, and a refusal must not lose it.
  OwnedTensors owned;
  call.out = owned.add(device, call.q.type, output_shape(call));
  if (is_training)
    call.lse = owned.add(device, call.q.shape.batch * call.heads() * call.q.shape.seq);
  run_pass(device, *arguments, nullptr, state_->values);
  const Tensor result = call.out;
  if (is_training) {
    for (Tensor* tensor : {&call.q, &call.k, &call.v}) *tensor = owned.add_copy(device, *tensor);
    call.bias = owned.add_copy(device, call.bias);
    const Span<float> sinks = owned.add(device, call.sinks.logits.size());
    device.copy(call.sinks.logits.data(), sinks.data(), sinks.size() * Index{sizeof(float)});
    call.sinks.logits = sinks;
    if (!arguments->parts.is_whole) arguments->mask = lasting_mask(call, arguments->mask);
  }
  state_->has_bias_gradient = step.bias_gradient && call.bias.given() && !call.additive_mask;
  state_->step = is_training ? std::move(arguments) : nullptr;
  state_->of_step = std::move(owned);
  return result;
}

GradientCall Layer::backward(const Tensor& d_out) {
  require(state_ != nullptr && state_->step != nullptr,
          "backward needs a forward in training mode before it");
  Device& device = *state_->device;
  const Call& call = state_->step->call;
  OwnedTensors owned;
  const GradientCall d{.out = d_out,
                       .q = owned.add(device, call.q.type, call.q.shape),
                       .k = owned.add(device, call.q.type, call.k.shape),
                       .v = owned.add(device, call.q.type, call.v.shape),
                       .bias = state_->has_bias_gradient
                                   ? owned.add(device, ElementType::f32, call.bias.shape)
                                   : PairTensor(),
                       .sinks = owned.add(device, call.sinks.logits.size())};
  run_pass(device, *state_->step, &d, state_->values);
  state_->of_gradients = std::move(owned);
  return d;
}

}  // namespace flashway::detail::cudnn
