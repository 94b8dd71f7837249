// Reads an additive mask into a bit for each pair, before a pass. The pass then skips what the mask
// hides as it does for any other, and reads the values again only if some of the rest are not 0.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <functional>
#include <optional>
#include <span>

#include "flashway/cpu/schedule/threads.h"
#include "flashway/detail/bit_rows.h"
#include "flashway/detail/broadcast_mask.h"

namespace flashway::detail {

/// Which pairs a call's bias leaves visible. An axis that broadcasts is read once.
class AdditiveMaskBits {
 public:
  AdditiveMaskBits(const Call& call, const AdditiveMaskRule& rule, Arena& arena)
      : call_(call),
        rule_(rule),
        shape_(without_repeats(call.bias.shape, call.bias.strides)),
        words_(ceil_div(shape_.keys, word_bits)),
        bands_(ceil_div(shape_.queries, word_bits)),
        rows_(shape_,
              arena.take<std::uint64_t>(shape_.batch * shape_.heads * shape_.queries, words_)) {
    const Index planes = shape_.batch * shape_.heads;
    summaries_ = arena.take<std::uint64_t>(2 * planes * bands_, words_);
    std::atomic<Index> next = 0;
    const auto job = [&](int /*number*/) noexcept {
      const FloatMode mode;
      for (Index band = next++; band < planes * bands_; band = next++) read_band(band);
    };
    const auto pairs = static_cast<double>(planes * shape_.queries * shape_.keys);
    const Threads threads =
        threads_worth(call.options.executor, pairs * tuning::multiply_adds_per_mask_value);
    const auto jobs = static_cast<int>(std::min(threads.workers, planes * bands_));
    jobs == 1 ? job(0) : threads.executor->run(jobs, std::cref(job));
  }

  bool hides_a_pair() const { return hides_a_pair_; }
  /// Whether some visible pair's value is not 0.
  bool adds() const { return adds_; }

  MaskTraits traits() const {
    return {.reads_query_positions = false, .reads_head = shape_.heads > 1, .scatters = true};
  }

  Visibility classify(const MaskTile& whole) const {
    const MaskTile tile = stored_part(whole, shape_);
    const Index plane = tile.batch * shape_.heads + tile.head;
    const Range queries = indices_of(tile.queries);
    const Range keys = indices_of(tile.keys);
    std::optional<Visibility> found;
    for (Index query = queries.begin; query < queries.end && found != Visibility::partial;) {
      const Index band = query / word_bits;
      const Index band_end = std::min(shape_.queries, (band + 1) * word_bits);
      const std::uint64_t* const any = summary(plane * bands_ + band);
      Visibility part = classify_words(any, any + words_, keys);
      const bool is_whole_band = query % word_bits == 0 && queries.end >= band_end;
      if (part != Visibility::partial || is_whole_band) {
        query = band_end;
      } else {
        part = classify_words(row(plane, query), row(plane, query), keys);
        ++query;
      }
      found = joined(found.value_or(part), part);
    }
    return found.value_or(Visibility::hidden);
  }

  void fill(const MaskTile& tile, KeyBits bits) const { fill_broadcast(rows_, shape_, tile, bits); }

  void fill_row(const MaskTile& tile, RowBits& bits) const {
    fill_broadcast_row(rows_, shape_, tile, bits);
  }

 private:
  /// A plane counts through the heads and the batch.
  std::uint64_t* row(Index plane, Index query) const { return rows_.row(0, plane, query).data(); }

  /// A band is 64 rows. Its summary is a row of the keys that any of them sees, and then one of the
  /// keys that all of them see.
  std::uint64_t* summary(Index band) const { return summaries_ + 2 * band * words_; }

  static Visibility classify_words(const std::uint64_t* any, const std::uint64_t* every,
                                   Range keys) {
    bool none = true;
    bool all = true;
    for (Index word = keys.begin / word_bits; word * word_bits < keys.end && (none || all);
         ++word) {
      const std::uint64_t inside =
          low_bits(keys.end - word * word_bits) & ~low_bits(keys.begin - word * word_bits);
      none &= (any[word] & inside) == 0;
      all &= (~every[word] & inside) == 0;
    }
    return visibility(none, all);
  }

  /// Whether several words of a row show keys, and most of them only a few.
  bool is_scattered(const std::uint64_t* visible) const {
    Index sparse = 0;
    Index dense = 0;
    for (const std::uint64_t word : std::span(visible, to_size(words_))) {
      if (word != 0) ++(std::popcount(word) <= word_bits / 4 ? sparse : dense);
    }
    return sparse > dense + 2;
  }

  void read_band(Index band) {
    const Index plane = band / bands_;
    const Index first = band % bands_ * word_bits;
    const Index end = std::min(shape_.queries, first + word_bits);
    std::uint64_t* const any = summary(band);
    std::uint64_t* const every = any + words_;
    std::fill_n(any, words_, 0);
    std::fill_n(every, words_, all_bits);
    bool adds = false;
    for (Index query = first; query < end; ++query) {
      std::uint64_t* const visible = row(plane, query);
      adds |= read_row(plane, query, visible);
      if (adds && query == first && rule_.leaves_true_biases && shape_.heads > 1 &&
          !is_scattered(visible)) {
        std::fill_n(visible, (end - first) * words_, all_bits);
        std::fill_n(any, words_, all_bits);
        break;
      }
      for (Index word = 0; word < words_; ++word) {
        any[word] |= visible[word];
        every[word] &= visible[word];
      }
    }
    if (adds) adds_ = true;
    if (classify_words(any, every, {0, shape_.keys}) != Visibility::full) hides_a_pair_ = true;
  }

  /// Returns whether some visible value is not 0.
  bool read_row(Index plane, Index query, std::uint64_t* visible) const {
    const PairTensor& values = call_.bias;
    std::byte* const start = values.address(plane / shape_.heads, plane % shape_.heads, query);
    const Rows one{&start, 1, shape_.keys, values.strides.keys};
    const auto scan = simd_.of(values.type).scan_additive_mask;
    if (rule_.lowest_hides_beside_zero) {
      const VisibleValues found = scan(one, hiding_bias(values.type), visible);
      if (found.any_zero && !found.any_other) return false;
    }
    return scan(one, call_.hiding_bias(), visible).any_other;
  }

  const Call& call_;
  const AdditiveMaskRule& rule_;
  const Kernels& simd_ = select_kernels();
  PairAxes shape_;
  Index words_, bands_;
  BitRows rows_;
  std::uint64_t* summaries_ = nullptr;
  std::atomic<bool> hides_a_pair_ = false;
  std::atomic<bool> adds_ = false;
};

/// A call and its mask as a pass takes them: an additive mask has joined the mask, and is still the
/// bias only if it adds something.
class MaskedCall final : private ErasedMask {
 public:
  MaskedCall(const Call& call, const ErasedMask& mask, Arena& arena) : call_(call), given_(mask) {
    if (!call.additive_mask || is_empty(call.bias.shape) || is_empty(call.q.shape)) return;
    const AdditiveMaskBits& bits = bits_.emplace(call, *call.additive_mask, arena);
    if (!bits.adds()) call_.bias = {};
    // The traits shape the panels, so they follow the shape alone, and no other row's values.
    call_.mask_traits = joined(call.mask_traits, bits.traits());
    if (!bits.hides_a_pair()) bits_.reset();
  }

  const Call& call() const { return call_; }
  const ErasedMask& mask() const { return bits_ ? *this : given_; }

 private:
  // NOLINTBEGIN(bugprone-unchecked-optional-access): mask() gives these out only with the bits.
  Visibility classify(const MaskTile& tile) const override {
    const Visibility first = given_.classify(tile);
    if (first == Visibility::hidden) return first;
    const Visibility second = bits_->classify(tile);
    return second == Visibility::hidden ? second : joined(first, second);
  }

  void fill(const MaskTile& tile, KeyBits bits) const override {
    BitSquare own;
    bits_->fill(tile, KeyBits(own).first(bits.size()));
    given_.fill(tile, bits);
    for (std::size_t key = 0; key < bits.size(); ++key) bits[key] &= own[key];
  }

  void fill_row(const MaskTile& tile, RowBits& row) const override {
    RowBits own;
    bits_->fill_row(tile, own);
    given_.fill_row(tile, row);
    for (std::size_t i = 0; i < words_of(tile.keys); ++i) row[i] &= own[i];
  }
  // NOLINTEND(bugprone-unchecked-optional-access)

  Call call_;
  const ErasedMask& given_;
  std::optional<AdditiveMaskBits> bits_;
};

}  // namespace flashway::detail
