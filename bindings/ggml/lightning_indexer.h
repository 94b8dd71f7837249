// GGML_OP_LIGHTNING_INDEXER as a call of key_scores. It uses only ggml's public header.
#pragma once

#include <ggml.h>

#include "flashway/indexer.h"
#include "setting.h"
#include "tensors.h"

namespace flashway::ggml {

/// Throws Error for an operation that it does not serve.
inline void lightning_indexer(const ggml_tensor& op, const Setting& /*setting*/, Executor& threads,
                              Workspace& workspace) {
  enum Operand { q, k, weights, additive_mask, sources };
  refuse_what_is_new(op, sources, 0);
  require(op.type == GGML_TYPE_F32 && op.src[additive_mask] != nullptr,
          "the indexer has another form in this ggml");
  const detail::IndexerCall call{
      .q = tensor_of<Axes>(*op.src[q], {3, 2, 1, 0}),
      .k = tensor_of<Axes>(*op.src[k], {3, 2, 1, 0}),
      .weights = tensor_of<Axes>(*op.src[weights], {3, 1, 0, 2}),
      .options = {.executor = &threads, .workspace = &workspace},
      .mask_traits = Full::traits(),
      .additive_mask = tensor_of<PairAxes>(*op.src[additive_mask], {3, 2, 1, 0})};
  const detail::PairTensor result = tensor_of<PairAxes>(op, {3, 2, 1, 0});
  const PairView<float> scores(static_cast<float*>(op.data), result.shape, result.strides);
  const Full all;
  detail::run_key_scores(call, scores, detail::erase_mask(all, detail::validate(call, scores)));
}

}  // namespace flashway::ggml
