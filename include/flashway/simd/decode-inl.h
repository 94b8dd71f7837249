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

/// Where a register tile lies: a KV head, and `lane`, the first of some queries of its group.
struct DecodeStep {
  Index head_offset;  ///< In bytes.
  Index lane;
};

template <Element T>
HWY_INLINE const T* row_of(std::byte* const* starts, Index key, const DecodeStep& step) {
  return reinterpret_cast<const T*>(starts[key] + step.head_offset);
}

/// Channels that cannot be loaded as a whole vector.
template <Element T>
HWY_INLINE Vector widen_rest(const Rows& rows, Index key, const DecodeStep& step, Index first) {
  std::byte* const start = rows.starts[key] + step.head_offset;
  return widen_any<T>({&start, 1, rows.width, rows.stride}, 0, first);
}

template <int RowCount>
HWY_INLINE void add_products(const Vector (&keys)[decode_width], const float* queries, Index pitch,
                             Vector (&sums)[RowCount][decode_width]) {
  HWY_UNROLL(4)
  for (int r = 0; r < RowCount; ++r) {
    const Vector query = load(queries + r * pitch);
    HWY_UNROLL(4)
    for (int k = 0; k < decode_width; ++k) sums[r][k] = hn::MulAdd(query, keys[k], sums[r][k]);
  }
}

/// The scores of `RowCount` queries and the four keys from `first_key` on. Past the tile's end the
/// last key repeats, into rows of `scores` that nothing reads.
template <Element T, int RowCount>
HWY_NOINLINE void dot_four_keys(const CacheRows& cache, DecodeStep step, Index first_key,
                                Matrix queries, float scale, float* scores) {
  Vector sums[RowCount][decode_width];
  Index key[decode_width];
  const T* rows[decode_width];
  const T* ahead[decode_width];
  HWY_UNROLL(4)
  for (int k = 0; k < decode_width; ++k) {
    key[k] = std::min(first_key + k, cache.rows.count - 1);
    rows[k] = row_of<T>(cache.rows.starts, key[k], step);
    ahead[k] = row_of<T>(cache.ahead, key[k], step);
    HWY_UNROLL(4)
    for (int r = 0; r < RowCount; ++r) sums[r][k] = hn::Zero(df);
  }

  const Index whole = whole_vector_width(cache.rows);
  Vector keys[decode_width];
  for (Index i = 0; i < whole; i += vector_lanes) {
    HWY_UNROLL(4)
    for (int k = 0; k < decode_width; ++k) {
      keys[k] = widen(rows[k] + i);
      hwy::Prefetch(ahead[k] + i);
    }
    add_products(keys, queries.row(step.lane) + i, queries.pitch, sums);
  }
  for (Index i = whole; HWY_UNLIKELY(i < cache.rows.width); i += vector_lanes) {
    HWY_UNROLL(4)
    for (int k = 0; k < decode_width; ++k) keys[k] = widen_rest<T>(cache.rows, key[k], step, i);
    add_products(keys, queries.row(step.lane) + i, queries.pitch, sums);
  }

  HWY_UNROLL(4)
  for (int r = 0; r < RowCount; ++r) {
    alignas(16) float four[decode_width];
    hn::Store(hn::Mul(sum_each(sums[r]), hn::Set(Quad(), scale)), Quad(), four);
    HWY_UNROLL(4)
    for (int k = 0; k < decode_width; ++k) {
      scores[(first_key + k) * panel_lanes + step.lane + r] = four[k];
    }
  }
}

template <Element T>
void decode_dot(const Tile& tile, const CacheRows& keys, Matrix queries, float scale,
                float* scores) {
  const Index group = tile.lanes / keys.heads;
  // Keys outermost: in a token-major cache the heads of a key are adjacent.
  for (Index key = 0; key < tile.keys; key += decode_width) {
    for (Index head = 0; head < keys.heads; ++head) {
      DecodeStep step{head * keys.head_bytes, head * group};
      const Index end = step.lane + group;
      for (; end - step.lane >= decode_rows; step.lane += decode_rows) {
        dot_four_keys<T, decode_rows>(keys, step, key, queries, scale, scores);
      }
      for (; end - step.lane >= 2; step.lane += 2) {
        dot_four_keys<T, 2>(keys, step, key, queries, scale, scores);
      }
      if (step.lane < end) dot_four_keys<T, 1>(keys, step, key, queries, scale, scores);
    }
  }
}

/// The weighted sum for `RowCount` queries, in `VectorCount` vectors of channels from `first` on.
/// With one vector, the channels may have any stride and end early.
template <Element T, int RowCount, int VectorCount>
HWY_INLINE void sum_strip(const Tile& tile, const float* weights, const CacheRows& cache,
                          DecodeStep step, Index first, const float* rescale, Matrix out) {
  Vector sums[RowCount][VectorCount];
  HWY_UNROLL(4)
  for (int r = 0; r < RowCount; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < VectorCount; ++v) sums[r][v] = hn::Zero(df);
  }

  const bool whole = VectorCount > 1 || first < whole_vector_width(cache.rows);
  for (Index key = 0; key < tile.keys; ++key) {
    Vector values[VectorCount];
    HWY_UNROLL(4)
    for (int v = 0; v < VectorCount; ++v) {
      const Index i = first + v * vector_lanes;
      values[v] = whole ? widen(row_of<T>(cache.rows.starts, key, step) + i)
                        : widen_rest<T>(cache.rows, key, step, i);
      if (v * vector_lanes * Index{sizeof(T)} % 64 == 0)
        hwy::Prefetch(row_of<T>(cache.ahead, key, step) + i);
    }
    const std::uint64_t hidden = tile.visible != nullptr ? ~tile.visible[key] >> step.lane : 0;
    HWY_UNROLL(4)
    for (int r = 0; r < RowCount; ++r) {
      if (HWY_UNLIKELY(hidden >> r & 1)) continue;  // The value may be NaN.
      const Vector weight = splat(weights[key * panel_lanes + step.lane + r]);
      HWY_UNROLL(4)
      for (int v = 0; v < VectorCount; ++v) sums[r][v] = hn::MulAdd(weight, values[v], sums[r][v]);
    }
  }

  HWY_UNROLL(4)
  for (int r = 0; r < RowCount; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < VectorCount; ++v) {
      float* const target = out.row(step.lane + r) + first + v * vector_lanes;
      store(hn::MulAdd(load(target), splat(rescale[step.lane + r]), sums[r][v]), target);
    }
  }
}

template <Element T, int RowCount>
HWY_NOINLINE void sum_all_channels(const Tile& tile, const float* weights, const CacheRows& cache,
                                   DecodeStep step, const float* rescale, Matrix out) {
  constexpr Index strip = decode_width * vector_lanes;
  Index first = 0;
  for (; first + strip <= whole_vector_width(cache.rows); first += strip) {
    sum_strip<T, RowCount, decode_width>(tile, weights, cache, step, first, rescale, out);
  }
  for (; first < cache.rows.width; first += vector_lanes) {
    sum_strip<T, RowCount, 1>(tile, weights, cache, step, first, rescale, out);
  }
}

template <Element T>
void decode_sum(const Tile& tile, const float* weights, const CacheRows& values,
                const float* rescale, Matrix out) {
  const Index group = tile.lanes / values.heads;
  for (Index head = 0; head < values.heads; ++head) {
    DecodeStep step{head * values.head_bytes, head * group};
    const Index end = step.lane + group;
    for (; end - step.lane >= decode_rows; step.lane += decode_rows) {
      sum_all_channels<T, decode_rows>(tile, weights, values, step, rescale, out);
    }
    for (; end - step.lane >= 2; step.lane += 2) {
      sum_all_channels<T, 2>(tile, weights, values, step, rescale, out);
    }
    if (step.lane < end) sum_all_channels<T, 1>(tile, weights, values, step, rescale, out);
  }
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
