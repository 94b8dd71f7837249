// Widens a caller's quantised blocks to floats, which hold their numbers exactly.
#ifndef FLASHWAY_SIMD_BLOCKS_INL_H
#define FLASHWAY_SIMD_BLOCKS_INL_H

#include <concepts>
#include <cstdint>
#include <cstring>

#include "flashway/block_formats.h"
#include "flashway/cpu/simd/integers-inl.h"
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/detail/convert.h"

#include "flashway/cpu/simd/target/begin.h"
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

HWY_INLINE Vector splat_f16(const f16* number) {
  if constexpr (!converts_f16) return splat(load_float(number));
  std::uint16_t bits = 0;
  std::memcpy(&bits, number, sizeof bits);
  return hn::PromoteTo(df, hn::BitCast(hn::Rebind<f16, Floats>(),
                                       hn::Set(hn::Rebind<std::uint16_t, Floats>(), bits)));
}

/// The numbers of one block, a vector at a time.
template <BlockFormat Block>
class BlockNumbers {
 public:
  BlockNumbers() = default;

  HWY_INLINE explicit BlockNumbers(const Block* block)
      : block_(block), factors_(splat_f16(&block->scale)) {
    if constexpr (looks_up) factors_ = hn::Mul(factors_, hn::Iota(df, -zero_code<Block>));
  }

  /// `first` is a multiple of the lanes, so the vector lies in one half of the block.
  HWY_INLINE Vector from(Index first) const {
    if constexpr (looks_up) {
      return hn::TableLookupLanes(factors_, hn::IndicesFromVec(df, nibbles(first)));
    } else if constexpr (HasOffset<Block>) {
      return hn::MulAdd(hn::ConvertTo(df, levels(first)), factors_, splat_f16(&block_->offset));
    } else {
      return hn::Mul(hn::ConvertTo(df, levels(first)), factors_);
    }
  }

 private:
  using Integers = hn::Vec<decltype(di)>;

  /// Where one vector holds the number of each of the 16 codes, a shuffle does all the arithmetic.
  static constexpr bool looks_up = std::same_as<Block, q4_0> && vector_lanes == 16;

  HWY_INLINE Integers nibbles(Index first) const {
    const auto* const bytes = reinterpret_cast<const std::uint8_t*>(&block_->nibbles);
    const Integers pairs =
        hn::PromoteTo(di, hn::LoadU(hn::Rebind<std::uint8_t, Floats>(), bytes + first % 16));
    return first < 16 ? hn::And(pairs, hn::Set(di, 15)) : hn::ShiftRight<4>(pairs);
  }

  /// What the scale multiplies.
  HWY_INLINE Integers levels(Index first) const {
    if constexpr (std::same_as<Block, q8_0>) {
      const auto* const codes = reinterpret_cast<const std::int8_t*>(&block_->codes);
      return hn::PromoteTo(di, hn::LoadU(hn::Rebind<std::int8_t, Floats>(), codes + first));
    } else if constexpr (std::same_as<Block, iq4_nl>) {
      const auto bytes = hn::TableLookupBytes(hn::LoadDup128(d_bytes, iq4_nl::codebook.data()),
                                              hn::BitCast(d_bytes, nibbles(first)));
      return hn::ShiftRight<24>(hn::ShiftLeft<24>(hn::BitCast(di, bytes)));
    } else {
      Integers codes = nibbles(first);
      if constexpr (HasFifthBits<Block>) {
        std::uint32_t bits = 0;
        std::memcpy(&bits, &block_->fifth_bits, sizeof bits);
        codes = hn::Or(
            codes, hn::IfThenElseZero(hn::RebindMask(di, lanes_of(bits, first)), hn::Set(di, 16)));
      }
      return hn::Sub(codes, hn::Set(di, zero_code<Block>));
    }
  }

  const Block* block_;
  Vector factors_;  ///< The scale in each lane, or if it looks up, the number of each code.
};

template <>
class BlockNumbers<f8_e4m3> {
 public:
  HWY_INLINE explicit BlockNumbers(const f8_e4m3* block) : codes_(block->codes.data()) {}

  HWY_INLINE Vector from(Index first) const {
    const auto codes =
        hn::PromoteTo(di, hn::LoadU(hn::Rebind<std::uint8_t, Floats>(), codes_ + first));
    const auto size = hn::And(codes, hn::Set(di, 127));
    // The exponent's bias goes from 7 to 127. Codes below 8 are subnormal, and 127 is NaN.
    auto bits = hn::Add(hn::ShiftLeft<20>(size), hn::Set(di, 120 << 23));
    const Vector subnormal = hn::Mul(hn::ConvertTo(df, size), splat(0x1p-9f));
    bits = hn::IfThenElse(hn::Lt(size, hn::Set(di, 8)), hn::BitCast(di, subnormal), bits);
    bits = hn::Or(bits, hn::VecFromMask(di, hn::Eq(size, hn::Set(di, 127))));
    return hn::BitCast(df, hn::Or(bits, hn::ShiftLeft<24>(hn::Xor(codes, size))));
  }

 private:
  const std::uint8_t* codes_;
};

template <BlockFormat Block>
HWY_NOINLINE void widen_blocks(const Rows& from, Matrix to) {
  const Rows rows = from;  // A local copy, which the stores cannot alias.
  for (Index row = 0; row < rows.count; ++row) {
    const auto* block = reinterpret_cast<const Block*>(rows.starts[row]);
    for (Index channel = 0; channel < rows.width; channel += block_numbers, ++block) {
      const BlockNumbers<Block> numbers(block);
      HWY_UNROLL(8)
      for (Index i = 0; i < block_numbers; i += vector_lanes) {
        store(numbers.from(i), to.row(row) + channel + i);
      }
    }
  }
}

/// Null for a type of plain numbers. It is a template so that only a file that may meet blocks
/// compiles their kernels.
template <class KV>
WidenBlocks block_widener(Target /*target*/, ElementType type) {
  return visit_stored<KV>(type, []<class T>(T) -> WidenBlocks {
    if constexpr (BlockFormat<T>) return &widen_blocks<T>;
    return nullptr;
  });
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
#include "flashway/cpu/simd/target/end.h"

#ifdef FLASHWAY_TARGET
#undef FLASHWAY_SIMD_BLOCKS_INL_H
#include "flashway/cpu/simd/blocks-inl.h"
#endif
#endif
