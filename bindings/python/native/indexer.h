// Runs a serialised call of the indexer, which has its weights where attention has v.
#pragma once

#include <cstdint>

#include "flashway/indexer.h"
#include "flashway/indexer/reference.h"
#include "request.h"

namespace flashway::python {

template <class T>
PairView<T> next_result(CallReader& reader, Type type, const MaskExtent& extent) {
  const Array& array = reader.array();
  const PairView<const T> view = array.pair_view<T>();
  require(array.type == type && view.shape().batch == extent.batch &&
              view.shape().queries == extent.queries,
          "the operator's arguments are not those that flashway's indexer made");
  return {const_cast<T*>(view.data()), view.shape(), view.strides()};
}

inline void run_indexer(codes::Step step, const Request& request, CallReader& reader) {
  using enum codes::Step;
  const detail::Call& given = request.call;
  const detail::IndexerCall call{given.q,
                                 given.k,
                                 given.v,
                                 given.lengths,
                                 {given.options.positions, given.options.executor},
                                 given.mask_traits};
  const MaskExtent extent = detail::validate_inputs(call);
  const auto mask = detail::erase_mask(request.mask, extent);
  if (step == top_keys || step == reference_top_keys) {
    const auto lists = next_result<std::int32_t>(reader, Type::int32, extent);
    detail::validate(call, lists);
    if (step == top_keys) return detail::run_top_keys(call, lists, mask);
    detail::NaiveIndexer(call, mask).top_keys(lists);
  } else if (step == key_scores) {
    const auto scores = next_result<float>(reader, Type::float32, extent);
    detail::validate(call, scores);
    detail::run_key_scores(call, scores, mask);
  } else if (step == reference_key_scores) {
    detail::NaiveIndexer(call, mask).key_scores(next_result<double>(reader, Type::float64, extent));
  }
}

}  // namespace flashway::python
