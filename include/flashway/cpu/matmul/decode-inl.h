// Forward's two matmuls for decoding. A few queries cannot fill the lanes, so here the channels run
// along them, and K and V are read where they lie, once for all the heads of a group.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

// A pass takes its rows against 4 keys, or 4 vectors of channels. 6 × 4 sums fit 32 registers. 16
// fit 3 × 4, or 4 × 2, which still beats two passes for that common group.
inline constexpr int decode_rows = vector_registers == 16 ? 4 : 6;
constexpr int decode_width(int rows) { return rows * 4 <= vector_registers * 3 / 4 ? 4 : 2; }

using FourFloats = hn::FixedTag<float, 4>;

template <class Tag>
HWY_INLINE hn::Vec<FourFloats> fold_to_four_lanes(Tag tag, hn::Vec<Tag> sums) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return sums;
  } else {
    const hn::Half<decltype(tag)> half;
    return fold_to_four_lanes(half, hn::Add(hn::LowerHalf(half, sums), hn::UpperHalf(half, sums)));
  }
}

/// The sum of the lanes of each of four vectors.
HWY_INLINE hn::Vec<FourFloats> sum_each(const Vector* v) {
  const hn::Repartition<std::uint64_t, Floats> pairs;
  const auto first = hn::BitCast(
      pairs, hn::Add(hn::InterleaveLower(df, v[0], v[1]), hn::InterleaveUpper(df, v[0], v[1])));
  const auto second = hn::BitCast(
      pairs, hn::Add(hn::InterleaveLower(df, v[2], v[3]), hn::InterleaveUpper(df, v[2], v[3])));
  return fold_to_four_lanes(df,
                            hn::Add(hn::BitCast(df, hn::InterleaveLower(pairs, first, second)),
                                    hn::BitCast(df, hn::InterleaveUpper(pairs, first, second))));
}

template <Element T>
HWY_INLINE const T* row_of(const CacheRows& cache, Index key, Index head) {
  return reinterpret_cast<const T*>(cache.starts[key] + head * cache.head_bytes);
}

/// Prefetches as many lines as `Vectors` vectors of the cache take up.
template <Element T, int Vectors>
HWY_INLINE void keep_pace(PrefetchQueue& queue) {
  queue.step<ceil_div(Vectors * vector_lanes * Index{sizeof(T)}, 64)>();
}

template <class Cell, Element T>
HWY_INLINE Vector cells_at(const T* elements) {
  if constexpr (Cell::size == 1) return widen(elements);
  return hn::BitCast(df, hn::LoadU(Bf16Cell::Halves(), reinterpret_cast<const bf16*>(elements)));
}

/// sums[r · Width + k] += a[r] · b[k], but for the rows that have a bit in `skipped`. The shorter
/// list is the inner loop, so that only it has to stay in registers.
template <class Cell, std::size_t RowCount, std::size_t Width>
HWY_INLINE void add_products(const Vector (&a)[RowCount], const Vector (&b)[Width],
                             std::uint64_t skipped, Vector* sums) {
  HWY_UNROLL(24)
  for (std::size_t n = 0; n < RowCount * Width; ++n) {
    const std::size_t r = RowCount < Width ? n % RowCount : n / Width;
    const std::size_t k = RowCount < Width ? n / RowCount : n % Width;
    if ((skipped >> r & 1) == 0)
      sums[r * Width + k] = Cell::multiply_add(a[r], b[k], sums[r * Width + k]);
  }
}

/// For each KV head, the scores of `RowCount` of its queries, from number `first` on.
template <class Cell, Element T, int RowCount>
HWY_NOINLINE void dot_rows_of_group(const Tile& tile, CacheRows cache, Index first, Matrix queries,
                                    float scale, float* scores, PrefetchQueue& shared_queue) {
  constexpr int width = decode_width(RowCount);
  PrefetchQueue queue = shared_queue;  // A local copy, which the stores cannot alias.
  const Index keys = tile.keys;
  const Index group = tile.lanes / cache.heads;
  // Keys outermost: in a token-major cache the heads of a key are adjacent.
  for (Index key = 0; key < keys; key += width) {
    for (Index head = 0; head < cache.heads; ++head) {
      const Index lane = head * group + first;
      Vector sums[round_up(Index{RowCount} * width, 4)];
      const T* rows[width];
      HWY_UNROLL(24)
      for (Vector& sum : sums) sum = hn::Zero(df);
      // Past the tile's end the last key repeats, into scores that nothing reads.
      HWY_UNROLL(4)
      for (int k = 0; k < width; ++k) rows[k] = row_of<T>(cache, std::min(key + k, keys - 1), head);

      for (Index i = 0; i < cache.width; i += Cell::size * vector_lanes) {
        keep_pace<T, Cell::size * width>(queue);
        Vector channels[width];
        Vector query[RowCount];
        HWY_UNROLL(4)
        for (int k = 0; k < width; ++k) channels[k] = cells_at<Cell>(rows[k] + i);
        HWY_UNROLL(6)
        for (int r = 0; r < RowCount; ++r) query[r] = load(queries.row(lane + r) + i / Cell::size);
        add_products<Cell>(query, channels, 0, sums);
      }

      HWY_UNROLL(6)
      for (int n = 0; n < RowCount * width; n += 4) {
        alignas(16) float four[4];
        hn::Store(hn::Mul(sum_each(sums + n), hn::Set(FourFloats(), scale)), FourFloats(), four);
        HWY_UNROLL(4)
        for (int j = n; j < n + 4; ++j) {
          if (j < RowCount * width)
            scores[(key + j % width) * panel_lanes + lane + j / width] = four[j - n];
        }
      }
    }
  }
  shared_queue = queue;
}

template <class Cell, Element T, int... Less>
auto dot_pass(std::integer_sequence<int, Less...> /*all*/, Index rows) {
  static constexpr std::array passes{&dot_rows_of_group<Cell, T, Less + 1>...};
  return passes[to_size(rows - 1)];
}

/// scores[key][lane] = scale · keys[key] · queries[lane]
template <class Cell, Element T>
void decode_dot(const Tile& tile, const CacheRows& keys, Matrix queries, float scale, float* scores,
                PrefetchQueue& queue) {
  // The softmax works on whole vectors, so the lanes past the last must hold numbers too.
  const Index last_vector = (tile.lanes - 1) / vector_lanes * vector_lanes;
  for (Index key = 0; key < tile.keys; ++key) {
    store(hn::Zero(df), scores + key * panel_lanes + last_vector);
  }
  const Index group = tile.lanes / keys.heads;
  for (Index first = 0; first < group; first += next_pass(group - first, decode_rows)) {
    dot_pass<Cell, T>(std::make_integer_sequence<int, decode_rows>(),
                      next_pass(group - first, decode_rows))(tile, keys, first, queries, scale,
                                                             scores, queue);
  }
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
template <Element T, int RowCount, int VectorCount, bool IsPartial>
HWY_NOINLINE void sum_strip(const DecodeSum& all, Index head, Index lane, Index channel) {
  PrefetchQueue queue = all.queue;
  Vector sums[RowCount * VectorCount];
  HWY_UNROLL(24)
  for (Vector& sum : sums) sum = hn::Zero(df);

  const Tile tile = all.tile;
  const CacheRows cache = all.values;
  const float* weights = all.weights + lane;
  for (Index key = 0; key < tile.keys; ++key, weights += panel_lanes) {
    keep_pace<T, VectorCount>(queue);
    Vector values[VectorCount];
    Vector weight[RowCount];
    HWY_UNROLL(4)
    for (int v = 0; v < VectorCount; ++v)
      values[v] = widen(row_of<T>(cache, key, head) + channel + v * vector_lanes);
    HWY_UNROLL(6)
    for (int r = 0; r < RowCount; ++r) weight[r] = splat(weights[r]);
    // A hidden value may be NaN.
    add_products<FloatCell>(weight, values, IsPartial ? ~tile.visible[key] >> lane : 0, sums);
  }
  all.queue = queue;

  const Matrix out = all.out;
  HWY_UNROLL(6)
  for (int r = 0; r < RowCount; ++r) {
    const Vector rescale = splat(all.rescale[lane + r]);
    HWY_UNROLL(4)
    for (int v = 0; v < VectorCount; ++v) {
      float* const target = out.row(lane + r) + channel + v * vector_lanes;
      store(hn::MulAdd(load(target), rescale, sums[r * VectorCount + v]), target);
    }
  }
}

template <Element T, int RowCount = decode_rows>
HWY_INLINE void sum_all_channels(Index rows, const DecodeSum& all, Index head, Index lane) {
  if constexpr (RowCount > 1) {
    if (rows < RowCount) return sum_all_channels<T, RowCount - 1>(rows, all, head, lane);
  }
  constexpr Index strip = decode_width(RowCount) * vector_lanes;
  Index channel = 0;
  for (; all.tile.visible == nullptr && channel + strip <= all.values.width; channel += strip) {
    sum_strip<T, RowCount, decode_width(RowCount), false>(all, head, lane, channel);
  }
  for (; channel < all.values.width; channel += widest_vector) {
    if (all.tile.visible == nullptr) {
      sum_strip<T, RowCount, widest_vector / vector_lanes, false>(all, head, lane, channel);
    } else {
      sum_strip<T, RowCount, widest_vector / vector_lanes, true>(all, head, lane, channel);
    }
  }
}

/// out[lane] = rescale[lane] · out[lane] + Σ weights[key][lane] · values[key]
template <Element T>
void decode_sum(const Tile& tile, const float* weights, const CacheRows& values,
                const float* rescale, Matrix out, PrefetchQueue& queue) {
  const DecodeSum all{tile, weights, values, rescale, out, queue};
  const Index group = tile.lanes / values.heads;
  for (Index head = 0; head < values.heads; ++head) {
    for (Index first = 0; first < group; first += next_pass(group - first, decode_rows)) {
      sum_all_channels<T>(next_pass(group - first, decode_rows), all, head, head * group + first);
    }
  }
}

/// Whether the first matmul takes bf16 pairs. The second's pairs would be those of two keys, which
/// lie apart, and joining them costs what widening does.
inline bool decodes_in_pairs(const Call& call) {
  return call.k.type == ElementType::bf16 && call.dim() % (2 * widest_vector) == 0 &&
         Bf16Matmul::serves(call, false);
}

/// A task is one panel that spans several KV heads, so it reads a token-major cache straight
/// through.
template <class KV>
class DecodeForward final : public ForwardMatmul {
 public:
  explicit DecodeForward(const MatmulContext& context)
      : plan_(context.plan),
        call_(plan_.call),
        k_(context.k),
        v_(context.v),
        lookahead_(context.lookahead),
        keys_(plan_, context.arena, k_.of_tensor),
        values_(plan_, context.arena, v_.of_tensor),
        queries_(context.arena.matrix(panel_lanes, call_.dim())),
        output_(context.arena.matrix(panel_lanes, call_.v_dim())),
        in_pairs_(may_take_pairs && decodes_in_pairs(call_)) {}

  void begin(const Task& task, Index number) override {
    task_ = &task;
    const Panel panel = task.panel(number);
    if (keys_.is_padded()) zero(queries_, panel.lanes());
    (in_pairs_ ? &Pairs::pack : &FloatCell::pack)(
        call_.q.type, PanelRows(call_.q, task.sequence.batch, panel), {.by_channels = queries_});
    zero_output(number, panel.lanes());
    // For a cache that fits beside the core, prefetching only takes time.
    const Index key_bytes = call_.k.shape.heads * (keys_.row_bytes() + values_.row_bytes());
    prefetches_ = task.sequence.keys.count > tuning::cache_bytes().level2 / key_bytes;
  }

  /// The tile's values arrive while its keys are read.
  const float* scores(const Task& task, const KeyBlock& block, const VisibleTile& at,
                      float* scores) override {
    next_keys_ = block.next;
    plan_.reads_values ? expect(v_, at.keys) : expect(k_, next_keys_);
    (in_pairs_ ? &decode_dot<Pairs, KV>
               : &decode_dot<FloatCell, KV>)(at.tile, keys_.read(task, at.keys), queries_,
                                             plan_.scale, scores, *lookahead_.queue());
    return nullptr;
  }

  void exp_and_sum(const Tile& tile, const float* keep, SoftmaxState& state,
                   float* logits) override {
    exp_and_sum_as<FloatCell>(tile, keep, state, logits);
  }

  /// The next keys arrive while the values are read.
  void accumulate(const VisibleTile& at, float* weights, const float* rescale) override {
    expect(k_, next_keys_);
    decode_sum<KV>(at.tile, weights, values_.read(*task_, at.keys), rescale, output_,
                   *lookahead_.queue());
  }

  Matrix output(Index /*number*/, Index /*lanes*/) override { return output_; }
  void zero_output(Index /*number*/, Index lanes) override { zero(output_, lanes); }

 private:
  static constexpr bool may_take_pairs = Bf16Matmul::is_built && std::same_as<KV, bf16>;
  using Pairs = std::conditional_t<may_take_pairs, Bf16Cell, FloatCell>;

  void expect(const KvReader& reader, const Tokens& keys) {
    if (!prefetches_) return;
    lookahead_.expect_keys(*task_, keys, {&reader});
    lookahead_.queue()->touch_pages();
  }

  const Plan& plan_;
  const Call& call_;
  const KvReader& k_;
  const KvReader& v_;
  Lookahead& lookahead_;
  WholeVectorReader keys_, values_;
  Matrix queries_, output_;
  bool in_pairs_;
  bool prefetches_ = false;
  const Task* task_ = nullptr;
  Tokens next_keys_{};
};

template <class KV>
struct DecodeMatmul {
  using Forward = std::conditional_t<std::same_as<KV, bf16>, DecodeForward<KV>,
                                     without_bf16::DecodeForward<KV>>;
  static constexpr bool is_built = Element<KV>;

  static bool serves(const Call& /*call*/, bool decodes) { return decodes; }

  static MatmulTraits traits(const Call& call) {
    return {.arithmetic = {.queries = decodes_in_pairs(call) ? Rounding::bf16 : Rounding::none}};
  }
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
