// Moves tokens and states between a caller's tensors and scratch, and multiplies rows of scratch.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// Up to a chunk's rows of one head.
struct Place {
  Index batch;
  Range tokens;
  Index head;
  Range channels;
};

template <class Visit>
HWY_INLINE void with_rows(const Tensor& tensor, const Place& at, const Visit& visit) {
  std::array<std::byte*, chunk_tokens> starts{};
  for (Index row = 0; row < at.tokens.size(); ++row)
    starts[to_size(row)] =
        tensor.address(at.batch, at.tokens.begin + row, at.head, at.channels.begin);
  visit(Rows{starts.data(), at.tokens.size(), at.channels.size(), tensor.strides.dim});
}

/// Each row gets zeros up to a whole vector.
inline void read_tokens(const Tensor& tensor, const Place& at, Matrix to) {
  with_rows(tensor, at, [&](const Rows& rows) HWY_ATTR { read_rows_of(tensor.type, rows, to); });
}

/// It does nothing for a tensor that was left out.
inline void write_tokens(Matrix from, const Tensor& tensor, const Place& at, float factor = 1) {
  if (!tensor.given()) return;
  with_rows(tensor, at, [&](const Rows& rows) HWY_ATTR {
    visit_element(tensor.type, [&]<class T>(T) HWY_ATTR { write_rows<T>(from, &factor, 0, rows); });
  });
}

inline void prefetch_tokens(const Tensor& tensor, const Place& at, PrefetchQueue& queue) {
  if (!tensor.given() || at.tokens.size() == 0 ||
      (tensor.strides.dim != 1 && at.channels.size() > 1))
    return;
  const Index size = size_of(tensor.type);
  queue.add(tensor.address(at.batch, at.tokens.begin, at.head, at.channels.begin),
            at.channels.size() * size, at.tokens.size(), tensor.strides.seq * size);
}

/// Moves one head's state between a caller's tensor and [channel of k][column] in scratch.
class StateCopier {
 public:
  StateCopier(Index dim, Arena& arena) : dim_(dim), by_columns_(arena.matrix(chunk_tokens, dim)) {}

  /// Room for a state. A transposition writes whole squares of vectors.
  static Matrices take(Arena& arena, const DeltaCall& call, Index count) {
    return arena.matrices(count, round_up(call.dim(), widest_vector), call.v_dim());
  }

  /// A tensor that was left out reads as 0.
  void read(const Tensor& tensor, const DeltaHead& at, Matrix state) const {
    if (!tensor.given()) return zero(state, dim_);
    for_each_part(tensor, at, [&](const Tensor& view, const Place& part, bool by_columns) HWY_ATTR {
      read_tokens(view, part, by_columns ? by_columns_ : state.from(part.tokens.begin));
      if (!by_columns) return;
      transpose(by_columns_, part.tokens.size(), dim_,
                {state.data + part.tokens.begin - at.columns.begin, state.pitch});
    });
  }

  void write(Matrix state, const Tensor& tensor, const DeltaHead& at) const {
    if (!tensor.given()) return;
    for_each_part(tensor, at, [&](const Tensor& view, const Place& part, bool by_columns) HWY_ATTR {
      if (by_columns) {
        transpose({state.data + part.tokens.begin - at.columns.begin, state.pitch}, dim_,
                  part.tokens.size(), by_columns_);
      }
      write_tokens(by_columns ? by_columns_ : state.from(part.tokens.begin), view, part);
    });
  }

 private:
  /// Goes along whichever axis of the tensor is contiguous.
  template <class Visit>
  void for_each_part(Tensor view, const DeltaHead& at, const Visit& visit) const {
    const bool by_columns = view.strides.seq == 1 && view.strides.dim != 1;
    Range rows{0, dim_};
    Range channels = at.columns;
    if (by_columns) {
      std::swap(view.strides.seq, view.strides.dim);
      std::swap(rows, channels);
    }
    for (Index row = rows.begin; row < rows.end; row += chunk_tokens) {
      visit(
          view,
          Place{
              at.sequence.number, {row, std::min(row + chunk_tokens, rows.end)}, at.head, channels},
          by_columns);
    }
  }

  Index dim_;
  Matrix by_columns_;
};

/// Calls visit(an array of vectors to sum into, its first channel) along a row. A caller has to be
/// inlined or flattened, or each store makes `visit` read its captures again.
template <class Visit>
HWY_INLINE void for_each_strip(Index width, const Visit& visit) {
  Index first = 0;
  for (; first + 4 * vector_lanes <= round_up(width, vector_lanes); first += 4 * vector_lanes) {
    Vector strip[4];
    visit(strip, first);
  }
  for (; first < width; first += vector_lanes) {
    Vector strip[1];
    visit(strip, first);
  }
}

/// target += Σ weights[row · step] · rows[row]. No other row is touched, so a NaN in a later token
/// stays out of an earlier one's results.
HWY_INLINE void add_weighted_rows(const float* weights, Index step, Matrix rows, Range which,
                                  Index width, float* target) {
  for_each_strip(width, [&]<std::size_t Count>(Vector(&sums)[Count], Index first) HWY_ATTR {
    HWY_UNROLL(4)
    for (std::size_t v = 0; v < Count; ++v) sums[v] = load(target + first + v * vector_lanes);
    for (Index row = which.begin; row < which.end; ++row) {
      const Vector weight = splat(weights[row * step]);
      HWY_UNROLL(4)
      for (std::size_t v = 0; v < Count; ++v)
        sums[v] = hn::MulAdd(weight, load(rows.row(row) + first + v * vector_lanes), sums[v]);
    }
    HWY_UNROLL(4)
    for (std::size_t v = 0; v < Count; ++v) store(sums[v], target + first + v * vector_lanes);
  });
}

/// Adds up the 128-bit blocks of a vector.
template <class Tag>
HWY_INLINE hn::Vec<hn::Full128<float>> sum_of_blocks(Tag /*tag*/, hn::Vec<Tag> numbers) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return numbers;
  } else {
    const hn::Half<Tag> half;
    return sum_of_blocks(half, hn::Add(hn::LowerHalf(half, numbers), hn::UpperHalf(half, numbers)));
  }
}

/// The sums of four vectors' lanes, in half the instructions of four reductions.
HWY_INLINE void store_four_sums(const Vector (&of)[4], float* sums) {
  const auto folded = [](Vector a, Vector b) HWY_ATTR {
    return hn::Add(hn::InterleaveLower(df, a, b), hn::InterleaveUpper(df, a, b));
  };
  hn::StoreU(sum_of_blocks(df, folded(folded(of[0], of[2]), folded(of[1], of[3]))),
             hn::Full128<float>(), sums);
}

HWY_INLINE void set_scaled(const float* from, float factor, Index width, float* to) {
  for (Index i = 0; i < width; i += vector_lanes)
    store(hn::Mul(load(from + i), splat(factor)), to + i);
}

/// The micro-kernel's cell for C = row_scales[row] · `rescale` + A B, where that is a matrix like
/// C.
struct DecayingCell : FloatCell {
  static constexpr bool has_own_epilogue = true;

  template <std::size_t RowCount, std::size_t VectorCount>
  static HWY_INLINE void finish(const Gemm& p, Index row, Index column,
                                const Vector (&sums)[RowCount][VectorCount]) {
    const Index pitch = p.c.pitch;
    const float* const decays = p.row_scales + row;
    const float* from = p.rescale + row * pitch + column;
    float* to = p.c.row(row) + column;
    HWY_UNROLL(6)
    for (std::size_t r = 0; r < RowCount; ++r, from += pitch, to += pitch) {
      const Vector decay = splat(decays[r]);
      HWY_UNROLL(4)
      for (std::size_t v = 0; v < VectorCount; ++v)
        store(hn::MulAdd(load(from + v * vector_lanes), decay, sums[r][v]), to + v * vector_lanes);
    }
  }
};

/// The sizes of a product of [rows, steps] and [steps, columns].
struct Product {
  Index rows, steps, columns;
  PrefetchQueue* prefetch;

  /// c = a b, or c += a b
  void into(Matrix c, Matrix a, Matrix b, bool adds = false) const {
    run_gemm<FloatCell>(
        {rows, columns, steps, a.data, a.pitch, 1, b.data, b.pitch, c, prefetch, adds});
  }

  /// after = diag(decays) before + aᵀ b. The two may be one matrix.
  void onto_decayed(Matrix after, const float* decays, Matrix before, Matrix a, Matrix b) const {
    Gemm gemm{rows, columns, steps, a.data, 1, a.pitch, b.data, b.pitch, after, prefetch};
    gemm.rescale = before.data;
    gemm.row_scales = decays;
    run_gemm<DecayingCell>(gemm);
  }
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
