#pragma once

#include <algorithm>
#include <concepts>
#include <memory>
#include <utility>

#include "flashway/detail/layout_checks.h"
#include "flashway/mask/detail/block_lists.h"

namespace flashway {

/// Each block of queries sees the blocks of keys that are in its list. Blocks count along the
/// tensors' seq axes. The constructor reads the lists once, and copies share the result.
class BlockSparse {
 public:
  /// `lists` is [batch, heads, query blocks, n], in any order, with -1 for an unused place. Its
  /// heads divide the call's, and the other two axes may have size 1.
  template <std::signed_integral T>
  BlockSparse(const PairView<T>& lists, BlockSizes size) : shape_(lists.shape()), size_(size) {
    detail::require(1 <= std::min(size.q, size.kv) && std::max(size.q, size.kv) <= detail::max_seq,
                    "BlockSparse has blocks of ", size.q, " queries and ", size.kv,
                    " keys; expected 1 to ", detail::max_seq, " of each");
    detail::check_layout("the lists of BlockSparse", lists.data(), shape_, lists.strides(),
                         sizeof(T));
    auto sorted = std::make_shared<detail::SortedLists>();
    const Index count = shape_.batch * shape_.heads * shape_.queries;
    for (Index list = 0; list < count; ++list) {
      const Index plane = list / shape_.queries;
      for (Index place = 0; place < shape_.keys; ++place) {
        const Index block = *lists.address(plane / shape_.heads, plane % shape_.heads,
                                           list % shape_.queries, place);
        detail::require(block >= -1, "BlockSparse lists the key block ", block,
                        "; expected 0 or more, or -1 for none");
        // A block past the last key of any call is refused when it meets one.
        if (block >= 0 && block < detail::max_seq)
          sorted->blocks.push_back(static_cast<std::int32_t>(block));
        last_block_ = std::max(last_block_, block);
      }
      sorted->end_list();
    }
    sorted_ = std::move(sorted);
  }

  static bool borrows_nothing() { return true; }

  MaskTraits traits() const {
    const BlockSizes blocks{shape_.queries > 1 ? size_.q : 0, size_.kv};
    return {.reads_query_positions = false,
            .reads_head = shape_.heads > 1,
            .distinct_heads = shape_.heads,
            .blocks = size_.kv >= least_tiled_block ? blocks : BlockSizes{},
            .scatters = true};
  }

  /// Called by the library at the start of each call.
  detail::BlockLists prepare(const MaskExtent& extent) const {
    detail::require(sorted_ != nullptr, "the BlockSparse was moved from");
    const Index query_blocks = detail::ceil_div(extent.queries, size_.q);
    const Index key_blocks = detail::ceil_div(extent.keys, size_.kv);
    const bool heads_fit = shape_.heads > 0 ? extent.heads % shape_.heads == 0 : extent.heads == 0;
    detail::require(heads_fit && (shape_.batch == 1 || shape_.batch == extent.batch) &&
                        (shape_.queries == 1 || shape_.queries == query_blocks),
                    "the lists of BlockSparse have shape ", shape_, "; expected a batch of 1 or ",
                    extent.batch, ", a divisor of ", extent.heads, " heads, and 1 or ",
                    query_blocks, " blocks of queries");
    detail::require(last_block_ < key_blocks, "BlockSparse lists the key block ", last_block_,
                    ", but ", extent.keys, " keys make only ", key_blocks, " blocks of ", size_.kv);
    return {sorted_, shape_, size_, extent.heads / std::max<Index>(1, shape_.heads)};
  }

 private:
  /// Tiles cut to match blocks of fewer keys are slower than whole tiles, or than gathering.
  static constexpr Index least_tiled_block = 16;

  PairAxes shape_;
  BlockSizes size_;
  Index last_block_ = -1;
  std::shared_ptr<const detail::SortedLists> sorted_;
};

}  // namespace flashway
