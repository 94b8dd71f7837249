#include "support/random_mask.h"

#include <cmath>
#include <memory>

#include "support/strided_tensor.h"

namespace flashway::test {
namespace {

using detail::to_size;

/// Runs of ids, which may repeat later, with padding among them.
std::vector<Index> draw_ids(Choices& choices, Index count) {
  const auto longest = choices.among<Index>({3, 40, 300});
  const bool sorted = choices.one_in(2);
  std::vector<Index> ids;
  for (Index run = 0; std::ssize(ids) < count; ++run) {
    const Index id = sorted ? run : static_cast<Index>(choices.bits() % 6) - 1;
    ids.resize(ids.size() + 1 + choices.bits() % to_size(longest), id);
  }
  ids.resize(to_size(count));
  return ids;
}

RandomMask draw_segments(Choices& choices, const MaskExtent& extent, IntLists& lists) {
  const Index rows = choices.one_in(2) ? 1 : extent.batch;
  const std::vector<Index> q = draw_ids(choices, rows * extent.queries);
  const std::vector<Index> kv = extent.queries == extent.keys && !choices.one_in(4)
                                    ? q
                                    : draw_ids(choices, rows * extent.keys);
  const auto padding = choices.among({PaddingId::negative, PaddingId::zero, PaddingId::none});
  const Segments segments{lists.keep(choices, q), lists.keep(choices, kv), padding};
  return {segments,
          [=](const Pair& pair) {
            const Index row = rows == 1 ? 0 : pair.batch;
            const Index id = q[to_size(row * extent.queries + pair.query)];
            if (padding == PaddingId::negative && id < 0) return false;
            if (padding == PaddingId::zero && id == 0) return false;
            return id == kv[to_size(row * extent.keys + pair.key)];
          },
          "Segments",
          {segments}};
}

template <class T>
RandomMask draw_dense(Choices& choices, const MaskExtent& extent) {
  Four sizes{extent.batch, extent.heads, extent.queries, extent.keys};
  for (std::size_t axis = 0; axis < 4; ++axis) {
    sizes[axis] = choices.one_in(axis < 2 ? 2 : 6) ? 1 : choices.size(sizes[axis]);
  }
  const auto elements = std::make_shared<StridedTensor<T>>(choices, sizes);
  const std::vector<Index> ids = draw_ids(choices, sizes[0] + std::max(sizes[2], sizes[3]));
  const auto offset = choices.among<Index>({1000000, 0, 5, -3});
  const auto one_flip_in = choices.among<std::uint64_t>({~0U, ~0U, 2, 5000});
  elements->for_each([&](const Four& at, T& element) {
    const Index id = ids[to_size(at[0] + at[2])];
    const bool visible = id >= 0 && id == ids[to_size(at[0] + at[3])] && at[3] <= at[2] + offset;
    // Any nonzero value counts, whichever of its bits is set.
    const auto nonzero = static_cast<T>(std::uint64_t{1} << choices.bits() % (8 * sizeof(T)));
    element = visible != (choices.bits() % one_flip_in == 0) ? nonzero : T{};
  });
  const bool keep_dense = choices.one_in(3);
  const DenseMask mask =
      keep_dense ? DenseMask(elements->pairs(), KeepDense{}) : DenseMask(elements->pairs());
  return {mask,
          [elements](const Pair& pair) {
            return *elements->pairs().address(pair.batch, pair.head, pair.query, pair.key) != T{};
          },
          mask.is_segments() ? "DenseMask as segments" : "DenseMask as bits",
          {DenseRecipe{elements->data(), sizeof(T), elements->pairs().shape(),
                       elements->pairs().strides(), keep_dense}}};
}

RandomMask draw_window(Choices& choices) {
  const auto side = [&] {
    return choices.number(choices.among<Index>({0, 1, 17, 100, 250, Window::unbounded - 1000}));
  };
  const Window window{side(), side()};
  return {window,
          [window](const Pair& pair) {
            const Index ahead = pair.key_position - pair.query_position;
            return -ahead <= window.left && ahead <= window.right;
          },
          "Window " + std::to_string(window.left) + " " + std::to_string(window.right),
          {window}};
}

RandomMask draw_chunked(Choices& choices) {
  const Index size = choices.number(choices.among<Index>({1, 7, 64, 150, INT64_MAX - 1000}));
  const auto chunk = [size](Index position) {
    return position / size - Index{position % size < 0};
  };
  return {
      Chunked{size},
      [chunk](const Pair& pair) { return chunk(pair.query_position) == chunk(pair.key_position); },
      "Chunked " + std::to_string(size),
      {Chunked{size}}};
}

RandomMask draw_prefix(Choices& choices, const MaskExtent& extent, IntLists& lists) {
  const bool shared = choices.one_in(2);
  std::vector<Index> lengths(shared ? 1 : to_size(extent.sequences));
  for (Index& length : lengths) length = choices.between(0, extent.keys + 1);
  const Prefix prefix = shared ? Prefix{lengths[0]} : Prefix{lists.keep(choices, lengths)};
  return {prefix,
          [=](const Pair& pair) {
            return pair.key_position < lengths[shared ? 0 : to_size(pair.sequence)];
          },
          "Prefix",
          {prefix}};
}

RandomMask draw_block_sparse(Choices& choices, const MaskExtent& extent) {
  const BlockSizes size{choices.among<Index>({1, 1, 2, 16, 24, 64, 100}),
                        choices.among<Index>({1, 5, 32, 64, 128})};
  Index heads = choices.between(1, std::max<Index>(1, extent.heads));
  while (extent.heads % heads != 0) --heads;
  const auto key_blocks = static_cast<std::uint64_t>(detail::ceil_div(extent.keys, size.kv));
  const Four sizes{choices.one_in(2) ? 1 : extent.batch, choices.size(heads),
                   choices.one_in(8) ? 1 : choices.size(detail::ceil_div(extent.queries, size.q)),
                   choices.between(0, 6)};
  const auto lists = std::make_shared<StridedTensor<std::int32_t>>(choices, sizes);
  const auto choice_count = choices.or_wrong(key_blocks + 1, {key_blocks + 2});
  lists->for_each([&](const Four& /*at*/, std::int32_t& block) {
    block = static_cast<std::int32_t>(choices.bits() % choice_count) - 1;
  });
  return {BlockSparse(lists->pairs(), {choices.number(size.q), size.kv}),
          [=](const Pair& pair) {
            bool listed = false;
            for (Index n = 0; n < sizes[3]; ++n) {
              listed |= pair.key / size.kv ==
                        *lists->pairs().address(pair.batch, pair.head * heads / extent.heads,
                                                pair.query / size.q, n);
            }
            return listed;
          },
          "BlockSparse " + std::to_string(size.q) + " " + std::to_string(size.kv),
          {ListsRecipe{lists->pairs(), size}}};
}

/// NATTEN's rule for one axis: a query's window is centred, as far as its own strand allows.
bool in_window(Index query, Index key, Index size, Index window, Index dilation) {
  const Index strand = size / dilation + Index{query % dilation < size % dilation};
  const Index first = std::clamp<Index>(query / dilation - window / 2, 0, strand - window);
  return key % dilation == query % dilation && first <= key / dilation &&
         key / dilation < first + window;
}

RandomMask draw_neighborhood(Choices& choices) {
  const auto rank = to_size(choices.between(1, 3));
  Neighborhood mask;
  for (std::size_t axis = 0; axis < rank; ++axis) {
    const Index size = choices.between(1, std::array<Index, 3>{300, 24, 9}[rank - 1]);
    const Index dilation = choices.between(1, choices.one_in(2) ? 1 : std::max<Index>(1, size / 2));
    mask.grid[axis] = choices.number(size);
    mask.window[axis] = choices.number(choices.between(1, size / dilation));
    mask.dilation[axis] = choices.number(dilation);
  }
  return {mask,
          [=](const Pair& pair) {
            Index query = pair.query_position;
            Index key = pair.key_position;
            bool visible = query >= 0 && key >= 0;
            for (std::size_t axis = rank; visible && axis-- > 0;) {
              const Index size = mask.grid[axis];
              visible =
                  in_window(query % size, key % size, size, mask.window[axis], mask.dilation[axis]);
              query /= size;
              key /= size;
            }
            return visible && query == 0 && key == 0;
          },
          "Neighborhood",
          {mask}};
}

RandomMask draw_predicate() {
  const auto rule = [](Index sequence, Index head, Index query, Index key) {
    return (sequence + head + query % 5 + 2 * (key % 7)) % 3 != 0;
  };
  return {Predicate(rule),
          [rule](const Pair& pair) {
            return rule(pair.sequence, pair.head, pair.query_position, pair.key_position);
          },
          "Predicate",
          {Rule{rule}}};
}

RandomMask draw_per_head(Choices& choices, const MaskExtent& extent, IntLists& lists) {
  const RandomMask even = draw_mask(choices, extent, lists, 0);
  const RandomMask odd = draw_mask(choices, extent, lists, 0);
  std::vector<AnyMask> masks(to_size(choices.size(extent.heads)));
  for (std::size_t head = 0; head < masks.size(); ++head) {
    masks[head] = (head % 2 == 0 ? even : odd).mask;
  }
  return {PerHead(masks),
          [=](const Pair& pair) { return (pair.head % 2 == 0 ? even : odd).visible(pair); },
          "PerHead(" + even.name + ", " + odd.name + ")",
          {Operation::even_and_odd_heads, {even.recipe, odd.recipe}}};
}

RandomMask both_of(const RandomMask& a, const RandomMask& b) {
  return {a.mask & b.mask,
          [a, b](const Pair& pair) { return a.visible(pair) && b.visible(pair); },
          "(" + a.name + " & " + b.name + ")",
          {Operation::both, {a.recipe, b.recipe}}};
}

/// The lists have repeats and unused places, and some are empty.
RandomMask draw_top_k(Choices& choices, const MaskExtent& extent) {
  const BlockSizes size{choices.among<Index>({1, 1, 1, 4, 16}), 1};
  Index heads = choices.one_in(2) ? 1 : choices.between(1, extent.heads);
  while (extent.heads % heads != 0) --heads;
  const Index query_blocks = detail::ceil_div(extent.queries, size.q);
  const Four sizes{extent.batch, heads, query_blocks,
                   extent.keys / choices.among<Index>({8, 16, 40, 100})};
  const auto lists = std::make_shared<StridedTensor<std::int32_t>>(choices, sizes);
  const auto pairs = std::make_shared<std::vector<std::uint8_t>>(
      to_size(extent.batch * extent.heads * extent.queries * extent.keys));
  const auto shown = bhqk(pairs->data(), extent.batch, extent.heads, extent.queries, extent.keys);
  lists->for_each([&](const Four& at, std::int32_t& key) {
    key = static_cast<std::int32_t>(choices.bits() % to_size(extent.keys));
    if (is_never_chosen(key) || at[2] % 13 == 5) key = -1;
    const Index end = std::min(extent.queries, (at[2] + 1) * size.q);
    for (Index query = at[2] * size.q; key >= 0 && query < end; ++query) {
      for (Index i = 0; i < extent.heads / heads; ++i)
        *shown.address(at[0], at[1] * extent.heads / heads + i, query, key) = 1;
    }
  });
  const auto visible = [pairs, lists, shown](const Pair& pair) {
    return *shown.address(pair.batch, pair.head, pair.query, pair.key) != 0;
  };
  const BlockSparse listed(lists->pairs(), size);
  const AnyMask mask = choices.one_in(3) ? AnyMask(DenseMask(shown)) : AnyMask(listed);
  return {mask, visible, "top-k", {ListsRecipe{lists->pairs(), size}}};
}

RandomMask draw_combination(Choices& choices, const MaskExtent& extent, IntLists& lists,
                            int depth) {
  const Index kind = choices.between(0, 5);
  if (kind == 0) return draw_per_head(choices, extent, lists);
  const RandomMask a = draw_mask(choices, extent, lists, depth - 1);
  if (kind == 1)
    return {~a.mask,
            [a](const Pair& pair) { return !a.visible(pair); },
            "~" + a.name,
            {Operation::complement, {a.recipe}}};
  const RandomMask b = draw_mask(choices, extent, lists, depth - 1);
  if (kind < 4) return both_of(a, b);
  return {a.mask | b.mask,
          [a, b](const Pair& pair) { return a.visible(pair) || b.visible(pair); },
          "(" + a.name + " | " + b.name + ")",
          {Operation::either, {a.recipe, b.recipe}}};
}

}  // namespace

Ints IntLists::keep(Choices& choices, std::vector<Index> values) {
  values.resize(to_size(choices.size(std::ssize(values))));
  if (!values.empty()) {
    Index& entry = values[to_size(choices.between(0, std::ssize(values) - 1))];
    entry = choices.number(entry);
  }
  const bool fits = std::ranges::all_of(values, [](Index v) { return std::in_range<int>(v); });
  // Copied to their exact size, so that a sanitizer sees a read past the end.
  if (fits && choices.one_in(2)) return narrow_.emplace_back(values.begin(), values.end());
  return wide_.emplace_back(values.begin(), values.end());
}

RandomMask draw_scattered_mask(Choices& choices, const MaskExtent& extent, IntLists& lists) {
  const RandomMask chosen = draw_top_k(choices, extent);
  return choices.one_in(3) ? both_of(chosen, draw_mask(choices, extent, lists, 1)) : chosen;
}

RandomMask draw_mask(Choices& choices, const MaskExtent& extent, IntLists& lists, int depth) {
  if (depth > 0 && choices.one_in(3)) return draw_combination(choices, extent, lists, depth);
  switch (choices.between(0, 14)) {
    case 0:
    case 1:
      return {Full{}, [](const Pair& /*pair*/) { return true; }, "Full", {Full{}}};
    case 2:
    case 3:
      return {Causal{},
              [](const Pair& pair) { return pair.key_position <= pair.query_position; },
              "Causal",
              {Causal{}}};
    case 4:
      return draw_window(choices);
    case 5:
      return draw_chunked(choices);
    case 6:
      return draw_prefix(choices, extent, lists);
    case 7:
      return draw_predicate();
    case 8:
      return draw_segments(choices, extent, lists);
    case 9:
      return draw_dense<std::uint8_t>(choices, extent);
    case 11:
    case 12:
      return draw_block_sparse(choices, extent);
    case 13:
      return draw_neighborhood(choices);
    case 10:
      return draw_dense<bool>(choices, extent);
    default:
      return choices.one_in(2) ? draw_dense<std::int32_t>(choices, extent)
                               : draw_dense<std::int64_t>(choices, extent);
  }
}

}  // namespace flashway::test
