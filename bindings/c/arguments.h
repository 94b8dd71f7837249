// Turns the C structs into the library's own description of a call.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <utility>

#include "flashway/c_api.h"
#include "flashway/flashway.h"

// NOLINTBEGIN(readability-identifier-naming): C's names.
struct flashway_mask {
  flashway::AnyMask mask;
};

struct flashway_workspace {
  flashway::Workspace workspace;
};

struct flashway_team {
  flashway::Executor& executor;
};
// NOLINTEND(readability-identifier-naming)

namespace flashway::c {

using detail::require;

template <class T>
T& not_null(const char* name, T* pointer) {
  require(pointer != nullptr, name, " is a null pointer");
  return *pointer;
}

/// A struct of any release. An earlier one has `first_size` bytes or more, and lacks fields that
/// are then 0. A later one may set no field that this one lacks.
template <class Struct>
Struct read_struct(const char* name, const Struct* given, std::size_t first_size = sizeof(Struct)) {
  const std::size_t size = not_null(name, given).size;
  require(first_size <= size && size <= 4096 && size % alignof(Struct) == 0, name, ".size is ",
          size, "; expected the struct's sizeof");
  const std::size_t known = std::min(size, sizeof(Struct));
  const auto unknown =
      std::span(reinterpret_cast<const unsigned char*>(given), size).subspan(known);
  require(std::all_of(unknown.begin(), unknown.end(), [](unsigned char byte) { return byte == 0; }),
          name, " sets a field that this version of the library does not have");
  Struct whole{};
  std::memcpy(&whole, given, known);
  return whole;
}

inline flashway_inputs read(const flashway_inputs* given) {
  return read_struct("inputs", given, offsetof(flashway_inputs, bias_is_additive_mask));
}
inline flashway_outputs read(const flashway_outputs* given) {
  return read_struct("outputs", given);
}
inline flashway_gradients read(const flashway_gradients* given) {
  return read_struct("gradients", given);
}
inline flashway_options read(const flashway_options* given) {
  if (given == nullptr) return {};
  return read_struct("options", given, offsetof(flashway_options, team));
}

/// The library checks the range of its enums, once they fit its type.
template <class Enum>
Enum enum_of(const char* name, std::int64_t value) {
  require(std::in_range<int>(value), name, " is ", value, "; expected one of its constants");
  return static_cast<Enum>(value);
}

template <class Shape>
Shape axes_of(const std::int64_t (&values)[4]) {
  return {values[0], values[1], values[2], values[3]};
}

template <class Shape = Axes>
detail::Erased<Shape> tensor_of(const char* name, const flashway_tensor& tensor) {
  require(FLASHWAY_F32 <= tensor.type && tensor.type <= FLASHWAY_F16, name, " has type ",
          tensor.type, "; expected FLASHWAY_F32, FLASHWAY_BF16 or FLASHWAY_F16");
  return detail::erase(tensor.data, static_cast<detail::ElementType>(tensor.type),
                       axes_of<Shape>(tensor.shape), axes_of<Shape>(tensor.strides));
}

inline bool is_block_format(std::int64_t type) {
  return FLASHWAY_Q8_0 <= type && type <= FLASHWAY_IQ4_NL;
}

/// The type that one of those constants stands for.
inline detail::ElementType block_format_of(std::int64_t type) {
  return static_cast<detail::ElementType>(type - FLASHWAY_Q8_0 +
                                          static_cast<int>(detail::ElementType::q8_0));
}

inline detail::Tensor keys_or_values_of(const char* name, const flashway_tensor& tensor) {
  if (!is_block_format(tensor.type)) return tensor_of(name, tensor);
  return detail::erase(tensor.data, block_format_of(tensor.type), axes_of<Axes>(tensor.shape),
                       axes_of<Axes>(tensor.strides));
}

inline Ints ints_of(const char* name, const flashway_ints& list) {
  if (list.type == FLASHWAY_I32) return {static_cast<const std::int32_t*>(list.data), list.count};
  if (list.type == FLASHWAY_I64) return {static_cast<const std::int64_t*>(list.data), list.count};
  require(list.type == 0 && list.count == 0 && list.data == nullptr, name, " has type ", list.type,
          "; expected FLASHWAY_I32 or FLASHWAY_I64");
  return {};
}

/// For a list that may be left out. A count that was forgotten must not pass for that.
inline Ints optional_ints_of(const char* name, const flashway_ints& list) {
  const Ints values = ints_of(name, list);
  require(list.data == nullptr || list.count != 0, name, " has data but a count of 0");
  return values;
}

inline Span<const float> optional_floats_of(const char* name, const float* data, Index count) {
  require(data == nullptr || count != 0, name, " is given with a count of 0");
  return {data, count};
}

inline PerRow per_row_of(const char* name, std::int64_t value, const flashway_ints& list) {
  const Ints values = ints_of(name, list);
  if (list.type == 0) return value;
  require(value == 0, name, " is given beside the single value ", value, "; expected only one");
  return values;
}

inline const AnyMask& mask_of(const flashway_mask* handle) {
  static const AnyMask full;
  return handle != nullptr ? handle->mask : full;
}

/// A value for each row of a tensor, if the pointer is not null.
template <class Float>
Span<Float> rows_of(Float* values, const detail::Tensor& tensor) {
  const Axes& shape = tensor.shape;
  if (values == nullptr) return {};
  return {values,
          detail::checked_product({shape.batch, shape.heads, shape.seq}, "the size of lse")};
}

inline detail::PartialResult result_of(const flashway_outputs& outputs) {
  const detail::Tensor out = tensor_of("out", outputs.out);
  return {out, rows_of(outputs.lse, out)};
}

inline Positions positions_of(const flashway_options& o) {
  const PerRow q = per_row_of("q_offsets", o.q_offset, o.q_offsets);
  const PerRow kv = per_row_of("kv_offsets", o.kv_offset, o.kv_offsets);
  if (o.positions == FLASHWAY_POSITIONS_OFFSET) return Positions::offset(q, kv);
  require(o.q_offset == 0 && o.q_offsets.type == 0,
          "a query offset needs FLASHWAY_POSITIONS_OFFSET");
  if (o.positions == FLASHWAY_POSITIONS_BOTTOM_RIGHT) return Positions::bottom_right(kv);
  require(o.positions == FLASHWAY_POSITIONS_UNSTATED, "positions is ", o.positions,
          "; expected one of its constants");
  require(o.kv_offset == 0 && o.kv_offsets.type == 0, "a key offset needs positions to be stated");
  return {};
}

class CallersThreads final : public Executor {
 public:
  explicit CallersThreads(const flashway_options& options) : options_(options) {
    const bool has_callback = options.run_jobs != nullptr;
    require(has_callback ? 1 <= options.threads && options.threads <= detail::max_threads
                         : options.threads == 0 || options.threads == 1,
            "threads is ", options.threads, "; expected 0 or 1, or with run_jobs 1 to ",
            detail::max_threads);
    require(options.team == nullptr || options.threads == 0,
            "team is given beside threads; expected only one");
  }

  Executor* if_asked_for() {
    if (options_.team != nullptr) return &options_.team->executor;
    return options_.threads > 0 ? this : nullptr;
  }

  int threads() const override { return static_cast<int>(options_.threads); }

  void run(int count, const std::function<void(int)>& job) override {
    using Job = std::function<void(int)>;
    options_.run_jobs(
        options_.run_context, count, [](void* context, int i) { (*static_cast<Job*>(context))(i); },
        const_cast<Job*>(&job));
  }

 private:
  const flashway_options& options_;
};

/// What Options points to.
struct Settings {
  flashway_options given;
  CallersThreads threads{given};
  std::optional<ScoreFunction> score{};

  explicit Settings(const flashway_options* options) : given(read(options)) {
    const auto bound = [context = given.score_context](flashway_score function) {
      return [=](float logit, Index sequence, Index head, Index query, Index key) {
        return function(context, logit, sequence, head, query, key);
      };
    };
    if (given.score_derivative != nullptr) {
      require(given.score != nullptr, "score_derivative is given without score");
      score.emplace(bound(given.score), bound(given.score_derivative));
    } else if (given.score != nullptr) {
      score.emplace(bound(given.score));
    }
  }
  Settings(const Settings&) = delete;
  Settings& operator=(const Settings&) = delete;

  const AnyMask& mask() const { return mask_of(given.mask); }

  Options options() {
    const flashway_options& o = given;
    require(!(o.dropout_rate > 0) || o.dropout_seed != 0, "dropout_rate is given but dropout_seed ",
            "is 0; expected another seed, which differs for each layer and each step");
    return {.scale = o.scale != nullptr ? std::optional(*o.scale) : std::nullopt,
            .soft_cap = o.soft_cap,
            .bias_order = enum_of<BiasOrder>("bias_order", o.bias_order),
            .alibi_slopes = optional_floats_of("alibi_slopes", o.alibi_slopes, o.alibi_slope_count),
            .dropout = {o.dropout_rate, o.dropout_seed},
            .positions = positions_of(o),
            .precision = enum_of<Precision>("precision", o.precision),
            .executor = threads.if_asked_for(),
            .workspace = o.workspace != nullptr ? &o.workspace->workspace : nullptr,
            .score = score ? &*score : nullptr};
  }
};

inline void refuse_option(bool is_given, const char* name, const char* call) {
  require(!is_given, "the options have ", name, ", which ", call, " does not take");
}

inline void refuse_options_of_attention(const flashway_options& o, const char* call) {
  refuse_option(o.soft_cap != 0, "soft_cap", call);
  refuse_option(o.dropout_rate != 0 || o.dropout_seed != 0, "dropout", call);
  refuse_option(o.bias_order != 0, "bias_order", call);
  refuse_option(o.alibi_slopes != nullptr || o.alibi_slope_count != 0, "alibi_slopes", call);
  refuse_option(o.precision != 0, "precision", call);
  refuse_option(o.q_block != 0 || o.kv_block != 0, "a block size", call);
  refuse_option(o.score != nullptr, "a score function", call);
}

/// For flashway_inputs or flashway_indexer_inputs.
template <class AnyInputs>
detail::LengthsState lengths_of(const AnyInputs& in) {
  require(in.packed == 0 || (in.q_ends.count == 0 && in.kv_ends.count == 0),
          "packed sequences were given ends; expected only beginnings");
  return {{optional_ints_of("q_begins", in.q_begins), optional_ints_of("q_ends", in.q_ends)},
          {optional_ints_of("kv_begins", in.kv_begins), optional_ints_of("kv_ends", in.kv_ends)},
          in.packed != 0};
}

/// A width of 0 is stated only by a table that has no entries.
inline std::optional<Index> pages_per_row_of(const flashway_inputs& in) {
  if (in.pages_per_row == 0 && in.page_table.type == 0) return std::nullopt;
  require(in.pages_per_row != 0 || in.page_table.data == nullptr,
          "page_table is given without pages_per_row, its width, which is never guessed");
  return in.pages_per_row;
}

inline detail::Call call_of(const flashway_inputs& in, const flashway_outputs& outputs,
                            Settings& settings) {
  require(in.bias_is_relative != 0 || in.bias_before == 0, "bias_before needs bias_is_relative");
  const detail::PartialResult result = result_of(outputs);
  detail::Call call{
      .q = tensor_of("q", in.q),
      .k = keys_or_values_of("k", in.k),
      .v = keys_or_values_of("v", in.v),
      .bias = tensor_of<PairAxes>("bias", in.bias),
      .sinks = {optional_floats_of("sinks", in.sinks, in.sink_count), in.sinks_shared == 0},
      .lengths = lengths_of(in),
      .page_table = ints_of("page_table", in.page_table),
      .pages_per_row = pages_per_row_of(in),
      .out = result.out,
      .lse = result.lse,
      .options = settings.options(),
      .blocks = {settings.given.q_block, settings.given.kv_block},
      .mask_traits = settings.mask().traits(),
      .bias_before = in.bias_is_relative != 0 ? std::optional(in.bias_before) : std::nullopt};
  if (in.bias_is_additive_mask != 0) {
    require(in.bias_is_relative == 0, "the bias is both relative and an additive mask");
    const float* const factors = in.bias_head_factors;
    call.take_bias_as_additive_mask({factors, factors != nullptr ? call.heads() : 0});
  } else {
    require(in.bias_head_factors == nullptr, "bias_head_factors needs bias_is_additive_mask");
  }
  return call;
}

inline detail::Call logits_of(const flashway_inputs& in, const float* lse, Settings& settings) {
  detail::Call call = call_of(in, {}, settings);
  if (!call.v.given()) call.v = call.k;
  call.lse = rows_of(const_cast<float*>(lse), call.q);
  return call;
}

inline detail::PairTensor weights_of(const flashway_tensor* weights) {
  return tensor_of<PairAxes>("weights", not_null("weights", weights));
}

inline detail::GradientCall gradients_of(const flashway_gradients& d, const detail::Call& call) {
  require(d.sinks == nullptr || !call.sinks.logits.empty(),
          "the gradient of the sinks is asked for, but the inputs have none");
  return {tensor_of("the gradient of out", d.out),
          rows_of(d.lse, call.out),
          tensor_of("the gradient of q", d.q),
          tensor_of("the gradient of k", d.k),
          tensor_of("the gradient of v", d.v),
          tensor_of<PairAxes>("the gradient of the bias", d.bias),
          {d.sinks, d.sinks != nullptr ? call.sinks.logits.size() : 0}};
}

}  // namespace flashway::c
