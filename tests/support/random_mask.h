// Random masks, each beside a plain statement of what it means.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "flashway/flashway.h"
#include "support/choices.h"

namespace flashway::test {

/// Keeps the lists that arguments borrow, as 32- or 64-bit integers.
class IntLists {
 public:
  /// In a hostile call, the list may get a wrong size or entry.
  Ints keep(Choices& choices, std::vector<Index> values);

 private:
  std::deque<std::vector<Index>> wide_;
  std::deque<std::vector<std::int32_t>> narrow_;
};

struct Pair {
  Index batch, sequence, head;
  Index query, key;  ///< Indices along the tensors.
  Index query_position, key_position;
};

/// A mask's own data, for a test that makes it again through a binding.
struct DenseRecipe {
  const void* data;
  std::size_t element_bytes;
  PairAxes shape, strides;
  bool keep_dense;
};
struct ListsRecipe {
  PairView<const std::int32_t> lists;
  BlockSizes size;
};
using Rule = bool (*)(Index sequence, Index head, Index query, Index key);
enum class Operation { both, either, complement, even_and_odd_heads };

struct MaskRecipe {
  std::variant<Full, Causal, Window, Chunked, Prefix, Segments, DenseRecipe, ListsRecipe,
               Neighborhood, Rule, Operation>
      kind;
  std::vector<MaskRecipe> operands{};
};

struct RandomMask {
  AnyMask mask;
  std::function<bool(const Pair&)> visible;
  std::string name;
  MaskRecipe recipe;
};

RandomMask draw_mask(Choices& choices, const MaskExtent& extent, IntLists& lists, int depth = 2);

/// The keys that draw_scattered_mask() shows to no query.
constexpr bool is_never_chosen(Index key) { return key % 7 == 3; }

/// A few keys for each query, from anywhere, alone or with another mask. It is no hostile draw.
RandomMask draw_scattered_mask(Choices& choices, const MaskExtent& extent, IntLists& lists);

}  // namespace flashway::test
