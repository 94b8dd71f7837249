#pragma once

#include <concepts>
#include <memory>
#include <utility>

#include "flashway/detail/erased_mask.h"
#include "flashway/mask/full.h"
#include "flashway/mask/parts.h"

namespace flashway {

/// Holds any mask, for a choice at run time or a function that is not a template. Tiles are skipped
/// as for the mask itself. Copies share it, and whatever it borrows is still borrowed.
class AnyMask {
  /// What answers for the held mask during one call.
  struct Prepared {
    std::shared_ptr<const detail::ErasedMask> erased;

    Visibility classify(const MaskTile& tile) const {
      return erased ? erased->classify(tile) : Full::classify(tile);
    }
    void fill(const MaskTile& tile, KeyBits bits) const {
      erased ? erased->fill(tile, bits) : Full::fill(tile, bits);
    }
    void fill_row(const MaskTile& tile, detail::RowBits& row) const {
      erased ? erased->fill_row(tile, row) : row.fill(detail::all_bits);
    }
  };

 public:
  /// The same as Full.
  AnyMask() = default;

  template <class M>
    requires(!std::same_as<M, AnyMask> && Mask<M>)
  AnyMask(M mask) : held_(std::make_shared<Held<M>>(std::move(mask))) {}

  bool borrows_nothing() const { return !held_ || held_->borrows_nothing(); }

  MaskTraits traits() const { return held_ ? held_->traits() : Full::traits(); }

  /// Called by the library at the start of each call.
  Prepared prepare(const MaskExtent& extent) const {
    return held_ ? held_->prepare(extent, held_) : Prepared{};
  }

  /// Called by the GPU back end.
  void add_parts_to(detail::MaskParts& parts) const {
    if (held_) held_->add_parts_to(parts);
  }

 private:
  struct Holder {
    virtual ~Holder() = default;
    virtual bool borrows_nothing() const = 0;
    virtual MaskTraits traits() const = 0;
    virtual void add_parts_to(detail::MaskParts& parts) const = 0;
    virtual Prepared prepare(const MaskExtent& extent,
                             const std::shared_ptr<const Holder>& self) const = 0;
  };

  template <class M>
  class Held final : public Holder {
   public:
    explicit Held(M mask) : mask_(std::move(mask)) {}

    bool borrows_nothing() const override { return detail::is_self_contained(mask_); }
    MaskTraits traits() const override { return detail::traits_of(mask_); }
    void add_parts_to(detail::MaskParts& parts) const override { parts.add(mask_); }

    Prepared prepare(const MaskExtent& extent,
                     const std::shared_ptr<const Holder>& self) const override {
      if constexpr (detail::NeedsPreparing<M>) {
        using Wrapper = detail::ErasedMaskFor<decltype(detail::prepared(mask_, extent))>;
        return {std::make_shared<Wrapper>(detail::prepared(mask_, extent))};
      } else {
        detail::prepared(mask_, extent);
        return {{self, &erased_}};  // Shares ownership, and so allocates nothing.
      }
    }

   private:
    M mask_;
    std::conditional_t<detail::NeedsPreparing<M>, const M&, detail::ErasedMaskFor<const M&>>
        erased_{mask_};
  };

  std::shared_ptr<const Holder> held_;
};

}  // namespace flashway
