// a & b, a | b and ~a for any masks.
#pragma once

#include <array>
#include <utility>

#include "flashway/detail/row_bits.h"
#include "flashway/mask/concept.h"

namespace flashway {
namespace detail {

/// Both masks (`Decisive` is hidden) or either (full): where one operand's tile is `Decisive`, so
/// is the result. `A` and `B` are references once prepared.
template <Visibility Decisive, class A, class B>
struct Combination {
  A a;
  B b;

  Visibility classify(const MaskTile& tile) const
    requires(AnswersTiles<A> && AnswersTiles<B>)
  {
    const Visibility first = a.classify(tile);
    if (first == Decisive) return Decisive;
    const Visibility second = b.classify(tile);
    return second == Decisive ? Decisive : joined(first, second);
  }

  void fill(const MaskTile& tile, KeyBits bits) const
    requires(AnswersTiles<A> && AnswersTiles<B>)
  {
    constexpr bool both = Decisive == Visibility::hidden;
    constexpr Visibility neutral = both ? Visibility::full : Visibility::hidden;
    if (a.classify(tile) == neutral) return b.fill(tile, bits);
    a.fill(tile, bits);
    if (b.classify(tile) == neutral) return;
    std::array<std::uint64_t, word_bits> other{};
    b.fill(tile, KeyBits(other).first(bits.size()));
    for (std::size_t key = 0; key < bits.size(); ++key) {
      bits[key] = both ? bits[key] & other[key] : bits[key] | other[key];
    }
  }

  void fill_row(const MaskTile& tile, RowBits& row) const
    requires(AnswersTiles<A> && AnswersTiles<B>)
  {
    RowBits other;
    read_row(a, tile, row);
    read_row(b, tile, other);
    for (std::size_t i = 0; i < words_of(tile.keys); ++i) {
      row[i] = Decisive == Visibility::hidden ? row[i] & other[i] : row[i] | other[i];
    }
  }

  bool borrows_nothing() const { return is_self_contained(a) && is_self_contained(b); }

  MaskTraits traits() const { return joined(traits_of(a), traits_of(b)); }

  void check(const MaskExtent& extent) const
    requires(!NeedsPreparing<A> && !NeedsPreparing<B>)
  {
    prepared(a, extent);
    prepared(b, extent);
  }

  auto prepare(const MaskExtent& extent) const
    requires(NeedsPreparing<A> || NeedsPreparing<B>)
  {
    return Combination<Decisive, decltype(prepared(a, extent)), decltype(prepared(b, extent))>{
        prepared(a, extent), prepared(b, extent)};
  }
};

template <class A>
struct Complement {
  A a;

  Visibility classify(const MaskTile& tile) const
    requires AnswersTiles<A>
  {
    const Visibility inner = a.classify(tile);
    return visibility(inner == Visibility::full, inner == Visibility::hidden);
  }

  void fill(const MaskTile& tile, KeyBits bits) const
    requires AnswersTiles<A>
  {
    a.fill(tile, bits);
    for (std::uint64_t& word : bits) word = ~word;
  }

  void fill_row(const MaskTile& tile, RowBits& row) const
    requires AnswersTiles<A>
  {
    read_row(a, tile, row);
    for (std::size_t i = 0; i < words_of(tile.keys); ++i) row[i] = ~row[i];
  }

  bool borrows_nothing() const { return is_self_contained(a); }

  MaskTraits traits() const { return traits_of(a); }

  void check(const MaskExtent& extent) const
    requires(!NeedsPreparing<A>)
  {
    prepared(a, extent);
  }

  auto prepare(const MaskExtent& extent) const
    requires NeedsPreparing<A>
  {
    return Complement<decltype(prepared(a, extent))>{prepared(a, extent)};
  }
};

}  // namespace detail

/// Visible where both masks are.
template <Mask A, Mask B>
auto operator&(A a, B b) {
  return detail::Combination<Visibility::hidden, A, B>{std::move(a), std::move(b)};
}

/// Visible where either mask is.
template <Mask A, Mask B>
auto operator|(A a, B b) {
  return detail::Combination<Visibility::full, A, B>{std::move(a), std::move(b)};
}

/// Visible where the mask is not.
template <Mask A>
auto operator~(A a) {
  return detail::Complement<A>{std::move(a)};
}

namespace detail {

// Lets argument-dependent lookup find the operators from their own results.
using flashway::operator&;  // NOLINT(misc-unused-using-decls)
using flashway::operator|;  // NOLINT(misc-unused-using-decls)
using flashway::operator~;  // NOLINT(misc-unused-using-decls)

}  // namespace detail
}  // namespace flashway
