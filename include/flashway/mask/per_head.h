#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "flashway/mask/any_mask.h"

namespace flashway {

/// A mask of its own for each query head, such as local heads beside global ones.
class PerHead {
  struct Prepared {
    std::vector<decltype(AnyMask().prepare({}))> heads;

    Visibility classify(const MaskTile& tile) const {
      return heads[detail::to_size(tile.head)].classify(tile);
    }
    void fill(const MaskTile& tile, KeyBits bits) const {
      heads[detail::to_size(tile.head)].fill(tile, bits);
    }
    void fill_row(const MaskTile& tile, detail::RowBits& row) const {
      heads[detail::to_size(tile.head)].fill_row(tile, row);
    }
  };

 public:
  explicit PerHead(std::vector<AnyMask> masks) : masks_(std::move(masks)) {}

  bool borrows_nothing() const { return std::ranges::all_of(masks_, &AnyMask::borrows_nothing); }

  MaskTraits traits() const {
    MaskTraits all{.reads_query_positions = false};
    for (const AnyMask& mask : masks_) all = detail::joined(all, mask.traits());
    return all;
  }

  /// Called by the library at the start of each call.
  Prepared prepare(const MaskExtent& extent) const {
    detail::require(std::ssize(masks_) == extent.heads, "PerHead has ", masks_.size(),
                    " masks; expected ", extent.heads, ", one for each query head");
    Prepared result;
    result.heads.reserve(masks_.size());
    for (const AnyMask& mask : masks_) result.heads.push_back(mask.prepare(extent));
    return result;
  }

 private:
  std::vector<AnyMask> masks_;
};

}  // namespace flashway
