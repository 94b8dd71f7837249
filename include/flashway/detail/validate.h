// Refuses a bad call before anything is written.
#pragma once

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <limits>

#include "flashway/detail/entry.h"
#include "flashway/detail/sequence_checks.h"
#include "flashway/detail/sequences.h"
#include "flashway/detail/tensor_checks.h"

namespace flashway::detail {

inline void check_keys_or_values(const char* name, const Tensor& tensor, ElementType q) {
  require(q == tensor.type || q == ElementType::f32, "q is ", format_of(q).name, " and ", name,
          " is ", format_of(tensor.type).name, "; expected the same type, or q in f32");
  check_whole_blocks(name, tensor);
}

inline void check_tensors(const Call& call) {
  check_keys_or_values("k", call.k, call.q.type);
  check_keys_or_values("v", call.v, call.q.type);
  check_input("q", call.q);
  check_input("k", call.k);
  const Axes& q = call.q.shape;
  const Axes& k = call.k.shape;
  for (const auto& [name, dim] : {std::pair{"q", q.dim}, std::pair{"v", call.v_dim()}}) {
    require(1 <= dim && dim <= max_head_dim, name, " has head size ", dim, "; expected 1 to ",
            max_head_dim);
  }
  for (const auto& [name, seq] : {std::pair{"q", q.seq}, std::pair{"k", k.seq}}) {
    require(seq <= max_seq, name, " has ", seq, " tokens; expected at most ", max_seq);
  }
  require(k.heads >= 1 && q.heads % k.heads == 0, "q has ", q.heads, " heads and k has ", k.heads,
          "; expected k's to be 1 or more and to divide q's");
  check_input("k", call.k, {call.paged() ? k.batch : q.batch, k.seq, k.heads, q.dim});
  check_input("v", call.v, {k.batch, k.seq, k.heads, call.v_dim()});
}

/// Whether the mask shows a pair of the tile, which an additive mask then does not hide.
inline bool sees_any(const Call& call, const ErasedMask& mask, const MaskTile& tile) {
  if (exact_visibility(mask, tile) == Visibility::hidden) return false;
  if (!call.additive_mask || !call.bias.given()) return true;
  bool any = false;
  for_each_part(tile, {1, 1}, [&](const MaskTile& pair) {
    const float value = call.bias.load(pair.batch, pair.head, pair.queries.index, pair.keys.index);
    any = any ||
          (!(value <= call.hiding_bias()) && exact_visibility(mask, pair) != Visibility::hidden);
  });
  return any;
}

/// Whether any query of a sequence sees a key of these columns of its pages.
inline bool sees_columns(const Call& call, const ErasedMask& mask, const Sequence& sequence,
                         Range columns) {
  const Index first = page_slot(call, sequence, sequence.keys.index);
  const Index begin = std::max<Index>(0, columns.begin * call.k.shape.seq - first);
  const Index end = std::min(sequence.keys.count, columns.end * call.k.shape.seq - first);
  const bool heads_differ = call.mask_traits.reads_head || call.bias.shape.heads > 1;
  const Index heads = heads_differ ? call.heads() : std::min<Index>(1, call.heads());
  for (Index head = 0; head < heads && sequence.queries.count > 0; ++head) {
    const MaskTile tile{sequence.batch, sequence.number, head, sequence.queries,
                        sequence.keys.slice(begin, end - begin)};
    if (sees_any(call, mask, tile)) return true;
  }
  return false;
}

/// The first of these columns whose entry names no page, or their end.
inline Index first_without_page(const Call& call, const Sequence& sequence, Range columns) {
  const Index row = page_entry(call, sequence, 0);
  const std::size_t pages = to_size(call.k.shape.batch);
  return with_typed_ints(Access::state(call.page_table), [&](auto table) {
    Index column = columns.begin;
    while (column < columns.end && static_cast<std::size_t>(table[row + column]) < pages) ++column;
    return column;
  });
}

FLASHWAY_ENTRY void validate_pages(const Call& call, const ErasedMask& mask) {
  for (Index number = 0; call.paged() && number < call.sequences(); ++number) {
    const Sequence sequence = sequence_at(call, number);
    const Range columns = columns_of(call, sequence);
    for (Range bad{columns.begin, columns.begin}; bad.end < columns.end;) {
      bad.begin = bad.end = first_without_page(call, sequence, {bad.end, columns.end});
      while (bad.end < columns.end && !is_page(call, page_at(call, sequence, bad.end))) ++bad.end;
      if (bad.size() == 0 || !sees_columns(call, mask, sequence, bad)) continue;
      while (bad.size() > 1 && !sees_columns(call, mask, sequence, {bad.begin, bad.begin + 1})) {
        ++bad.begin;
      }
      refuse("entry ", bad.begin, " of row ", number, " of the page table is ",
             page_at(call, sequence, bad.begin), "; expected 0 to ", call.k.shape.batch - 1);
    }
  }
}

inline void check_options(const Call& call) {
  const Options& options = call.options;
  require(!options.scale || std::isfinite(*options.scale), "scale is ", options.scale.value_or(0),
          "; expected a finite number");
  require(options.soft_cap == 0 || (options.soft_cap > 0 && std::isnormal(options.soft_cap)),
          "soft_cap is ", options.soft_cap, "; expected 0 (off) or a finite number from ",
          std::numeric_limits<float>::min(), " up");
  require(options.dropout.rate >= 0 && options.dropout.rate < 1, "the dropout rate is ",
          options.dropout.rate, "; expected 0 <= rate < 1");
  if (options.dropout.rate > 0 && !options.dropout.seed) refuse_dropout_without_seed();
  require(
      options.bias_order >= BiasOrder::after_cap && options.bias_order <= BiasOrder::before_scale,
      "bias_order is ", static_cast<int>(options.bias_order), "; expected a BiasOrder");
  require(options.precision >= Precision::tensor && options.precision <= Precision::int16,
          "precision is ", static_cast<int>(options.precision), "; expected a Precision");
  require(options.score == nullptr || Access::state(*options.score).loop != nullptr,
          "the ScoreFunction was moved from");
  require(call.blocks.q >= 0 && call.blocks.kv >= 0, "the block sizes are q ", call.blocks.q,
          " and kv ", call.blocks.kv, "; expected positive sizes, or 0 for automatic");
  if (const Index slopes = options.alibi_slopes.size(); slopes != 0) {
    const bool per_sequence = slopes > 0 && call.heads() > 0 && slopes % call.heads() == 0 &&
                              slopes / call.heads() == call.sequences();
    check_list("alibi_slopes", options.alibi_slopes, per_sequence ? slopes : call.heads(),
               "one for each query head, or as many for each sequence");
  }
  for (const float slope : options.alibi_slopes) {
    require(std::isfinite(slope), "an ALiBi slope is ", slope, "; expected a finite number");
  }
}

inline void check_bias(const Call& call, const MaskExtent& extent) {
  if (call.bias_before) {
    const Index entries = call.bias.shape.keys;
    require(entries >= 1 && entries <= max_position, "the table of a relative bias has ", entries,
            " entries; expected 1 or more");
    check_broadcast("the table of a relative bias", call.bias.shape,
                    {extent.batch, extent.heads, 1, entries});
    check_values("`before`, of a relative bias,", *call.bias_before, 1, -max_position,
                 max_position);
  } else if (call.bias.given()) {
    check_broadcast("the bias", call.bias.shape, pairs_of(extent));
  }
  if (call.bias.given()) check_input("the bias", call.bias);
  const Span<const float> factors = call.bias_factors();
  if (factors.empty()) return;
  check_list("the additive mask's head_factors", factors, call.heads(), "one for each query head");
  for (const float factor : factors) {
    require(factor > 0 && std::isfinite(factor), "a factor of the additive mask is ", factor,
            "; expected a finite number above 0");
  }
}

FLASHWAY_ENTRY MaskExtent validate_inputs(const Call& call) {
  const FloatMode mode;
  check_tensors(call);
  check_options(call);
  check_list_sizes(call);
  check_sequences(call);
  const MaskExtent extent = extent_of(call);
  check_bias(call, extent);
  const Index sinks = call.sinks.logits.size();
  require(sinks == 0 || (sinks > 0 && call.sinks.logits.data() != nullptr), "Sinks has ", sinks,
          " logits; expected a size from 0 up and a pointer that is not null");
  require(!call.sinks.per_head || (call.heads() == 0 ? sinks : sinks % call.heads()) == 0,
          "Sinks::per_head has ", sinks, " logits; expected a multiple of ", call.heads(),
          " heads");
  return extent;
}

inline Axes output_shape(const Call& call) {
  return {call.q.shape.batch, call.q.shape.seq, call.heads(), call.v_dim()};
}

FLASHWAY_ENTRY MaskExtent validate_forward(const Call& call) {
  const MaskExtent extent = validate_inputs(call);
  check_type("out", call.out.type, call.q.type, true);
  check_output("out", call.out, output_shape(call));
  if (!call.lse.empty()) check_per_row("lse", call.lse, call.q.shape);
  check_apart({{"out", call.out}, {"lse", call.lse}},
              {{"q", call.q},
               {"k", call.k},
               {"v", call.v},
               {"the bias", call.bias},
               {"the sinks", call.sinks.logits},
               {"head_factors", call.bias_factors()},
               {"alibi_slopes", call.options.alibi_slopes}});
  return extent;
}

FLASHWAY_ENTRY MaskExtent validate_backward(const Call& call, const GradientCall& d) {
  require(!call.paged(), "backward was given Pages; expected plain K and V, as pages may repeat");
  const MaskExtent extent = validate_inputs(call);
  require(call.options.precision != Precision::int8,
          "backward was given Precision::int8, which is for forward only");
  require(call.options.score == nullptr || Access::state(*call.options.score).has_derivative,
          "backward was given a ScoreFunction without a derivative");
  check_type("k, in backward,", call.k.type, call.q.type, false);
  check_type("v, in backward,", call.v.type, call.q.type, false);
  check_type("out", call.out.type, call.q.type, true);
  for (const Tensor* gradient : {&d.out, &d.q, &d.k, &d.v}) {
    if (gradient->given()) check_type("a gradient", gradient->type, call.q.type, false);
  }
  check_type("the bias's gradient", d.bias.type, ElementType::f32, false);
  check_input("out", call.out, output_shape(call));
  check_per_row("lse, which backward needs from forward,", call.lse, call.q.shape);
  check_input("Gradients::out", d.out, output_shape(call));
  if (!d.lse.empty()) check_per_row("Gradients::lse", d.lse, call.q.shape);
  if (d.q.given()) check_output("Gradients::q", d.q, call.q.shape);
  if (d.k.given()) check_output("Gradients::k", d.k, call.k.shape);
  if (d.v.given()) check_output("Gradients::v", d.v, call.v.shape);
  if (d.bias.given()) {
    require(call.bias.given(), "Gradients::bias is asked for, but the inputs have no bias");
    require(!call.additive_mask,
            "Gradients::bias is asked for, but an additive mask has none; expected a plain Bias");
    check_output("Gradients::bias", d.bias, call.bias.shape);
  }
  if (!d.sinks.empty()) {
    check_list("Gradients::sinks", d.sinks, call.sinks.logits.size(), "one for each sink");
  }
  check_apart({{"Gradients::q", d.q},
               {"Gradients::k", d.k},
               {"Gradients::v", d.v},
               {"Gradients::bias", d.bias},
               {"Gradients::sinks", d.sinks}},
              {{"q", call.q},
               {"k", call.k},
               {"v", call.v},
               {"the bias", call.bias},
               {"the sinks", call.sinks.logits},
               {"head_factors", call.bias_factors()},
               {"alibi_slopes", call.options.alibi_slopes},
               {"out", call.out},
               {"lse", call.lse},
               {"Gradients::out", d.out},
               {"Gradients::lse", d.lse}});
  return extent;
}

FLASHWAY_ENTRY MaskExtent validate_weights(const Call& call, const PairTensor& result) {
  const MaskExtent extent = validate_inputs(call);
  check_per_row("lse, which weights needs from forward,", call.lse, call.q.shape);
  check_type("the tensor of weights", result.type, ElementType::f32, false);
  check_broadcast("the tensor of weights", result.shape, pairs_of(extent));
  check_output("the tensor of weights", result, result.shape);
  check_apart({{"the tensor of weights", result}}, {{"q", call.q},
                                                    {"k", call.k},
                                                    {"v", call.v},
                                                    {"the bias", call.bias},
                                                    {"the sinks", call.sinks.logits},
                                                    {"head_factors", call.bias_factors()},
                                                    {"alibi_slopes", call.options.alibi_slopes},
                                                    {"lse", call.lse}});
  return extent;
}

inline void validate_merge(const PartialResult& total, const PartialResult& part) {
  const Axes& shape = total.out.shape;
  check_type("merge's first out", total.out.type, part.out.type, true);
  check_output("merge's first out", total.out, shape);
  require(shape.dim >= 1 && shape.dim <= max_head_dim, "merge's first out has head size ",
          shape.dim, "; expected 1 to ", max_head_dim);
  check_input("merge's second out", part.out, shape);
  check_per_row("merge's first lse", total.lse, shape);
  check_per_row("merge's second lse", part.lse, shape);
  check_apart({{"merge's first out", total.out}, {"merge's first lse", total.lse}},
              {{"its second out", part.out}, {"its second lse", part.lse}});
}

}  // namespace flashway::detail
