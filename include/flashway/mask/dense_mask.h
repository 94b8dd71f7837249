#pragma once

#include <algorithm>
#include <concepts>
#include <memory>
#include <optional>
#include <utility>
#include <variant>

#include "flashway/detail/broadcast_mask.h"
#include "flashway/detail/erased_mask.h"
#include "flashway/mask/causal.h"
#include "flashway/mask/detail/block_bits.h"
#include "flashway/mask/detail/segment_index.h"
#include "flashway/mask/operators.h"
#include "flashway/mask/to_segments.h"

namespace flashway {

/// Use segment ids if they give the mask exactly, and a bit for each pair otherwise.
struct PreferSegments {};
/// Use segment ids, or throw and name a pair that they cannot express.
struct RequireSegments {};
/// Always keep a bit for each pair.
struct KeepDense {};

/// One of the three policies above.
template <class P>
concept ConversionPolicy = std::same_as<P, PreferSegments> || std::same_as<P, RequireSegments> ||
                           std::same_as<P, KeepDense>;

namespace detail {

/// The segment form of a dense mask, which owns its ids.
class OwnedSegments {
 public:
  OwnedSegments(SegmentIds ids, const PairAxes& shape)
      : ids_(std::move(ids)),
        index_{{ids_.q, shape.queries, PaddingId::negative},
               {ids_.kv, shape.keys, PaddingId::negative}} {}
  OwnedSegments(OwnedSegments&&) = default;  // Moved vectors keep the memory that index_ borrows.

  Visibility classify(const MaskTile& tile) const {
    return ids_.causal ? with_causal().classify(by_index(tile)) : index_.classify(tile);
  }

  void fill(const MaskTile& tile, KeyBits bits) const {
    ids_.causal ? with_causal().fill(by_index(tile), bits) : index_.fill(tile, bits);
  }

 private:
  Combination<Visibility::hidden, Causal, const SegmentIndex&> with_causal() const {
    return {{}, index_};
  }

  /// A dense mask's triangle follows the indices, whatever the call's positions are.
  MaskTile by_index(MaskTile tile) const {
    tile.queries.position = tile.queries.index + ids_.offset;
    tile.keys.position = tile.keys.index;
    return tile;
  }

  SegmentIds ids_;
  SegmentIndex index_;
};

}  // namespace detail

/// A pair is visible where its element of a [batch, heads, queries, keys] tensor of bools or
/// integers is nonzero. Any axis may broadcast. The tensor is read once, by the constructor; copies
/// share the compact form, so build one for a batch and use it in every layer.
class DenseMask {
 public:
  template <detail::MaskElement T, ConversionPolicy Policy = PreferSegments>
  explicit DenseMask(const PairView<T>& view, Policy /*policy*/ = {}) : shape_(view.shape()) {
    const detail::BitRows rows(PairView<T>(
        view.data(), detail::without_repeats(view.shape(), view.strides()), view.strides()));
    stored_ = rows.shape();
    if constexpr (!std::same_as<Policy, KeepDense>) {
      auto found = detail::find_segments(rows);
      if (auto* ids = std::get_if<SegmentIds>(&found)) {
        stored_.heads = 1;
        is_segments_ = true;
        hold(detail::OwnedSegments(std::move(*ids), stored_));
        return;
      }
      const auto& pair = std::get<detail::Conflict>(found);
      detail::require(!std::same_as<Policy, RequireSegments>,
                      "RequireSegments: no segment ids give the dense mask's (query ", pair.query,
                      ", key ", pair.key, ") of batch row ", pair.batch, ", head ", pair.head,
                      " along with its other pairs");
    }
    hold(detail::BlockBits(stored_, rows));
  }

  /// For stored().
  explicit DenseMask(detail::BlockBits bits) : shape_(bits.shape()), stored_(shape_) {
    hold(std::move(bits));
  }

  /// Whether the mask is held as segment ids.
  bool is_segments() const { return is_segments_; }

  Visibility classify(const MaskTile& tile) const {
    return form_->classify(detail::stored_part(tile, stored_));
  }

  void fill(const MaskTile& tile, KeyBits bits) const {
    detail::fill_broadcast(*form_, stored_, tile, bits);
  }

  /// Called by the library when it gathers.
  void fill_row(const MaskTile& tile, detail::RowBits& row) const {
    detail::fill_broadcast_row(*form_, stored_, tile, row);
  }

  static bool borrows_nothing() { return true; }

  /// Either form scatters, since the form is chosen for a whole batch and must change no bit.
  MaskTraits traits() const {
    return {.reads_query_positions = false, .reads_head = stored_.heads > 1, .scatters = true};
  }

  void check(const MaskExtent& extent) const {
    detail::require(form_ != nullptr, "the DenseMask was moved from");
    detail::check_broadcast("DenseMask", shape_,
                            {extent.batch, extent.heads, extent.queries, extent.keys});
  }

 private:
  template <class Form>
  void hold(Form form) {
    form_ = std::make_shared<detail::ErasedMaskFor<Form>>(std::move(form));
  }

  PairAxes shape_;
  PairAxes stored_;
  bool is_segments_ = false;
  std::shared_ptr<const detail::ErasedMask> form_;
};

}  // namespace flashway
