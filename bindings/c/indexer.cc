// The C interface's indexer.
#include "flashway/indexer.h"

#include "arguments.h"
#include "status.h"

namespace flashway::c {
namespace {

detail::IndexerCall indexer_call_of(const flashway_indexer_inputs* given, Settings& settings) {
  const flashway_indexer_inputs in = read_struct("inputs", given);
  refuse_options_of_attention(settings.given, "the indexer");
  refuse_option(settings.given.scale != nullptr, "scale", "the indexer");
  const Options options = settings.options();
  return {tensor_of("q", in.q),
          keys_or_values_of("k", in.k),
          tensor_of("weights", in.weights),
          lengths_of(in),
          {options.positions, options.executor, options.workspace},
          settings.mask().traits()};
}

template <class T>
PairView<T> view_of(const char* name, const flashway_tensor* given, std::int64_t type,
                    const char* type_name) {
  const flashway_tensor& tensor = not_null(name, given);
  require(tensor.type == type, name, " has type ", tensor.type, "; expected ", type_name);
  return {static_cast<T*>(tensor.data), axes_of<PairAxes>(tensor.shape),
          axes_of<PairAxes>(tensor.strides)};
}

}  // namespace
}  // namespace flashway::c

namespace c = flashway::c;
namespace detail = flashway::detail;

flashway_status flashway_top_keys(const flashway_indexer_inputs* inputs,
                                  const flashway_tensor* lists, const flashway_options* options) {
  return c::guarded([&] {
    c::Settings settings(options);
    const detail::IndexerCall call = c::indexer_call_of(inputs, settings);
    const auto result = c::view_of<std::int32_t>("lists", lists, FLASHWAY_I32, "FLASHWAY_I32");
    detail::run_top_keys(call, result,
                         detail::erase_mask(settings.mask(), detail::validate(call, result)));
  });
}

flashway_status flashway_key_scores(const flashway_indexer_inputs* inputs,
                                    const flashway_tensor* scores,
                                    const flashway_options* options) {
  return c::guarded([&] {
    c::Settings settings(options);
    const detail::IndexerCall call = c::indexer_call_of(inputs, settings);
    const auto result = c::view_of<float>("scores", scores, FLASHWAY_F32, "FLASHWAY_F32");
    detail::run_key_scores(call, result,
                           detail::erase_mask(settings.mask(), detail::validate(call, result)));
  });
}
