// GGML_OP_FLASH_ATTN_EXT as calls of forward. It uses only ggml's public header.
#pragma once

#include <ggml.h>

#include <array>
#include <bit>
#include <cmath>
#include <type_traits>
#include <vector>

#include "setting.h"
#include "tensors.h"

namespace flashway::ggml {

static_assert(std::is_same_v<decltype(ggml_flash_attn_ext),
                             ggml_tensor*(ggml_context*, ggml_tensor*, ggml_tensor*, ggml_tensor*,
                                          ggml_tensor*, float, float, float)>,
              "flashway does not know this ggml: ggml_flash_attn_ext has other arguments");

/// ggml's ALiBi is a slope for each head times the mask, which holds minus the distances.
inline std::vector<float> alibi_slopes(float max_bias, Index heads) {
  std::vector<float> slopes;
  const auto power_of_two = static_cast<Index>(std::bit_floor(detail::to_size(heads)));
  for (Index head = 0; max_bias > 0 && head < heads; ++head) {
    // The heads past a power of two get slopes halfway between those of the others.
    const float step = head < power_of_two ? static_cast<float>(head + 1)
                                           : static_cast<float>(head - power_of_two) + 0.5f;
    slopes.push_back(std::exp2(-max_bias * step / static_cast<float>(power_of_two)));
  }
  return slopes;
}

/// The operation's inputs and parameters, by their numbers in ggml.
enum Source { queries, keys, values, mask, sinks, kv_rows, known_sources };
enum Parameter { scale, max_bias, soft_cap, precision, most_visible_keys, known_parameters };

inline float parameter(const ggml_tensor& op, Parameter which) {
  return std::bit_cast<float>(op.op_params[which]);
}

/// Whether Q has an error of 8 bits in ggml's own run, beside which that of int16 does not show.
/// Its kernel rounds Q so for these keys, and a product with quantised weights rounds its input so.
inline bool has_coarse_queries(const ggml_tensor& op) {
  const ggml_type key_type = op.src[keys]->type;
  if (ggml_is_quantized(key_type) || key_type == GGML_TYPE_BF16) return true;
  // The views, the bias, the norm and the rotation that lie between take a few steps each.
  const ggml_tensor* source = op.src[queries];
  for (int step = 0; step < 12 && source != nullptr; ++step, source = source->src[0]) {
    if (source->op == GGML_OP_MUL_MAT) return ggml_is_quantized(source->src[0]->type);
  }
  return false;
}

/// Rounds no more coarsely than ggml's own kernel does.
inline Precision precision_for(const ggml_tensor& op, detail::Call call) {
  const auto caches_in = [&](detail::ElementType type) {
    return call.k.type == type && call.v.type == type;
  };
  // ggml rounds Q to bf16 beside such keys. Arm gains nothing from int16, and AMX is faster.
  if (caches_in(detail::ElementType::bf16)) {
    call.options.precision = Precision::bf16;
    if (HWY_ARCH_ARM_A64 || detail::arithmetic_on_this_cpu(call, detail::Stage::forward).on_amx)
      return Precision::bf16;
  }
  // Under int16, decoding from f16 rounds only Q, and only to f16.
  const bool decodes =
      call.q.shape.seq * call.heads() <= detail::most_decode_rows * call.k.shape.heads;
  const bool may_round = (decodes && caches_in(detail::ElementType::f16)) || has_coarse_queries(op);
  return may_round ? Precision::int16 : Precision::tensor;
}

/// `precision` needs no reading, as all sums are float, and `most_visible_keys` is only a hint.
inline detail::Call call_of(const ggml_tensor& op, Span<const float> slopes) {
  refuse_what_is_new(op, known_sources, known_parameters);
  require(op.src[queries]->type == GGML_TYPE_F32, "Q is ", ggml_type_name(op.src[queries]->type),
          "; expected f32");

  // Under kv_rows, each row of K and V is a page of one token.
  const ggml_tensor* const table = op.src[kv_rows];
  const std::array kv_axes = table != nullptr ? std::array{1, 3, 2, 0} : std::array{3, 1, 2, 0};
  detail::Call call{};
  call.q = tensor_of<Axes>(*op.src[queries], {3, 1, 2, 0});
  call.k = tensor_of<Axes>(*op.src[keys], kv_axes);
  call.v = tensor_of<Axes>(*op.src[values], kv_axes);
  call.out = tensor_of<Axes>(op, {3, 2, 1, 0});
  call.options = {.scale = parameter(op, scale), .soft_cap = parameter(op, soft_cap)};
  call.mask_traits = Full::traits();
  if (table != nullptr) {
    require(table->type == GGML_TYPE_I32 && ggml_is_contiguous(table),
            "kv_rows is not a contiguous tensor of i32");
    call.page_table = {static_cast<const std::int32_t*>(table->data), ggml_nelements(table)};
    call.pages_per_row = table->ne[0];
  }
  if (const ggml_tensor* const logits = op.src[sinks]) {
    require(logits->type == GGML_TYPE_F32 && ggml_is_contiguous(logits),
            "the sinks are not a contiguous tensor of f32");
    call.sinks = {{static_cast<const float*>(logits->data), call.heads()}, /*per_head=*/true};
  }
  if (op.src[mask] != nullptr) {
    call.bias = tensor_of<PairAxes>(*op.src[mask], {3, 2, 1, 0});
    narrow(call.bias, &PairAxes::queries, 0, call.q.shape.seq);  // It may have spare rows.
    narrow(call.bias, &PairAxes::keys, 0, key_axis(call));
    call.take_bias_as_additive_mask(slopes);
  }
  return call;
}

inline detail::Call one_batch_row(detail::Call call, Index row) {
  narrow(call.q, &Axes::batch, row);
  narrow(call.out, &Axes::batch, row);
  narrow(call.bias, &PairAxes::batch, row % call.bias.shape.batch);
  if (call.paged()) {
    const auto* const table =
        static_cast<const std::int32_t*>(detail::Access::state(call.page_table).data);
    call.page_table = {table + row * pages_per_row(call), pages_per_row(call)};
  } else {
    narrow(call.k, &Axes::batch, row);
    narrow(call.v, &Axes::batch, row);
  }
  return call;
}

inline detail::Call one_head(detail::Call call, Index head) {
  const Index heads = call.heads();
  const auto own = [&](Span<const float> list) {
    return list.empty() ? list : Span<const float>(&list[head], 1);
  };
  call.sinks.logits = own(call.sinks.logits);
  for (detail::Tensor* tensor : {&call.q, &call.k, &call.v, &call.out}) {
    narrow(*tensor, &Axes::heads, head * tensor->shape.heads / heads);
  }
  if (call.bias.given()) {
    narrow(call.bias, &PairAxes::heads, head % call.bias.shape.heads);
    call.take_bias_as_additive_mask(own(call.bias_factors()));
  }
  return call;
}

/// ggml repeats a mask that has fewer rows or heads than Q in turns, and lets V have other heads
/// than K. No view expresses either, so those calls go a row or a head at a time.
inline void run(const detail::Call& call) {
  const auto takes_turns = [](Index size, Index all) { return 1 < size && size < all; };
  if (takes_turns(call.bias.shape.batch, call.q.shape.batch)) {
    for (Index row = 0; row < call.q.shape.batch; ++row) run(one_batch_row(call, row));
  } else if (takes_turns(call.bias.shape.heads, call.heads()) ||
             call.k.shape.heads != call.v.shape.heads) {
    for (Index head = 0; head < call.heads(); ++head) run(one_head(call, head));
  } else {
    const Full all;
    detail::run_forward(call, detail::erase_mask(all, detail::validate_forward(call)));
  }
}

/// Throws Error for an operation that it does not serve.
inline void flash_attn_ext(const ggml_tensor& op, const Setting& setting, Executor& threads,
                           Workspace& workspace) {
  const std::vector<float> slopes = alibi_slopes(parameter(op, max_bias), op.src[queries]->ne[2]);
  detail::Call call = call_of(op, slopes);
  if (!setting.is_exact) call.options.precision = precision_for(op, call);
  call.options.executor = &threads;
  call.options.workspace = &workspace;
  run(call);
}

}  // namespace flashway::ggml
