// The arguments of the indexer. All of them borrow their memory.
#pragma once

#include "flashway/lengths.h"
#include "flashway/view.h"

namespace flashway {

class Executor;
class Workspace;

/// Each tensor is float, bf16 or f16, whatever the others are. K may also have a block format.
template <class T = float, class K = T, class W = float>
struct IndexerInputs {
  View<const T> q{};        ///< [batch, queries, heads, dim]
  View<const K> k{};        ///< [batch, keys, 1, dim]
  View<const W> weights{};  ///< [batch, queries, heads, 1]. Any scale belongs in these.
  Lengths lengths{};
};

struct IndexerOptions {
  Positions positions{};
  Executor* executor = nullptr;    ///< The threads to use; default_executor() if null.
  Workspace* workspace = nullptr;  ///< Memory to reuse; the call allocates its own if null.
};

}  // namespace flashway
