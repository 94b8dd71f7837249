// What a thread does with its tasks' scores: choose among them, or write them.
#ifndef FLASHWAY_INDEXER_WORKERS_INL_H
#define FLASHWAY_INDEXER_WORKERS_INL_H

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <memory>

#include "flashway/cpu/tile/rows.h"
#include "flashway/indexer/scores-inl.h"
#include "flashway/indexer/shortlist-inl.h"
#include "flashway/indexer/tasks.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

template <class T>
void fill_rows(const PairView<T>& result, Index batch, Range queries, Range places, T value) {
  const Index stride = result.strides().keys;
  for (Index query = queries.begin; query < queries.end && places.size() > 0; ++query) {
    T* const first = result.address(batch, 0, query, places.begin);
    for (Index i = 0; i < places.size(); ++i) first[i * stride] = value;
  }
}

/// Fills the rows of the queries that no sequence has.
template <class T>
void fill_unused_rows(const IndexerPlan& plan, const PairView<T>& result, T value) {
  for_each_unused(plan.pairs, plan.pairs.q, &Sequence::queries, [&](Index batch, Range queries) {
    fill_rows(result, batch, queries, {0, result.shape().keys}, value);
  });
}

inline Shortlist* take_shortlists(Arena& arena, Index queries, Index count, Index keys) {
  auto* const lists = arena.take<Shortlist>(queries);
  for (Index query = 0; query < queries; ++query)
    std::construct_at(lists + query, arena, count, keys);
  return lists;
}

/// What a split leaves for the thread that ends the last split of its queries.
struct SplitChoice {
  Shortlist* lists = nullptr;   ///< For each query.
  std::atomic<Index> done = 0;  ///< The first split counts for all.
};

class TopKeysWorker {
 public:
  TopKeysWorker(const IndexerPlan& plan, Arena& arena, const PairView<std::int32_t>& result,
                SplitChoice* splits)
      : plan_(plan),
        result_(result),
        splits_(splits),
        scorer_(plan, arena),
        own_(take_shortlists(arena, plan.most_queries, result.shape().keys,
                             plan.call.k.shape.seq)) {}

  void run(std::size_t number) {
    const IndexerTask& task = plan_.tasks[number];
    Shortlist* const lists = task.splits > 1 ? splits_[number].lists : own_;
    for (Index query = 0; query < task.queries.count; ++query) lists[query].clear();
    scorer_.for_each_row(task, [&](const ScoreRow& row) HWY_ATTR {
      lists[row.query].offer(row.first_key, row.visible, row.scores);
    });
    for (Index query = 0; query < task.queries.count; ++query) {
      lists[query].cut();
      if (task.splits == 1) write(task, query, lists[query]);
    }
    if (task.splits == 1) return;
    SplitChoice* const first = splits_ + number - task.split;
    if (++first->done == task.splits) merge(task, first);
  }

 private:
  void merge(const IndexerTask& task, const SplitChoice* splits) {
    for (Index query = 0; query < task.queries.count; ++query) {
      own_->clear();
      for (Index split = 0; split < task.splits; ++split) own_->offer(splits[split].lists[query]);
      own_->cut();
      write(task, query, *own_);
    }
  }

  void write(const IndexerTask& task, Index query, const Shortlist& list) const {
    const Span<const std::int32_t> keys = list.keys();
    std::int32_t* const row =
        result_.address(task.sequence.batch, 0, task.queries.index + query, 0);
    for (Index place = 0; place < result_.shape().keys; ++place)
      row[place * result_.strides().keys] = place < keys.size() ? keys[place] : -1;
  }

  const IndexerPlan& plan_;
  const PairView<std::int32_t>& result_;
  SplitChoice* splits_;  ///< For each task.
  Scorer scorer_;
  Shortlist* own_;
};

class KeyScoresWorker {
 public:
  KeyScoresWorker(const IndexerPlan& plan, Arena& arena, const PairView<float>& result)
      : plan_(plan), result_(result), scorer_(plan, arena) {}

  void run(std::size_t number) {
    const IndexerTask& task = plan_.tasks[number];
    const Index batch = task.sequence.batch;
    const Index first_query = task.queries.index;
    // The outer splits also answer for the keys that no task has.
    const bool is_last = task.split == task.splits - 1;
    fill_rows(result_, batch, {first_query, first_query + task.queries.count},
              {task.split == 0 ? 0 : task.keys.index,
               is_last ? result_.shape().keys : task.keys.index + task.keys.count},
              -infinity);
    scorer_.for_each_row(task, [&](const ScoreRow& row) HWY_ATTR {
      float* const target = result_.address(batch, 0, first_query + row.query, row.first_key);
      const Index stride = result_.strides().keys;
      if (row.visible == all_bits && stride == 1) {
        std::copy_n(row.scores, word_bits, target);
        return;
      }
      for (std::uint64_t left = row.visible; left != 0; left &= left - 1)
        target[std::countr_zero(left) * stride] = row.scores[std::countr_zero(left)];
    });
  }

 private:
  const IndexerPlan& plan_;
  const PairView<float>& result_;
  Scorer scorer_;
};

inline void top_keys_on(Target /*target*/, const IndexerPlan& plan,
                        const PairView<std::int32_t>& lists) {
  Arena arena(plan.call.options.workspace);
  auto* const splits = arena.take<SplitChoice>(std::ssize(plan.tasks));
  for (std::size_t number = 0; number < plan.tasks.size(); ++number) {
    const IndexerTask& task = plan.tasks[number];
    const Index queries = task.splits > 1 ? task.queries.count : 0;
    std::construct_at(splits + number)->lists =
        take_shortlists(arena, queries, lists.shape().keys, task.keys.count);
  }
  plan.run<TopKeysWorker>(arena, lists, splits);
  fill_unused_rows(plan, lists, -1);
}

inline void key_scores_on(Target /*target*/, const IndexerPlan& plan,
                          const PairView<float>& scores) {
  Arena arena(plan.call.options.workspace);
  plan.run<KeyScoresWorker>(arena, scores);
  fill_unused_rows(plan, scores, -infinity);
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_INDEXER_WORKERS_INL_H
#include "flashway/indexer/workers-inl.h"
#endif
#endif
