// Answers tile questions from segment ids, without reading every id of a wide tile.
#pragma once

#include <algorithm>
#include <limits>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "flashway/mask/concept.h"
#include "flashway/span.h"

namespace flashway {

/// Which segment ids mark padding, which sees nothing and is seen by nothing.
enum class PaddingId { negative, zero, none };

namespace detail {

/// What some tokens' ids have in common.
struct IdBounds {
  Index lowest = std::numeric_limits<Index>::max();  ///< Above `highest` if all are padding.
  Index highest = std::numeric_limits<Index>::min();
  bool padded = false;

  void include(const IdBounds& other) {
    lowest = std::min(lowest, other.lowest);
    highest = std::max(highest, other.highest);
    padded |= other.padded;
  }
};

/// The ids of one side, [batch or 1, seq], under a tree of bounds over chunks of them.
class IdList {
 public:
  IdList(Ints ids, Index seq, PaddingId padding)
      : ids_(ids), row_stride_(ids.size() == seq ? 0 : seq), padding_(padding) {
    // An unsigned id from 2⁶³ up only reads as negative.
    if (padding == PaddingId::negative && !Access::state(ids).is_signed) padding_ = PaddingId::none;
    if (seq <= longest_scan) return;
    const Index chunks = ids.size() / chunk;
    tree_.resize(to_size(2 * chunks));
    for (Index i = 0; i < chunks; ++i) node(chunks + i) = scan(i * chunk, (i + 1) * chunk);
    for (Index i = chunks - 1; i > 0; --i) {
      node(i) = node(2 * i);
      node(i).include(node(2 * i + 1));
    }
  }

  /// The same, for ids that it owns.
  IdList(std::vector<std::int32_t> ids, Index seq) : IdList(Ints(ids), seq, PaddingId::negative) {
    owned_ = std::make_shared<std::vector<std::int32_t>>(std::move(ids));
  }

  Index rows() const { return row_stride_ == 0 ? 1 : ids_.size() / row_stride_; }

  /// Whether the bounds of a range would tell little, as documents have ids in no order.
  bool is_shuffled(Index seq) const {
    for (Index row = 0; seq > longest_scan && row < rows(); ++row) {
      Index highest = std::numeric_limits<Index>::min();
      for (Index token = 0; token < seq; ++token) {
        const Index value = id(row, token);
        if (is_padding(value)) continue;
        if (value < highest) return true;
        highest = value;
      }
    }
    return false;
  }

  Index id(Index batch, Index token) const { return ids_[batch * row_stride_ + token]; }

  bool is_padding(Index value) const {
    return padding_ == PaddingId::negative ? value < 0 : padding_ == PaddingId::zero && value == 0;
  }

  IdBounds bounds(Index batch, const Tokens& tokens) const {
    const Index begin = batch * row_stride_ + tokens.index;
    const Index end = begin + tokens.count;
    Index low = ceil_div(begin, chunk);
    Index high = end / chunk;
    if (tree_.empty() || low >= high) return scan(begin, end);
    IdBounds result = scan(begin, low * chunk);
    result.include(scan(high * chunk, end));
    const Index leaves = std::ssize(tree_) / 2;
    for (low += leaves, high += leaves; low < high; low /= 2, high /= 2) {
      if (low % 2 == 1) result.include(tree_[to_size(low++)]);
      if (high % 2 == 1) result.include(tree_[to_size(--high)]);
    }
    return result;
  }

 private:
  static constexpr Index chunk = 16;
  /// Shorter sequences get no tree, so that a small call allocates nothing.
  static constexpr Index longest_scan = 256;

  IdBounds& node(Index index) { return tree_[to_size(index)]; }

  IdBounds scan(Index begin, Index end) const {
    IdBounds result;
    for (Index i = begin; i < end; ++i) {
      const Index value = ids_[i];
      result.include(is_padding(value) ? IdBounds{.padded = true} : IdBounds{value, value});
    }
    return result;
  }

  Ints ids_;
  Index row_stride_;
  PaddingId padding_;
  std::shared_ptr<const void> owned_;
  std::vector<IdBounds> tree_;  ///< Node i covers nodes 2i and 2i + 1; the second half are chunks.
};

struct SegmentIndex {
  IdList q;
  IdList kv;

  Visibility classify(const MaskTile& tile) const {
    const IdBounds queries = q.bounds(tile.batch, tile.queries);
    const IdBounds keys = kv.bounds(tile.batch, tile.keys);
    return visibility(
        std::max(queries.lowest, keys.lowest) > std::min(queries.highest, keys.highest),
        !queries.padded && !keys.padded && queries.lowest == keys.highest &&
            keys.lowest == queries.highest);
  }

  void fill(const MaskTile& tile, KeyBits bits) const {
    Index previous = 0;
    for (Index j = 0; j < tile.keys.count; ++j) {
      const Index id = kv.id(tile.batch, tile.keys.index + j);
      bits[to_size(j)] = j > 0 && id == previous ? bits[to_size(j - 1)] : queries_with(id, tile);
      previous = id;
    }
  }

 private:
  std::uint64_t queries_with(Index id, const MaskTile& tile) const {
    if (q.is_padding(id) || kv.is_padding(id)) return 0;
    std::uint64_t word = 0;
    for (Index i = 0; i < tile.queries.count; ++i) {
      word |= std::uint64_t{q.id(tile.batch, tile.queries.index + i) == id} << i;
    }
    return word;
  }
};

/// The same mask, with each row's documents numbered in the order in which its keys meet them.
inline SegmentIndex renumbered(const SegmentIndex& given, const MaskExtent& extent) {
  std::vector<std::int32_t> q, kv;
  for (Index row = 0; row < std::max(given.q.rows(), given.kv.rows()); ++row) {
    std::unordered_map<Index, std::int32_t> numbers;
    const auto append = [&](const IdList& ids, Index seq, std::vector<std::int32_t>& to) {
      for (Index token = 0; token < seq; ++token) {
        const Index id = ids.id(row, token);
        if (token > 0 && id == ids.id(row, token - 1)) {
          to.push_back(to.back());
        } else if (ids.is_padding(id) || (&to == &q && !numbers.contains(id))) {
          to.push_back(-1);
        } else {
          to.push_back(
              numbers.try_emplace(id, static_cast<std::int32_t>(numbers.size())).first->second);
        }
      }
    };
    append(given.kv, extent.keys, kv);
    append(given.q, extent.queries, q);
  }
  return {{std::move(q), extent.queries}, {std::move(kv), extent.keys}};
}

}  // namespace detail
}  // namespace flashway
