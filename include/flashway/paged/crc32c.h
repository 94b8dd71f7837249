// CRC-32C (Castagnoli), as RFC 3720 defines it. In up to 256 MiB it finds any three flipped bits,
// any odd number of them, and any damage within 32 neighbouring bits.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "flashway/detail/buffer.h"
#include "flashway/detail/os/crc32c_instruction.h"

namespace flashway::detail {

/// What `Bytes` zero bytes make of a remainder. That is linear, so a table for each byte gives it.
template <Index Bytes>
class PastZeros {
 public:
  PastZeros() {
    for (unsigned bit = 0; bit < 32; ++bit) {
      std::uint32_t alone = 1U << bit;
      for (int step = 0; step < 8 * Bytes; ++step) alone = alone >> 1 ^ (alone & 1) * 0x82f63b78;
      for (unsigned byte = 0; byte < 256; ++byte)
        tables_[bit / 8][byte] ^= (byte >> bit % 8 & 1) * alone;
    }
  }

  std::uint64_t operator()(std::uint64_t remainder) const {
    return tables_[0][remainder & 0xff] ^ tables_[1][remainder >> 8 & 0xff] ^
           tables_[2][remainder >> 16 & 0xff] ^ tables_[3][remainder >> 24 & 0xff];
  }

 private:
  std::array<std::array<std::uint32_t, 256>, 4> tables_{};
};

/// Takes eight bytes into a remainder.
template <bool ByInstruction>
std::uint64_t crc32c_step(std::uint64_t remainder, const std::byte* bytes) {
  std::uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  if constexpr (ByInstruction) return crc32c_instruction(remainder, word);
  static const PastZeros<4> past_half;
  return past_half(past_half(remainder ^ word) ^ word >> 32);
}

/// A step has a latency of three cycles, so four stretches go side by side, and are then joined.
template <bool ByInstruction>
std::uint32_t crc32c_by(const std::byte* bytes, Index size, std::byte* copy) {
  constexpr Index stretch = 512, block = 4 * stretch;
  static const PastZeros<stretch> past_a_stretch;
  // The CPU's own prefetcher cannot follow the four.
  const auto prefetch_ahead_of = [](const std::byte* line) {
    const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(line) + 4096;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the end.
    __builtin_prefetch(reinterpret_cast<const void*>(ahead));
  };
  std::uint64_t all = 0xffffffff;
  Index done = 0;
  for (; done + block <= size; done += block) {
    std::array<std::uint64_t, 4> parts{};
    for (Index at = 0; at < stretch; at += cache_line) {
#pragma GCC unroll 32
      for (Index step = 0; step < 32; ++step) {
        std::uint64_t& part = parts[to_size(step % 4)];
        part =
            crc32c_step<ByInstruction>(part, bytes + done + step % 4 * stretch + at + step / 4 * 8);
      }
#pragma GCC unroll 4
      for (Index number = 0; number < 4; ++number) {
        const Index line = done + 4 * at + number * cache_line;
        prefetch_ahead_of(bytes + line);
        if (copy == nullptr) continue;
        prefetch_ahead_of(copy + line);
        std::memcpy(copy + line, bytes + line, cache_line);
      }
    }
#pragma GCC unroll 4
    for (const std::uint64_t part : parts) all = past_a_stretch(all) ^ part;
  }
  if (copy != nullptr) std::copy(bytes + done, bytes + size, copy + done);
  for (; done < size; done += 8) all = crc32c_step<ByInstruction>(all, bytes + done);
  return ~static_cast<std::uint32_t>(all);
}

/// `size` is a multiple of 8. Unless `copy` is null, it copies the bytes there in the same pass.
inline std::uint32_t crc32c(const void* bytes, Index size, std::byte* copy = nullptr) {
  return (has_crc32c_instruction()
              ? crc32c_by<true>
              : crc32c_by<false>)(static_cast<const std::byte*>(bytes), size, copy);
}

}  // namespace flashway::detail
