// The units of work: a task is some panels of queries against a range of keys.
#pragma once

#include <algorithm>

#include "flashway/detail/arithmetic.h"
#include "flashway/detail/sequences.h"

namespace flashway::detail {

inline Range indices_of(const Tokens& tokens) {
  return {tokens.index, tokens.index + tokens.count};
}

/// Up to 64 rows of the output: the same queries of one or more heads, head by head.
struct Panel {
  Range heads;
  Tokens queries;

  Index lanes() const { return heads.size() * queries.count; }

  /// Calls visit(lane, head, the query's number within the panel).
  template <class Visit>
  void for_each_lane(const Visit& visit) const {
    Index lane = 0;
    for (Index head = heads.begin; head < heads.end; ++head) {
      for (Index query = 0; query < queries.count; ++query) visit(lane++, head, query);
    }
  }
};

/// What the schedule and the checker need to know of a kind of matmul.
struct MatmulTraits {
  Arithmetic arithmetic{};
  Index numbers_per_cell = 1;  ///< It sizes the tasks and the key blocks for the caches.
  Index most_keys_per_block = max_seq;
  /// A tile starts and ends at a multiple of this many keys of its block, or at the block's end.
  Index keys_kept_together = cell_rows;

  Index cells(Index numbers) const { return ceil_div(numbers, numbers_per_cell); }
};

/// How one sequence is cut up.
struct Tiling {
  bool decode = false;   ///< Whether the channels run along the lanes.
  bool gathers = false;  ///< Then a task is one panel, and walks only the keys that it sees.
  Index task_heads = 1;
  Index task_queries = 1;
  Index panel_heads = 1;
  Index panel_queries = 1;
  Index key_block = 1;
  Index task_keys = 1;  ///< Fewer than the sequence has, if it is split along the keys.
};

/// The keys that a panel sees, in rising order. The loops number them from 0, as if adjacent.
struct GatheredKeys {
  Tokens among{};
  Index* indices = nullptr;          ///< Along the tensors' seq axis.
  std::uint64_t* viewers = nullptr;  ///< The lanes that see each key.

  /// Adjacent keys, from the one with this number on.
  Tokens tokens(Index number, Index count = 1) const {
    return among.slice(indices[number] - among.index, count);
  }
};

struct Task {
  Sequence sequence;
  Tiling tiling;
  Range heads;
  Tokens queries;
  Tokens keys;

  /// Set in a thread's own copy of a task that gathers, whose `keys` are then numbers in here.
  const GatheredKeys* gathered = nullptr;

  bool ends_a_claim = true;  ///< If not, its thread also takes the next task.

  // Forward
  Range splits{};        ///< The tasks that have these queries, each with a part of their keys.
  Index first_part = 0;  ///< Where its rows wait for those of the other splits.

  Tokens next_keys{};  ///< Those of the next split, if the same thread goes on with it.

  // Backward
  Range kv_head_tasks{};  ///< The tasks that add to the same dK and dV.

  Range kv_heads(const Call& call) const {
    return {heads.begin / call.group(), ceil_div(heads.end, call.group())};
  }
  /// Where one of `keys` lies along the tensors' seq axis.
  Index key_index(Index key) const { return gathered != nullptr ? gathered->indices[key] : key; }
  /// Whether each panel meets all of its keys in one tile.
  bool fits_one_tile() const { return keys.count <= tiling.key_block; }
  Index rows() const { return heads.size() * queries.count; }
  Index panels_across() const { return ceil_div(heads.size(), tiling.panel_heads); }
  Index panels() const { return panels_across() * ceil_div(queries.count, tiling.panel_queries); }

  /// Panels count from the last queries to the first, as tasks do.
  Panel panel(Index number) const {
    const Index head = heads.begin + number % panels_across() * tiling.panel_heads;
    const Index query = ((queries.count - 1) / tiling.panel_queries - number / panels_across()) *
                        tiling.panel_queries;
    return {{head, std::min(heads.end, head + tiling.panel_heads)},
            queries.slice(query, std::min(tiling.panel_queries, queries.count - query))};
  }
};

}  // namespace flashway::detail
