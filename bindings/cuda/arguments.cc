#include "arguments.h"

#include <cstdint>
#include <cstring>

namespace flashway::detail::cudnn {
namespace {

template <class Shape>
Array erased_array(const Erased<Shape>& tensor) {
  const Type type = tensor.type == ElementType::f32    ? Type::f32
                    : tensor.type == ElementType::bf16 ? Type::bf16
                                                       : Type::f16;
  return {tensor.data, type, as_array(tensor.shape), as_array(tensor.strides)};
}

/// cuDNN loads 16 bytes at a time, and gives wrong results or faults where it cannot. A head size
/// that has to be padded is copied anyway, and so may have any layout.
void check_alignment(const char* name, const Tensor& tensor) {
  if (tensor.data == nullptr || is_empty(tensor.shape) || tensor.shape.dim % chunk != 0) return;
  const Four sizes = as_array(tensor.shape), strides = as_array(tensor.strides);
  bool is_aligned = reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0;
  for (std::size_t axis = 0; axis < 3; ++axis)
    is_aligned &= sizes[axis] == 1 || (strides[axis] > 0 && strides[axis] % chunk == 0);
  require(is_aligned && strides[3] == 1, name, " starts ",
          reinterpret_cast<std::uintptr_t>(tensor.data) % 16,
          " bytes past a 16-byte boundary and has strides ", tensor.strides,
          ", which cuDNN would misread; expected such a boundary, a last stride of 1, and others ",
          "that are positive multiples of 8");
}

}  // namespace

Array array_of(const Tensor& tensor) { return erased_array(tensor); }
Array array_of(const PairTensor& tensor) { return erased_array(tensor); }

HostArguments::HostArguments(Device& device, const Call& given, AnyMask given_mask)
    : call(given), mask(std::move(given_mask)) {
  LengthsState& lengths = call.lengths;
  PositionsState& positions = Access::state(call.options.positions);
  for (Ints* list :
       {&lengths.q.begins, &lengths.q.ends, &lengths.kv.begins, &lengths.kv.ends,
        &Access::state(positions.q).values, &Access::state(positions.kv).values, &call.page_table})
    keep(device, *list);
  if (const Span<const float> factors = call.bias_factors(); !factors.empty() && factors.data()) {
    const void* const kept = keep(device, factors.data(), factors.size() * Index{sizeof(float)});
    call.take_bias_as_additive_mask({static_cast<const float*>(kept), factors.size()});
  }

  parts.add(mask);
  if (!parts.segments) return;
  for (Ints* ids : {&parts.segments->q, &parts.segments->kv}) {
    require(
        parts.is_whole || ids->empty() || device.place_of(Access::state(*ids).data) == Place::host,
        "the segment ids are on the GPU, beside a mask that is read on the host; expected ",
        "ids in host memory");
    keep(device, *ids);
  }
  if (parts.is_whole) mask = parts.band & *parts.segments;
}

const void* HostArguments::keep(Device& device, const void* data, Index bytes) {
  std::byte* const copy = copies_.emplace_back(to_size(bytes)).data();
  // A copy through the stream would wait for the GPU's work so far.
  if (device.place_of(data) == Place::host) return std::memcpy(copy, data, to_size(bytes));
  device.copy(data, copy, bytes);
  return copy;
}

void HostArguments::keep(Device& device, Ints& list) {
  IntsState& state = Access::state(list);
  if (state.size > 0) state.data = keep(device, state.data, state.size * state.element_bytes);
}

void refuse_unsupported(const Call& call) {
  const Options& options = call.options;
  const bool has_bias_before_cap =
      call.bias.given() && options.soft_cap != 0 && options.bias_order != BiasOrder::after_cap;
  for (const auto& [is_asked, what] :
       {std::pair{call.q.type == ElementType::f32, "float tensors; expected bf16 or f16"},
        {options.dropout.rate != 0, "dropout, as cuDNN's would not match Dropout::keeps"},
        {!options.alibi_slopes.empty(), "alibi_slopes"},
        {call.bias_before.has_value(), "Bias::relative"},
        {options.score != nullptr, "a ScoreFunction"},
        {has_bias_before_cap, "a bias before the soft cap; expected BiasOrder::after_cap"},
        {options.scale.value_or(1) <= 0, "a scale of 0 or below"},
        {options.executor != nullptr, "an Executor"},
        {options.workspace != nullptr, "a Workspace"},
        {call.blocks.q != 0 || call.blocks.kv != 0, "block sizes"}})
    require(!is_asked, "the GPU back end does not take ", what);
}

void check_memory(const Device& device, const Call& call, const GradientCall& d) {
  const auto check_place = [&](const char* name, const void* data, bool is_unused) {
    const Place place = is_unused ? Place::this_device : device.place_of(data);
    require(place == Place::this_device, name, " is in ",
            place == Place::host ? "host memory" : "the memory of another GPU",
            "; expected that of the current GPU");
  };
  for (const auto& [name, tensor] : {std::pair{"q", &call.q},
                                     {"k", &call.k},
                                     {"v", &call.v},
                                     {"out", &call.out},
                                     {"Gradients::out", &d.out},
                                     {"Gradients::q", &d.q},
                                     {"Gradients::k", &d.k},
                                     {"Gradients::v", &d.v}}) {
    check_place(name, tensor->data, is_empty(tensor->shape));
    check_alignment(name, *tensor);
  }
  check_place("the bias", call.bias.data, is_empty(call.bias.shape));
  check_place("Gradients::bias", d.bias.data, is_empty(d.bias.shape));
  check_place("lse", call.lse.data(), call.lse.empty());
  check_place("the list of sinks", call.sinks.logits.data(), call.sinks.logits.empty());
  check_place("Gradients::sinks", d.sinks.data(), d.sinks.empty());
}

}  // namespace flashway::detail::cudnn
