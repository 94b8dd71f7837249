// Finds the segment ids that give a dense mask exactly, if there are any.
#pragma once

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "flashway/detail/bit_rows.h"

namespace flashway {

/// Query i sees key j where their ids are equal and not negative and, if `causal`, j <= i + offset.
struct SegmentIds {
  std::vector<std::int32_t> q;   ///< [the mask's batch, queries]
  std::vector<std::int32_t> kv;  ///< [the mask's batch, keys]
  bool causal = false;
  Index offset = 0;
};

namespace detail {

/// A pair that segment ids cannot express along with the rest of the mask.
struct Conflict {
  Index batch, head, query, key;
};

/// The first key that a row sees, or -1.
inline Index first_key(std::span<const std::uint64_t> row) {
  for (Index word = 0; word < std::ssize(row); ++word) {
    const std::uint64_t bits = row[to_size(word)];
    if (bits != 0) return word * word_bits + std::countr_zero(bits);
  }
  return -1;
}

/// The least offset at which a causal mask hides none of the first head's visible pairs. If any
/// offset explains the mask, this one does.
inline Index tightest_offset(const BitRows& mask) {
  Index offset = -mask.shape().queries;
  for (Index batch = 0; batch < mask.shape().batch; ++batch) {
    for (Index query = 0; query < mask.shape().queries; ++query) {
      const auto row = mask.row(batch, 0, query);
      Index words = mask.words();
      while (words > 0 && row[to_size(words - 1)] == 0) --words;
      if (words == 0) continue;
      const Index last_key = words * word_bits - 1 - std::countl_zero(row[to_size(words - 1)]);
      offset = std::max(offset, last_key - query);
    }
  }
  return offset;
}

/// Labels each query of one batch row by its first visible key, labels the keys from the queries,
/// and verifies every head against the labels.
inline std::optional<Conflict> label_row(const BitRows& mask, Index batch, SegmentIds& ids) {
  const PairAxes& shape = mask.shape();
  std::int32_t* const q_ids = ids.q.data() + batch * shape.queries;
  std::int32_t* const kv_ids = ids.kv.data() + batch * shape.keys;
  // The last query with a label sees all the keys of that label, under a causal mask too.
  std::vector<Index> last_query(to_size(shape.keys), -1);
  for (Index query = shape.queries - 1; query >= 0; --query) {
    const auto row = mask.row(batch, 0, query);
    const Index label = first_key(row);
    q_ids[query] = static_cast<std::int32_t>(label);
    const bool is_last = label >= 0 && last_query[to_size(label)] < 0;
    if (is_last) last_query[to_size(label)] = query;

    for (Index word = 0; is_last && word < mask.words(); ++word) {
      for (std::uint64_t bits = row[to_size(word)]; bits != 0; bits &= bits - 1) {
        const Index key = word * word_bits + std::countr_zero(bits);
        if (kv_ids[key] >= 0) return Conflict{batch, 0, query, key};
        kv_ids[key] = q_ids[query];
      }
    }

    const auto segment = label < 0 ? row : mask.row(batch, 0, last_query[to_size(label)]);
    const Index key_end = ids.causal ? query + ids.offset + 1 : shape.keys;
    for (Index head = 0; head < shape.heads; ++head) {
      const auto actual = mask.row(batch, head, query);
      for (Index word = 0; word < mask.words(); ++word) {
        const std::uint64_t wrong =
            actual[to_size(word)] ^ (segment[to_size(word)] & low_bits(key_end - word * word_bits));
        if (wrong != 0) {
          return Conflict{batch, head, query, word * word_bits + std::countr_zero(wrong)};
        }
      }
    }
  }
  return std::nullopt;
}

/// Tries plain segments, then causal ones.
inline std::variant<SegmentIds, Conflict> find_segments(const BitRows& mask) {
  const PairAxes& shape = mask.shape();
  std::optional<Conflict> conflict;
  for (const bool causal : {false, true}) {
    SegmentIds ids{.q = std::vector<std::int32_t>(to_size(shape.batch * shape.queries), -1),
                   .kv = std::vector<std::int32_t>(to_size(shape.batch * shape.keys), -1),
                   .causal = causal,
                   .offset = causal ? tightest_offset(mask) : 0};
    conflict.reset();
    for (Index batch = 0; batch < shape.batch && !is_empty(shape) && !conflict; ++batch) {
      conflict = label_row(mask, batch, ids);
    }
    if (!conflict) return ids;
  }
  return *conflict;
}

}  // namespace detail

/// The segment ids that reproduce every element of every head of `mask`, or nothing.
template <detail::MaskElement T>
std::optional<SegmentIds> to_segments(const PairView<T>& mask) {
  auto found = detail::find_segments(detail::BitRows(mask));
  if (auto* ids = std::get_if<SegmentIds>(&found)) return std::move(*ids);
  return std::nullopt;
}

}  // namespace flashway
