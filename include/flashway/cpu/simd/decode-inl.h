// The two products of decoding. A few queries cannot fill the lanes, so here the channels run along
// them, and K and V are read where they lie, once for all the heads of a group.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

// 4 × 4 sums and their operands fit 32 registers; 2 × 4 fit 16.
inline constexpr int decode_rows = vector_registers / 8;
inline constexpr int decode_width = 4;

using Quad = hn::FixedTag<float, 4>;

template <class Tag>
HWY_INLINE hn::Vec<Quad> add_quads(Tag tag, hn::Vec<Tag> quads) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return quads;
  } else {
    const hn::Half<decltype(tag)> half;
    return add_quads(half, hn::Add(hn::LowerHalf(half, quads), hn::UpperHalf(half, quads)));
  }
}

/// The sum of the lanes of each of four vectors.
HWY_INLINE hn::Vec<Quad> sum_each(const Vector (&v)[4]) {
  const hn::Repartition<std::uint64_t, Floats> pairs;
  const auto first = hn::BitCast(
      pairs, hn::Add(hn::InterleaveLower(df, v[0], v[1]), hn::InterleaveUpper(df, v[0], v[1])));
  const auto second = hn::BitCast(
      pairs, hn::Add(hn::InterleaveLower(df, v[2], v[3]), hn::InterleaveUpper(df, v[2], v[3])));
  return add_quads(df, hn::Add(hn::BitCast(df, hn::InterleaveLower(pairs, first, second)),
                               hn::BitCast(df, hn::InterleaveUpper(pairs, first, second))));
}

template <Element T>
HWY_INLINE const T* row_of(const CacheRows& cache, Index key, Index head) {
  return reinterpret_cast<const T*>(cache.starts[key] + head * cache.head_bytes);
}

/// Prefetches as many lines as `Vectors` vectors of the cache take up.
template <Element T, int Vectors>
HWY_INLINE void keep_pace(PrefetchQueue& queue) {
  using Cache = PrefetchQueue::Cache;
  // Zen 5 streams about 5% faster through its first-level cache.
  constexpr Cache into = HWY_TARGET == HWY_AVX3_ZEN4 ? Cache::level1 : Cache::level2;
  queue.step<ceil_div(Vectors * vector_lanes * Index{sizeof(T)}, 64), into>();
}

/// For each KV head, the scores of `RowCount` of its queries, from number `first` on.
template <Element T, int RowCount>
HWY_NOINLINE void dot_rows_of_group(const Tile& tile, CacheRows cache, Index first, Matrix queries,
                                    float scale, float* scores, PrefetchQueue& shared_queue) {
  PrefetchQueue queue = shared_queue;  // A local copy, which the stores cannot alias.
  const Index keys = tile.keys;
  const Index group = tile.lanes / cache.heads;
  // Keys outermost: in a token-major cache the heads of a key are adjacent.
  for (Index key = 0; key < keys; key += decode_width) {
    for (Index head = 0; head < cache.heads; ++head) {
      const Index lane = head * group + first;
      Vector sums[RowCount][decode_width];
      const T* rows[decode_width];
      HWY_UNROLL(4)
      for (int k = 0; k < decode_width; ++k) {
        // Past the tile's end the last key repeats, into scores that nothing reads.
        rows[k] = row_of<T>(cache, std::min(key + k, keys - 1), head);
        HWY_UNROLL(4)
        for (int r = 0; r < RowCount; ++r) sums[r][k] = hn::Zero(df);
      }

      for (Index i = 0; i < cache.width; i += vector_lanes) {
        keep_pace<T, decode_width>(queue);
        Vector channels[decode_width];
        HWY_UNROLL(4)
        for (int k = 0; k < decode_width; ++k) channels[k] = widen(rows[k] + i);
        HWY_UNROLL(4)
        for (int r = 0; r < RowCount; ++r) {
          const Vector query = load(queries.row(lane + r) + i);
          HWY_UNROLL(4)
          for (int k = 0; k < decode_width; ++k)
            sums[r][k] = hn::MulAdd(query, channels[k], sums[r][k]);
        }
      }

      HWY_UNROLL(4)
      for (int r = 0; r < RowCount; ++r) {
        alignas(16) float four[decode_width];
        hn::Store(hn::Mul(sum_each(sums[r]), hn::Set(Quad(), scale)), Quad(), four);
        HWY_UNROLL(4)
        for (int k = 0; k < decode_width; ++k) scores[(key + k) * panel_lanes + lane + r] = four[k];
      }
    }
  }
  shared_queue = queue;
}

template <Element T>
void decode_dot(const Tile& tile, const CacheRows& keys, Matrix queries, float scale, float* scores,
                PrefetchQueue& queue) {
  // The softmax works on whole vectors, so the lanes past the last must hold numbers too.
  const Index last_vector = (tile.lanes - 1) / vector_lanes * vector_lanes;
  for (Index key = 0; key < tile.keys; ++key) {
    store(hn::Zero(df), scores + key * panel_lanes + last_vector);
  }
  const Index group = tile.lanes / keys.heads;
  Index first = 0;
  for (; group - first >= decode_rows; first += decode_rows) {
    dot_rows_of_group<T, decode_rows>(tile, keys, first, queries, scale, scores, queue);
  }
  for (; group - first >= 2; first += 2) {
    dot_rows_of_group<T, 2>(tile, keys, first, queries, scale, scores, queue);
  }
  if (first < group) dot_rows_of_group<T, 1>(tile, keys, first, queries, scale, scores, queue);
}

/// The arguments of decode_sum().
struct DecodeSum {
  const Tile& tile;
  const float* weights;
  const CacheRows& values;
  const float* rescale;
  Matrix out;
  PrefetchQueue& queue;
};

/// `RowCount` lanes of one KV head, in `VectorCount` vectors of channels from `channel` on.
template <Element T, int RowCount, int VectorCount>
HWY_NOINLINE void sum_strip(const DecodeSum& all, Index head, Index lane, Index channel) {
  PrefetchQueue queue = all.queue;
  Vector sums[RowCount][VectorCount];
  HWY_UNROLL(4)
  for (int r = 0; r < RowCount; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < VectorCount; ++v) sums[r][v] = hn::Zero(df);
  }

  const Tile tile = all.tile;
  const CacheRows cache = all.values;
  const float* weights = all.weights + lane;
  for (Index key = 0; key < tile.keys; ++key, weights += panel_lanes) {
    keep_pace<T, VectorCount>(queue);
    Vector values[VectorCount];
    HWY_UNROLL(4)
    for (int v = 0; v < VectorCount; ++v) {
      values[v] = widen(row_of<T>(cache, key, head) + channel + v * vector_lanes);
    }
    const std::uint64_t hidden = tile.visible != nullptr ? ~tile.visible[key] >> lane : 0;
    HWY_UNROLL(4)
    for (int r = 0; r < RowCount; ++r) {
      if (HWY_UNLIKELY(hidden >> r & 1)) continue;  // The value may be NaN.
      const Vector weight = splat(weights[r]);
      HWY_UNROLL(4)
      for (int v = 0; v < VectorCount; ++v) sums[r][v] = hn::MulAdd(weight, values[v], sums[r][v]);
    }
  }
  all.queue = queue;

  const Matrix out = all.out;
  HWY_UNROLL(4)
  for (int r = 0; r < RowCount; ++r) {
    const Vector rescale = splat(all.rescale[lane + r]);
    HWY_UNROLL(4)
    for (int v = 0; v < VectorCount; ++v) {
      float* const target = out.row(lane + r) + channel + v * vector_lanes;
      store(hn::MulAdd(load(target), rescale, sums[r][v]), target);
    }
  }
}

template <Element T, int RowCount>
HWY_INLINE void sum_all_channels(const DecodeSum& all, Index head, Index lane) {
  constexpr Index strip = decode_width * vector_lanes;
  Index channel = 0;
  for (; channel + strip <= all.values.width; channel += strip) {
    sum_strip<T, RowCount, decode_width>(all, head, lane, channel);
  }
  for (; channel < all.values.width; channel += vector_lanes) {
    sum_strip<T, RowCount, 1>(all, head, lane, channel);
  }
}

template <Element T>
void decode_sum(const Tile& tile, const float* weights, const CacheRows& values,
                const float* rescale, Matrix out, PrefetchQueue& queue) {
  const DecodeSum all{tile, weights, values, rescale, out, queue};
  const Index group = tile.lanes / values.heads;
  for (Index head = 0, lane = 0; head < values.heads; ++head) {
    const Index end = lane + group;
    for (; end - lane >= decode_rows; lane += decode_rows)
      sum_all_channels<T, decode_rows>(all, head, lane);
    for (; end - lane >= 2; lane += 2) sum_all_channels<T, 2>(all, head, lane);
    if (lane < end) sum_all_channels<T, 1>(all, head, lane++);
  }
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
