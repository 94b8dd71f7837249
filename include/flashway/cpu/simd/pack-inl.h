// Copies between a caller's tensors and scratch. Nothing outside a row is read or written.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// Rows are often kilobytes apart, where hardware prefetchers do not follow.
template <Element T>
HWY_INLINE void prefetch_row(const Rows& rows, Index row) {
  constexpr Index rows_ahead = 8;
  if (rows.stride != 1 || row + rows_ahead >= rows.count) return;
  const std::byte* const start = rows.starts[row + rows_ahead];
  for (Index byte = 0; byte < rows.width * Index{sizeof(T)}; byte += 64)
    hwy::Prefetch(start + byte);
}

template <Element T>
HWY_INLINE Vector widen_at(const Rows& rows, Index whole, Index row, Index first) {
  if (HWY_LIKELY(first < whole)) return widen(reinterpret_cast<const T*>(rows.starts[row]) + first);
  return widen_any<T>(rows, row, first);
}

template <Element T>
void read_rows(const Rows& from, Matrix to) {
  const Rows rows = from;  // A local copy, which the stores cannot alias.
  const Index whole = whole_vector_width(rows);
  for (Index row = 0; row < rows.count; ++row) {
    prefetch_row<T>(rows, row);
    const T* const source = reinterpret_cast<const T*>(rows.starts[row]);
    float* const target = to.row(row);
    for (Index i = 0; i < whole; i += vector_lanes) store(widen(source + i), target + i);
    for (Index i = whole; i < rows.width; i += vector_lanes) {
      store(widen_any<T>(from, row, i), target + i);
    }
  }
}

template <Element T>
bool all_at_most(const Rows& rows, float limit) {
  const Index whole = whole_vector_width(rows);
  for (Index row = 0; row < rows.count; ++row) {
    prefetch_row<T>(rows, row);
    const T* const source = reinterpret_cast<const T*>(rows.starts[row]);
    Lanes all = hn::Not(hn::MaskFalse(df));
    for (Index i = 0; i < whole; i += vector_lanes)
      all = hn::And(all, hn::Le(widen(source + i), splat(limit)));
    if (!hn::AllTrue(df, all)) return false;
    for (Index i = whole; i < rows.width; ++i) {
      if (!(load_float(source + i * rows.stride) <= limit)) return false;
    }
  }
  return true;
}

template <Element T>
void pack_channel_pairs(const Rows& from, Matrix to) {
  const Rows rows = from;  // A local copy, which the stores cannot alias.
  const Index whole = whole_vector_width(rows);
  for (Index row = 0; row < rows.count; ++row) {
    prefetch_row<T>(rows, row);
    for (Index i = 0; i < rows.width; i += 2 * vector_lanes) {
      const Index next = i + vector_lanes;
      if (std::same_as<T, bf16> && next < whole) {
        const bf16* const source = reinterpret_cast<const bf16*>(rows.starts[row]) + i;
        store(hn::BitCast(df, hn::LoadU(PairCell::Halves(), source)), to.row(row) + i / 2);
      } else {
        const Vector first = widen_at<T>(rows, whole, row, i);
        const Vector second =
            next < rows.width ? widen_at<T>(rows, whole, row, next) : hn::Zero(df);
        store(PairCell::concatenate(first, second), to.row(row) + i / 2);
      }
    }
  }
}

template <Element T>
void pack_row_pairs(const Rows& from, Matrix to) {
  const Rows rows = from;
  const Index whole = whole_vector_width(rows);
  for (Index row = 0; row < rows.count; row += 2) {
    prefetch_row<T>(rows, row);
    prefetch_row<T>(rows, row + 1);
    for (Index i = 0; i < rows.width; i += vector_lanes) {
      const Vector even = widen_at<T>(rows, whole, row, i);
      const Vector odd = row + 1 < rows.count ? widen_at<T>(rows, whole, row + 1, i) : hn::Zero(df);
      if constexpr (std::same_as<T, bf16>) {  // Nothing to round.
        const Vector low = hn::BitCast(df, hn::ShiftRight<16>(hn::BitCast(du, even)));
        store(hn::Or(low, odd), to.row(row / 2) + i);
      } else {
        const Vector both[] = {even, odd};
        store(PairCell::from(both), to.row(row / 2) + i);
      }
    }
  }
}

template <class Cell, Element T>
Operand pack(const Rows& from, const Operand& to) {
  if constexpr (Cell::size == 1) {
    const Matrix both = to.by_rows.data != nullptr ? to.by_rows : to.by_channels;
    read_rows<T>(from, both);
    return {both, both};
  } else {
    if (to.by_channels.data != nullptr) pack_channel_pairs<T>(from, to.by_channels);
    if (to.by_rows.data != nullptr) pack_row_pairs<T>(from, to.by_rows);
    return to;
  }
}

template <Element T>
void write_rows(Matrix from, const float* factors, Index factor_step, const Rows& to) {
  const Index whole = whole_vector_width(to);
  for (Index row = 0; row < to.count; ++row) {
    prefetch_row<T>(to, row);
    const Vector factor = splat(factors[row * factor_step]);
    const float* const source = from.row(row);
    T* const target = reinterpret_cast<T*>(to.starts[row]);
    for (Index i = 0; i < whole; i += vector_lanes) {
      narrow(hn::Mul(load(source + i), factor), target + i);
    }
    for (Index i = whole; i < to.width; i += vector_lanes) {
      T elements[vector_lanes];
      narrow(hn::Mul(load(source + i), factor), elements);
      for (Index j = 0; j < std::min(vector_lanes, to.width - i); ++j) {
        std::memcpy(static_cast<void*>(target + (i + j) * to.stride), elements + j, sizeof(T));
      }
    }
  }
}

inline void add_to_tensor(Matrix from, float factor, const Rows& to) {
  const Rows rows = to;
  const Index whole = whole_vector_width(rows);
  for (Index row = 0; row < rows.count; ++row) {
    prefetch_row<float>(rows, row);
    const float* const source = from.row(row);
    auto* const target = reinterpret_cast<float*>(rows.starts[row]);
    for (Index i = 0; i < whole; i += vector_lanes) {
      narrow(hn::MulAdd(load(source + i), splat(factor), widen(target + i)), target + i);
    }
    for (Index i = whole; i < rows.width; ++i) target[i * rows.stride] += factor * source[i];
  }
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
