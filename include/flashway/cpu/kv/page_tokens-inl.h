// Puts one head of one token into a slab, and takes it out again. No token depends on another.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// What each int4 code stands for: Lloyd and Max's values for normal numbers with a deviation of
/// 23, as transformed ones are. They leave a sixth less squared error than even steps.
alignas(16) inline constexpr std::int8_t int4_codebook[16] = {3,  9,  15,  22,  29,  37,  48,  63,
                                                              -3, -9, -15, -22, -29, -37, -48, -63};
inline constexpr float int4_deviation = 23;

/// The value in the int4 codebook that is nearest to each number.
HWY_INLINE Vector nearest_in_codebook(Vector numbers) {
  Vector value = splat(int4_codebook[0]);
  HWY_UNROLL(7)
  for (int code = 1; code < 8; ++code) {
    const Vector halfway =
        splat(static_cast<float>(int4_codebook[code - 1] + int4_codebook[code]) / 2);
    value = hn::IfThenElse(hn::Gt(hn::Abs(numbers), halfway), splat(int4_codebook[code]), value);
  }
  return hn::CopySignToAbs(value, numbers);
}

HWY_INLINE hn::Vec<decltype(di)> code_of(Vector value) {
  Vector code = hn::IfThenElseZero(hn::IsNegative(value), splat(8));
  HWY_UNROLL(7)
  for (int below = 0; below < 7; ++below) {
    code = hn::Add(
        code, hn::IfThenElseZero(hn::Gt(hn::Abs(value), splat(int4_codebook[below])), splat(1)));
  }
  return hn::NearestInt(code);
}

/// Writes the codebook values nearest to the row times `factor`. Returns their dot products with
/// the row and with themselves. The codebook of int8 is the integers.
inline std::pair<float, float> to_codebook(const float* row, Index width, float factor,
                                           bool is_int4, float* nearest) {
  Vector with_numbers = hn::Zero(df);
  Vector with_themselves = hn::Zero(df);
  for (Index i = 0; i < width; i += vector_lanes) {
    const Vector scaled = hn::Mul(load(row + i), splat(factor));
    const Vector value = is_int4 ? nearest_in_codebook(scaled) : hn::Round(scaled);
    with_numbers = hn::MulAdd(value, load(row + i), with_numbers);
    with_themselves = hn::MulAdd(value, value, with_themselves);
    store(value, nearest + i);
  }
  return {hn::ReduceSum(df, with_numbers), hn::ReduceSum(df, with_themselves)};
}

/// Replaces a transformed row by its codebook values, and returns their scale.
inline float quantise(float* row, Index width, bool is_int4) {
  Vector largest = hn::Zero(df);
  for (Index i = 0; i < width; i += vector_lanes)
    largest = hn::Max(largest, hn::Abs(load(row + i)));
  const float size = std::max(hn::ReduceMax(df, largest), std::numeric_limits<float>::min());
  Vector squares = hn::Zero(df);
  for (Index i = 0; i < width; i += vector_lanes) {
    const Vector number = hn::Div(load(row + i), splat(size));
    squares = hn::MulAdd(number, number, squares);
    store(number, row + i);
  }

  // With 16 values it pays to try some factors. The best one points nearest to the row.
  const float spread = std::sqrt(hn::ReduceSum(df, squares) / static_cast<float>(width));
  float best_factor = 127;
  float best_fit = 0;
  for (int trial = 0; is_int4 && spread > 0 && trial < 8; ++trial) {
    const float factor = int4_deviation / spread * (0.82f + 0.05f * static_cast<float>(trial));
    const auto [with_numbers, with_themselves] = to_codebook(row, width, factor, true, row + width);
    if (const float fit = with_numbers * with_numbers / with_themselves; fit > best_fit) {
      best_fit = fit;
      best_factor = factor;
    }
  }
  // This scale leaves the error at right angles to the row, so a strong match keeps its logit.
  const float with_numbers = to_codebook(row, width, best_factor, is_int4, row).first;
  return with_numbers > 0 ? hn::ReduceSum(df, squares) / with_numbers * size : 0;
}

inline bool all_finite(const float* row, Index width) {
  Vector poison = hn::Zero(df);
  for (Index i = 0; i < width; i += vector_lanes)
    poison = hn::MulAdd(load(row + i), hn::Zero(df), poison);
  return hn::AllFalse(df, hn::IsNaN(poison));
}

/// Replaces the floats by the bits of their 16-bit roundings. Returns whether those are all finite.
template <Element T>
bool round_to_bits(float* row, Index width) {
  for (Index i = 0; i < width; i += vector_lanes) {
    T rounded[vector_lanes];
    narrow(load(row + i), rounded);
    store(widen(rounded), row + width + i);
    const auto bits = hn::BitCast(hn::Rebind<std::uint16_t, Floats>(),
                                  hn::LoadU(hn::Rebind<T, Floats>(), rounded));
    store(hn::BitCast(df, hn::PromoteTo(du, bits)), row + i);
  }
  return all_finite(row + width, width);
}

inline float take_mean_off(float* row, Index dim) {
  Vector parts = hn::Zero(df);
  const Vector share = splat(1 / static_cast<float>(dim));
  for (Index i = 0; i < dim; i += vector_lanes) parts = hn::MulAdd(load(row + i), share, parts);
  const float mean = hn::ReduceSum(df, parts);
  for (Index i = 0; i < dim; i += vector_lanes) {
    store(hn::IfThenElseZero(hn::FirstN(df, to_size(dim - i)), hn::Sub(load(row + i), splat(mean))),
          row + i);
  }
  return mean;
}

/// Replaces the floats by their codes, one in each 32 bits. Returns whether all were finite.
inline bool encode(const SlabLayout& layout, std::byte* slab, Index token, float* row) {
  const Index width = layout.width();
  if (layout.type == CacheType::f32) return all_finite(row, width);
  if (layout.type == CacheType::bf16) return round_to_bits<bf16>(row, width);
  if (layout.type == CacheType::f16) return round_to_bits<f16>(row, width);

  const float mean = layout.of_keys ? 0 : take_mean_off(row, layout.dim);
  if (layout.format().is_transformed) hadamard_transform({row, 0}, 1, width, false);
  const bool is_finite = all_finite(row, width);
  if (!is_finite) std::fill_n(row, width, 0.0f);
  const bool is_int4 = layout.type == CacheType::int4;
  const float scale = quantise(row, width, is_int4);
  Vector sum = hn::Zero(df);
  for (Index i = 0; i < width; i += vector_lanes) {
    sum = hn::Add(sum, load(row + i));
    const auto code = is_int4 ? code_of(load(row + i)) : hn::NearestInt(load(row + i));
    store(hn::BitCast(df, hn::And(code, hn::Set(di, 0xff))), row + i);
  }
  // A key's NaN then reaches its scores by itself. A value's must stay out of hidden pairs.
  TokenScales& scales = layout.scales(slab);
  scales.scale[to_size(token)] =
      !is_finite && layout.of_keys ? std::numeric_limits<float>::quiet_NaN() : scale;
  scales.offset[to_size(token)] = layout.of_keys ? hn::ReduceSum(df, sum) : is_finite ? mean : 0;
  return is_finite;
}

/// Packs codes of `bits` each side by side, in place.
inline void close_up(float* codes, Index count, Index bits) {
  const hn::Repartition<std::uint64_t, Floats> d_longs;
  for (; bits < 32; bits *= 2, count /= 2) {
    for (Index i = 0; i < count; i += vector_lanes) {
      const auto pairs = hn::BitCast(d_longs, load(codes + i));
      const auto joined =
          hn::BitCast(du, hn::Or(pairs, hn::ShiftRightSame(pairs, static_cast<int>(32 - bits))));
      hn::StoreU(hn::BitCast(df, hn::ConcatEven(du, joined, joined)), df, codes + i / 2);
    }
  }
}

inline void store_token(const SlabLayout& layout, std::byte* slab, Index token, float* row) {
  const bool is_finite = encode(layout, slab, token, row);
  std::uint64_t& not_finite = layout.not_finite(slab);
  not_finite = (not_finite & ~(std::uint64_t{1} << token)) | std::uint64_t{!is_finite} << token;

  const Index width = layout.width();
  const Index bits = layout.bits();
  if (layout.of_keys && layout.type == CacheType::f16) {
    for (Index channel = 0; channel < width; ++channel)
      std::memcpy(slab + 2 * (channel * page_tokens + token), row + channel, 2);
  } else if (layout.of_keys) {
    close_up(row, width, bits);
    for (Index word = 0; word < width * bits / 32; ++word)
      std::memcpy(slab + 4 * (word * page_tokens + token), row + word, 4);
  } else if (layout.type == CacheType::f16) {
    close_up(row, width, bits);
    std::memcpy(slab + 2 * token * width, row, to_size(2 * width));
  } else {
    float* const words = reinterpret_cast<float*>(slab) + token / layout.per_word() * width;
    const auto shift = static_cast<int>(token % layout.per_word() * bits);
    const auto own = hn::Set(du, ~std::uint32_t{0} >> (32 - bits) << shift);
    for (Index i = 0; i < width; i += vector_lanes) {
      const auto codes = hn::ShiftLeftSame(hn::BitCast(du, load(row + i)), shift);
      store(hn::BitCast(df, hn::Or(hn::AndNot(own, hn::BitCast(du, load(words + i))), codes)),
            words + i);
    }
  }
}

inline void load_token(const SlabLayout& layout, std::byte* slab, Index token, float* row) {
  const Index width = layout.width();
  for (Index channel = 0; channel < width; ++channel) {
    const Index bit = layout.bit_of(token, channel);
    const std::byte* const code = slab + bit / 8;
    switch (layout.type) {
      case CacheType::f32:
        row[channel] = load_float(reinterpret_cast<const float*>(code));
        break;
      case CacheType::bf16:
        row[channel] = load_float(reinterpret_cast<const bf16*>(code));
        break;
      case CacheType::f16:
        row[channel] = load_float(reinterpret_cast<const f16*>(code));
        break;
      case CacheType::int8:
        row[channel] = std::to_integer<std::int8_t>(*code);
        break;
      case CacheType::int4:
        row[channel] = int4_codebook[std::to_integer<int>(*code) >> bit % 8 & 15];
        break;
    }
  }
  if (!layout.is_quantised()) return;
  const bool is_finite = (layout.not_finite(slab) >> token & 1) == 0;
  const float scale = is_finite ? layout.scales(slab).scale[to_size(token)]
                                : std::numeric_limits<float>::quiet_NaN();
  for (Index i = 0; i < width; i += vector_lanes)
    store(hn::Mul(load(row + i), splat(scale)), row + i);
  if (layout.format().is_transformed) hadamard_transform({row, 0}, 1, width, true);
  const Vector mean = splat(layout.of_keys ? 0 : layout.scales(slab).offset[to_size(token)]);
  for (Index i = 0; i < width; i += vector_lanes) store(hn::Add(load(row + i), mean), row + i);
}

inline TokenKernels token_kernels_of(Target /*target*/) { return {&store_token, &load_token}; }

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
