// The random sizes and lengths of a problem.
#pragma once

#include <algorithm>
#include <vector>

#include "support/random_problem.h"

namespace flashway::test {

using detail::Range;
using detail::to_size;

/// The sizes of a call, and which of its tokens are used.
struct Geometry {
  MaskExtent extent;
  Index kv_heads = 0, dim = 0, v_dim = 0;
  bool packed = false;
  bool all_used = false;
  std::vector<Range> queries, keys;  ///< For each sequence.
  Lengths lengths;

  Geometry(Choices& choices, const ProblemSizes& sizes, IntLists& lists) {
    const auto length = [&] {
      const Index near_a_tile_edge =
          16 * choices.between(0, sizes.longest / 16) + choices.between(-1, 1);
      return std::max(sizes.shortest,
                      choices.one_in(2) ? near_a_tile_edge : choices.between(0, sizes.longest));
    };
    const auto head_size = [&] {
      return choices.one_in(2) ? choices.between(1, sizes.widest)
                               : 16 * choices.between(1, sizes.widest / 16);
    };
    kv_heads = choices.among<Index>({1, 1, 2, 3});
    extent.heads = kv_heads * choices.among<Index>({1, 1, 2, 3, 4, 7});
    dim = head_size();
    v_dim = choices.one_in(3) ? head_size() : dim;
    const bool few_queries = choices.one_in(3);
    extent.queries = few_queries ? choices.among<Index>({1, 1, 2, 3, 5, 9, 20}) : length();
    extent.keys = few_queries ? length() * choices.among<Index>({1, 5})
                              : (choices.one_in(2) ? extent.queries : length());
    const Index kind = choices.between(0, 4);
    packed = kind == 4;
    all_used = kind < 2;
    extent.sequences = choices.between(1, packed ? 4 : 2);
    extent.batch = packed ? 1 : extent.sequences;
    queries = draw_ranges(choices, kind, extent.queries);
    keys = extent.queries == extent.keys && choices.one_in(2)
               ? queries
               : draw_ranges(choices, kind, extent.keys);

    const auto list = [&](const std::vector<Range>& ranges, Index Range::* end) {
      std::vector<Index> values;
      values.reserve(ranges.size() + 1);
      for (const Range& range : ranges) values.push_back(range.*end);
      if (packed) values.push_back(ranges.back().end);
      return lists.keep(choices, values);
    };
    if (kind == 2) lengths = Lengths::padded(list(queries, &Range::end), list(keys, &Range::end));
    if (kind == 3) {
      lengths = Lengths::ranges(list(queries, &Range::begin), list(queries, &Range::end),
                                list(keys, &Range::begin), list(keys, &Range::end));
    }
    if (packed) lengths = Lengths::packed(list(queries, &Range::begin), list(keys, &Range::begin));
  }

  bool uses(const std::vector<Range>& ranges, Index batch, Index token) const {
    for (Index number = 0; number < std::ssize(ranges); ++number) {
      if ((packed || number == batch) && ranges[to_size(number)].overlaps({token, token + 1}))
        return true;
    }
    return false;
  }

 private:
  std::vector<Range> draw_ranges(Choices& choices, Index kind, Index axis) const {
    std::vector<Range> ranges(to_size(extent.sequences), {0, axis});
    Index start = choices.one_in(4) ? choices.between(0, axis / 4) : 0;
    for (Range& range : ranges) {
      if (kind >= 3) range.begin = packed ? start : choices.between(0, axis / 2);
      if (kind >= 2) range.end = start = choices.between(range.begin, axis);
    }
    return ranges;
  }
};

}  // namespace flashway::test
