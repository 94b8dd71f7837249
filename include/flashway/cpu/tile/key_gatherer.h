// Lists the keys that a task's panel sees, so that the loops can walk those alone.
#pragma once

#include <algorithm>
#include <bit>

#include "flashway/cpu/schedule/visible_rows.h"

namespace flashway::detail {

class KeyGatherer {
 public:
  KeyGatherer(const Plan& plan, Arena& arena) : plan_(plan) {
    if (plan.gatherings == nullptr) return;
    keys_.indices = arena.take<Index>(plan.keys);
    keys_.viewers = arena.take<std::uint64_t>(plan.keys);
    rows_ = arena.take<RowBits>(panel_lanes);
  }

  /// The plan's task, or if it gathers, a copy with the listed keys that lasts until the next call.
  const Task& task_with_keys(Index number) {
    const Task& task = plan_.task(number);
    if (!task.tiling.gathers) return task;
    task_ = task;
    task_.keys = task_.next_keys = {};
    task_.gathered = &keys_;
    keys_.among = task.keys;
    for (Index skip = 0; skip < task.keys.count; skip += row_keys)
      append(task.keys.slice(skip, std::min(row_keys, task.keys.count - skip)));
    return task_;
  }

 private:
  void append(const Tokens& keys) {
    const Index queries = task_.queries.count;
    for (Index query = 0; query < queries; ++query) {
      read_visible_row(plan_,
                       {task_.sequence.batch, task_.sequence.number, task_.heads.begin,
                        task_.queries.slice(query, 1), keys},
                       rows_[query]);
    }
    // Multiplying by this copies the queries' bits to each head.
    const std::uint64_t copies = low_bits(task_.rows()) / low_bits(queries);
    Index count = task_.keys.count;
    for (std::size_t word = 0; word < words_of(keys); ++word) {
      std::uint64_t any = 0;
      std::uint64_t every = all_bits;
      for (Index query = 0; query < queries; ++query) {
        any |= rows_[query][word];
        every &= rows_[query][word];
      }
      for (; any != 0; any &= any - 1) {
        const int bit = std::countr_zero(any);
        keys_.indices[count] = keys.index + static_cast<Index>(word) * word_bits + bit;
        keys_.viewers[count++] =
            ((every >> bit & 1) != 0 ? low_bits(queries) : queries_seeing(word, bit)) * copies;
      }
    }
    task_.keys.count = count;
  }

  std::uint64_t queries_seeing(std::size_t word, int bit) const {
    std::uint64_t found = 0;
    for (Index query = 0; query < task_.queries.count; ++query)
      found |= (rows_[query][word] >> bit & 1) << query;
    return found;
  }

  const Plan& plan_;
  Task task_{};
  GatheredKeys keys_;
  RowBits* rows_ = nullptr;
};

}  // namespace flashway::detail
