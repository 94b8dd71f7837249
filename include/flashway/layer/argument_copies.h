// Keeps a step's borrowed arguments from forward until backward.
#pragma once

#include <cstring>
#include <list>
#include <vector>

#include "flashway/detail/call.h"

namespace flashway::detail {

/// Owns copies of borrowed arguments. The views that it returns stay valid when it is moved.
class ArgumentCopies {
 public:
  Span<const float> copy(Span<const float> list) {
    return floats_.emplace_back(list.begin(), list.end());
  }

  Sinks copy(Sinks sinks) {
    Access::state(sinks).logits = copy(Access::state(sinks).logits);
    return sinks;
  }

  Lengths copy(Lengths lengths) {
    LengthsState& state = Access::state(lengths);
    for (Ints* list : {&state.q.begins, &state.q.ends, &state.kv.begins, &state.kv.ends}) {
      *list = copy_ints(*list);
    }
    return lengths;
  }

  Positions copy(Positions positions) {
    PositionsState& state = Access::state(positions);
    for (PerRow* offsets : {&state.q, &state.kv}) {
      if (const Ints& list = Access::state(*offsets).values; !list.empty()) {
        *offsets = copy_ints(list);
      }
    }
    return positions;
  }

  Bias copy(Bias bias) {
    BiasState& state = Access::state(bias);
    const PairTensor from = erase(state.data, state.type, state.shape, state.strides);
    state.head_factors = copy(state.head_factors);
    if (is_empty(from.shape)) return bias;
    const auto [batch, heads, queries, keys] = from.shape;
    const Index size = size_of(from.type);
    std::byte* next = bytes_.emplace_back(to_size(batch * heads * queries * keys * size)).data();
    state.data = next;
    state.strides = {heads * queries * keys, queries * keys, keys, 1};
    const Index run = from.strides.keys == 1 ? keys : 1;
    for (Index row = 0; row < batch * heads * queries; ++row) {
      for (Index key = 0; key < keys; key += run, next += run * size) {
        std::memcpy(next,
                    from.address(row / queries / heads, row / queries % heads, row % queries, key),
                    to_size(run * size));
      }
    }
    return bias;
  }

  const ScoreFunction* copy(const ScoreFunction* score) {
    return score != nullptr ? &scores_.emplace_back(*score) : nullptr;
  }

 private:
  Ints copy_ints(Ints list) {
    std::vector<Index>& values = ints_.emplace_back();
    for (Index i = 0; i < list.size(); ++i) values.push_back(list[i]);
    return values;
  }

  std::list<ScoreFunction> scores_;
  std::vector<std::vector<float>> floats_;
  std::vector<std::vector<Index>> ints_;
  std::vector<std::vector<std::byte>> bytes_;
};

}  // namespace flashway::detail
