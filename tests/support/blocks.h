// Random K or V in a block format, against a guard page.
#pragma once

#include <cstring>
#include <vector>

#include "flashway/detail/call.h"
#include "support/strided_tensor.h"

namespace flashway::test {

/// Any bits are valid codes. The scales differ from block to block, in size and sign.
template <BlockFormat Block>
Block random_block(Choices& choices) {
  std::array<std::uint8_t, sizeof(Block)> bytes{};
  for (std::uint8_t& byte : bytes) byte = static_cast<std::uint8_t>(choices.bits());
  Block block;
  std::memcpy(static_cast<void*>(&block), bytes.data(), sizeof block);
  if constexpr (std::same_as<Block, f8_e4m3>) {
    for (std::uint8_t& code : block.codes) code &= 0xbf;  // Below 2, and so not NaN.
  } else {
    const bool has_bytes = std::same_as<Block, q8_0> || std::same_as<Block, iq4_nl>;
    detail::store_float(choices.normal() / (has_bytes ? 64.0f : 8.0f), &block.scale);
  }
  if constexpr (detail::HasOffset<Block>) detail::store_float(choices.normal(), &block.offset);
  return block;
}

template <BlockFormat Block>
std::vector<Block> random_blocks(Index count) {
  Choices choices(1);
  std::vector<Block> blocks(detail::to_size(count));
  for (Block& block : blocks) block = random_block<Block>(choices);
  return blocks;
}

/// In any type that K and V may have.
class RandomTokens {
 public:
  RandomTokens(Choices& choices, detail::ElementType type, const Axes& shape)
      : memory_(detail::to_size(shape.batch * shape.seq * shape.heads *
                                detail::format_of(type).bytes_for(shape.dim)),
                choices.one_in(2)) {
    detail::visit_stored(type, [&]<class T>(T) {
      const std::span items(reinterpret_cast<T*>(memory_.bytes().data()),
                            memory_.bytes().size() / sizeof(T));
      for (T& item : items) {
        if constexpr (BlockFormat<T>) {
          item = random_block<T>(choices);
        } else {
          detail::store_float(choices.normal() + 0.5f, &item);
        }
      }
      tensor = detail::erase_stored(
          choices.one_in(2) ? bshd(items.data(), shape.batch, shape.seq, shape.heads, shape.dim)
                            : bhsd(items.data(), shape.batch, shape.heads, shape.seq, shape.dim));
    });
  }

  detail::Tensor tensor;

 private:
  GuardedMemory memory_;
};

}  // namespace flashway::test
