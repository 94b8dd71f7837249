// Scores a task's visible pairs, a tile of 64 keys at a time.
//
// The keys run along the vector lanes, and a query's heads are the rows of a GEMM. The sum over the
// heads is then vertical, so it is done in the micro-kernel's registers, and no lane reads another:
// a hidden key cannot reach the score of a visible one.
#ifndef FLASHWAY_INDEXER_SCORES_INL_H
#define FLASHWAY_INDEXER_SCORES_INL_H

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "flashway/cpu/schedule/visible_keys.h"
#include "flashway/cpu/simd/blocks-inl.h"
#include "flashway/cpu/simd/cell-inl.h"
#include "flashway/cpu/simd/gemm-inl.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/tensor_rows-inl.h"
#include "flashway/detail/bit_square.h"
#include "flashway/indexer/tasks.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// Adds row_scales[row] · max(sum, 0), for one row after another, to the first row of C.
struct RectifyingCell : FloatCell {
  static constexpr bool has_own_epilogue = true;

  template <int RowCount, int VectorCount>
  static HWY_INLINE void finish(const Gemm& p, Index row, Index column,
                                Vector (&sums)[RowCount][VectorCount]) {
    HWY_UNROLL(4)
    for (int v = 0; v < VectorCount; ++v) {
      float* const scores = p.c.data + column + v * vector_lanes;
      Vector total = load(scores);
      HWY_UNROLL(6)
      for (int r = 0; r < RowCount; ++r) {
        // Unlike Max, a comparison keeps NaN on every CPU.
        const Vector rectified = hn::IfThenZeroElse(hn::Lt(sums[r][v], hn::Zero(df)), sums[r][v]);
        total = hn::MulAdd(rectified, splat(p.row_scales[row + r]), total);
      }
      store(total, scores);
    }
  }
};

/// The same, with a prefetch in each step.
struct StreamingRectifyingCell : RectifyingCell {
  static constexpr bool streams = true;
};

/// One query's scores for a tile of keys.
struct ScoreRow {
  Index query;  ///< Counted from the task's first.
  Index first_key;
  std::uint64_t visible;  ///< A bit for each key. The scores of the others mean nothing.
  const float* scores;
};

class Scorer {
 public:
  Scorer(const IndexerPlan& plan, Arena& arena)
      : plan_(plan),
        call_(plan.call),
        queries_(arena.matrices(plan.most_queries, call_.heads(), call_.dim())),
        weights_(arena.matrix(plan.most_queries, call_.heads())),
        key_rows_(arena.matrix(vector_lanes, call_.dim())),
        keys_(arena.matrix(round_up(call_.dim(), widest_vector), word_bits)),
        scores_(arena.take<float>(word_bits)),
        prefetch_(arena.take<PrefetchQueue::Region>(1), 1, 0) {}

  /// Calls take(ScoreRow) for each query and tile with a visible pair, in the order of the keys.
  template <class Take>
  void for_each_row(const IndexerTask& task, const Take& take) {
    read_queries(task);
    const Viewers viewers{plan_.pairs, plan_.mask, task.sequence, {0, 1}, task.queries};
    viewers.for_each_run(task.keys, word_bits, [&](const Tokens& run, bool all_visible) HWY_ATTR {
      for (Index skip = 0; skip < run.count; skip += word_bits) {
        const Tokens keys = run.slice(skip, std::min(word_bits, run.count - skip));
        const Index viewing = find_visible(task, keys, all_visible);
        if (viewing == 0) continue;
        read_keys(task.sequence.batch, keys);
        expect_keys_after(task, keys, viewing);
        for (Index query = 0; query < task.queries.count; ++query) {
          const std::uint64_t visible = visible_[to_size(query)];
          if (visible == 0) continue;
          score(query, word_bits - std::countl_zero(visible));
          if (call_.additive_mask.given()) add_mask(task, query, keys);
          take(ScoreRow{query, keys.index, visible, scores_});
        }
      }
    });
  }

 private:
  void read_queries(const IndexerTask& task) {
    const Tensor& q = call_.q;
    const Tensor& weights = call_.weights;
    for (Index query = 0; query < task.queries.count; ++query) {
      const Index token = task.queries.index + query;
      std::byte* start = weights.address(task.sequence.batch, token, 0);
      read_rows_of(weights.type, {&start, 1, call_.heads(), weights.strides.heads},
                   weights_.from(query));
      for (Index head = 0; head < call_.heads(); ++head) {
        start = q.address(task.sequence.batch, token, head);
        read_rows_of(q.type, {&start, 1, call_.dim(), q.strides.dim}, queries_[query].from(head));
      }
    }
  }

  /// Sets `visible_`, and returns how many queries see a key.
  Index find_visible(const IndexerTask& task, const Tokens& keys, bool all_visible) {
    if (all_visible) {
      std::fill_n(visible_.begin(), task.queries.count, all_bits);
    } else {
      plan_.mask.fill(task.tile(keys), KeyBits(visible_.data(), to_size(keys.count)));
      transpose_bits(visible_);
    }
    Index viewing = 0;
    for (Index query = 0; query < task.queries.count; ++query) {
      std::uint64_t shown = low_bits(keys.count);
      if (call_.additive_mask.given()) {
        std::byte* const start = mask_row(task, query, keys);
        visit_element(call_.additive_mask.type, [&]<class T>(T) HWY_ATTR {
          scan_additive_mask<T>({&start, 1, keys.count, call_.additive_mask.strides.keys},
                                -infinity, &shown);
        });
      }
      visible_[to_size(query)] &= shown;
      viewing += Index{visible_[to_size(query)] != 0};
    }
    return viewing;
  }

  /// Widens and transposes a vector's worth of keys at a time, which keeps them in the first cache.
  void read_keys(Index batch, const Tokens& keys) {
    for (Index skip = 0; skip < keys.count; skip += vector_lanes) {
      std::array<std::byte*, vector_lanes> starts{};
      const Rows rows{starts.data(), std::min(vector_lanes, keys.count - skip), call_.dim(),
                      call_.k.strides.dim};
      for (Index row = 0; row < rows.count; ++row)
        starts[to_size(row)] = call_.key_at(batch, keys.index + skip + row);
      transpose(as_floats(rows), rows.count, rows.width, {keys_.data + skip, keys_.pitch});
    }
  }

  Matrix as_floats(const Rows& keys) const {
    if (call_.widen_key != nullptr) {
      for (Index row = 0; row < keys.count; ++row)
        call_.widen_key(keys.starts[row], key_rows_.row(row), keys.width);
    } else if (is_block_format(call_.k.type)) {
      block_widener<void>(Target(), call_.k.type)(keys, key_rows_);
    } else {
      return in_place_or_packed<FloatCell>(call_.k.type, keys, {key_rows_, key_rows_}).by_channels;
    }
    return key_rows_;
  }

  /// Lets the next tile's keys arrive during the GEMMs of `viewing` queries. Those of one query are
  /// too short for the queue, whose bursts would stall, so they stream keys that have no gaps.
  void expect_keys_after(const IndexerTask& task, const Tokens& keys, Index viewing) {
    const Index next = keys.index + keys.count;
    const Index count = std::min(word_bits, task.keys.index + task.keys.count - next);
    prefetch_.clear();
    stream_ = {};
    if (count == 0 || call_.k.strides.dim != 1) return;
    const std::byte* const start = call_.key_at(task.sequence.batch, next);
    const Index pitch = call_.k.strides.seq * call_.key_unit();
    const Index bytes =
        call_.widen_key != nullptr ? call_.dim() : format_of(call_.k.type).bytes_for(call_.dim());
    if (viewing == 1 && pitch == bytes) {
      stream_ = {start, count * bytes};
      return;
    }
    const Index strips = word_bits / (tile_vectors * vector_lanes);
    prefetch_.add(start, bytes, count, pitch);
    prefetch_.spread_over(viewing * strips * ceil_div(call_.heads(), tile_rows), 2, 64);
  }

  void score(Index query, Index keys) {
    for (Index key = 0; key < word_bits; key += vector_lanes) store(hn::Zero(df), scores_ + key);
    Gemm gemm{.rows = call_.heads(),
              .columns = keys,
              .steps = call_.dim(),
              .a = queries_[query].data,
              .a_row = queries_.pitch,
              .a_step = 1,
              .b = keys_.data,
              .b_pitch = keys_.pitch,
              .c = {scores_, 0},
              .prefetch = &prefetch_,
              .row_scales = weights_.row(query)};
    if (stream_.empty()) return run_gemm<RectifyingCell>(gemm);

    // Each register tile starts at `ahead`, so the heads go one such tile at a time.
    gemm.ahead = reinterpret_cast<std::uintptr_t>(stream_.data());
    gemm.ahead_step =
        to_size(ceil_div(stream_.size(), ceil_div(call_.heads(), tile_rows) * gemm.steps));
    for (Index left = call_.heads(); left > 0; left -= gemm.rows) {
      gemm.rows =
          left == 8 ? 4 : std::min<Index>(tile_rows, left);  // As for_each_row_tile() cuts them.
      run_gemm<StreamingRectifyingCell>(gemm);
      gemm.a += gemm.rows * gemm.a_row;
      gemm.row_scales += gemm.rows;
      gemm.ahead += gemm.ahead_step * to_size(gemm.steps);
    }
  }

  std::byte* mask_row(const IndexerTask& task, Index query, const Tokens& keys) const {
    const PairTensor& mask = call_.additive_mask;
    return mask.address(task.sequence.batch % mask.shape.batch, 0, task.queries.index + query,
                        keys.index);
  }

  void add_mask(const IndexerTask& task, Index query, const Tokens& keys) {
    const PairTensor& mask = call_.additive_mask;
    alignas(64) float values[word_bits];
    std::byte* const start = mask_row(task, query, keys);
    read_rows_of(mask.type, {&start, 1, keys.count, mask.strides.keys}, {values, 0});
    add_rows({values, 0}, nullptr, 1, keys.count, {scores_, 0});
  }

  const IndexerPlan& plan_;
  const IndexerCall& call_;
  Matrices queries_;  ///< [query][head][channel]
  Matrix weights_;    ///< [query][head]
  Matrix key_rows_;   ///< [key][channel]
  Matrix keys_;       ///< [channel][key]
  float* scores_;
  PrefetchQueue prefetch_;
  Span<const std::byte> stream_;  ///< The next keys, if the queue does not have them.
  BitSquare visible_{};           ///< A word for each query, with a bit for each key.
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_INDEXER_SCORES_INL_H
#include "flashway/indexer/scores-inl.h"
#endif
#endif
