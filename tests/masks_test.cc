// Masks against plain loops, and what the kernels skip.
#include <atomic>
#include <sstream>

#include "support/dense.h"
#include "support/random_mask.h"

namespace flashway::test {
namespace {

using detail::to_size;

static_assert(Mask<Causal> && Mask<Segments> && Mask<AnyMask> &&
              Mask<decltype(~Causal{} & Segments{})>);
static_assert(!Mask<int> && !Mask<BlockSizes> && !BlockPolicy<Causal> && !ConversionPolicy<Full>);

Tokens draw_tokens(Choices& choices, Index axis, Index most) {
  const Index first = choices.between(0, axis - 1);
  return {first, first + choices.between(-30, 30),
          choices.between(1, std::min(most, axis - first))};
}

TEST(Masks, AnswerAsPlainLoopsDo) {
  int decided = 0;
  for (std::uint64_t seed = 0; seed < 600; ++seed) {
    Choices choices(seed);
    const Index queries = choices.between(1, 400);
    const MaskExtent extent{2, 2, 2, queries,
                            choices.one_in(2) ? queries : choices.between(1, 400)};
    IntLists lists;
    const RandomMask random = draw_mask(choices, extent, lists);
    const auto mask = random.mask.prepare(extent);
    for (int round = 0; round < 30; ++round) {
      const auto most = choices.among<Index>({4, 64, 64, 300});
      const Index row = choices.between(0, 1);
      const MaskTile tile{row, row, choices.between(0, 1),
                          draw_tokens(choices, extent.queries, most),
                          draw_tokens(choices, extent.keys, most)};
      std::vector<std::uint64_t> bits(to_size(tile.keys.count), choices.bits());
      if (most <= 64) mask.fill(tile, bits);
      const Visibility claim = mask.classify(tile);
      decided += claim != Visibility::partial ? 1 : 0;
      Index wrong = 0;
      for (Index i = 0; i < tile.queries.count; ++i) {
        for (Index j = 0; j < tile.keys.count; ++j) {
          const bool visible =
              random.visible({row, row, tile.head, tile.queries.index + i, tile.keys.index + j,
                              tile.queries.position + i, tile.keys.position + j});
          wrong += Index{claim == (visible ? Visibility::hidden : Visibility::full)};
          wrong += Index{most <= 64 && visible != ((bits[to_size(j)] >> i & 1) != 0)};
        }
      }
      ASSERT_EQ(wrong, 0) << "seed " << seed << ": " << random.name;
    }
  }
  EXPECT_GT(decided, 600 * 30 / 2);
}

/// The mask, as a bit for each pair, that ids give.
unsigned mask_from(const auto& q, const auto& kv, int keys, Index offset) {
  unsigned mask = 0;
  for (int i = 0; i < 3; ++i) {
    for (int j = 0; j < keys; ++j) {
      const bool visible = q[to_size(i)] >= 0 && q[to_size(i)] == kv[to_size(j)] && j <= i + offset;
      mask |= unsigned{visible} << (i * keys + j);
    }
  }
  return mask;
}

TEST(ToSegments, FindsIdsForExactlyTheSmallMasksThatHaveThem) {
  for (const int keys : {3, 4}) {
    // Three queries need at most three ids and padding: try them all, with every offset.
    std::vector<bool> expressible(std::size_t{1} << (3 * keys));
    for (int code = 0; code < 1 << (2 * (3 + keys)); ++code) {
      std::vector<int> ids(7);
      for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = (code >> (2 * i) & 3) - 1;
      for (int offset = -3; offset <= keys; ++offset) {
        expressible[mask_from(ids, std::span(ids).subspan(3), keys, offset)] = true;
      }
    }
    for (unsigned mask = 0; mask < expressible.size(); ++mask) {
      bool elements[12];
      for (int i = 0; i < 12; ++i) elements[i] = (mask >> i & 1) != 0;
      const auto ids = to_segments(bhqk(elements, 1, 1, 3, keys));
      ASSERT_EQ(ids.has_value(), expressible[mask]) << mask;
      if (!ids) continue;
      ASSERT_EQ(mask_from(ids->q, ids->kv, keys, ids->causal ? ids->offset : keys), mask);
    }
  }
}

TEST(ToSegments, NeedsEveryHeadToAgree) {
  const bool heads[] = {true, false, false, true, /* head 1 */ true, false, true, true};
  EXPECT_FALSE(to_segments(bhqk(heads, 1, 2, 2, 2)));
  EXPECT_THAT([&] { DenseMask(bhqk(heads, 1, 2, 2, 2), RequireSegments{}); },
              is_refused("(query 1, key 0) of batch row 0, head 1"));
}

TEST(DenseMask, OutlivesItsTensorAndStoresNoRepeats) {
  auto row = std::make_unique<std::vector<std::uint8_t>>(1000000, 1);
  (*row)[5] = 0;
  const DenseMask mask(PairView<std::uint8_t>(row->data(), {1, 1, 1000000, 1000000}, {0, 0, 0, 1}),
                       KeepDense{});
  row.reset();
  std::uint64_t bits[2];
  mask.fill({.queries = {999999, 0, 1}, .keys = {4, 0, 2}}, bits);
  EXPECT_EQ(bits[0] & 1, 1U);
  EXPECT_EQ(bits[1] & 1, 0U);
}

/// Counts the questions that the kernels ask of another mask.
struct Counting {
  AnyMask inner;
  std::atomic<Index>* tiles;
  std::atomic<Index>* pairs;

  struct Prepared {
    decltype(inner.prepare({})) mask;
    const Counting& counts;

    Visibility classify(const MaskTile& tile) const { return ++*counts.tiles, mask.classify(tile); }
    void fill(const MaskTile& tile, KeyBits bits) const {
      *counts.pairs += tile.queries.count * tile.keys.count;
      mask.fill(tile, bits);
    }
  };
  Prepared prepare(const MaskExtent& extent) const { return {inner.prepare(extent), *this}; }
};

TEST(TileSkipping, NarrowMasksAreAskedALinearNumberOfQuestions) {
  constexpr Index length = 8192;
  std::vector<int> ids(length), shuffled(length);
  std::vector<std::uint8_t> bytes(to_size(length * length));
  for (Index i = 0; i < length; ++i) {
    ids[to_size(i)] = static_cast<int>(i / 100);
    shuffled[to_size(i)] = ids[to_size(i)] * 37 % 83;
    std::fill_n(bytes.begin() + i * length + i / 100 * 100, i % 100 + 1, 1);
  }
  const auto elements = bhqk(bytes.data(), 1, 1, length, length);
  Dense problem(
      {.queries = length, .keys = length, .heads = 1, .kv_heads = 1, .dim = 4, .v_dim = 4});
  for (const AnyMask& mask : std::vector<AnyMask>{
           Window::causal(100), Chunked{100}, Segments{ids, ids}, Segments{shuffled, shuffled},
           DenseMask(elements), DenseMask(elements, KeepDense{}),
           ~Window{.left = length} | Chunked{100}}) {
    std::atomic<Index> tiles = 0;
    std::atomic<Index> pairs = 0;
    forward(problem.in, problem.result, Counting{mask, &tiles, &pairs}, {}, BlockSizes{64, 64});
    EXPECT_LT(tiles, 128 * 128 / 4);
    EXPECT_LT(pairs, length * 64 * 5);
  }
}

TEST(Segments, AnUnsignedIdIsNeverNegative) {
  const std::uint64_t hashes[] = {~std::uint64_t{0}, 5};
  const std::int64_t same_bits[] = {-1, 5};
  const auto picture = [](const Segments& mask) {
    return testing::PrintToString(TileMap(mask, 2, 2, {.tile = {1, 2}})).substr(0, 4);
  };
  EXPECT_EQ(picture({hashes, hashes}), "+\n+\n");
  EXPECT_EQ(picture({same_bits, hashes}), ".\n+\n");
  EXPECT_EQ(picture({hashes, same_bits}), ".\n+\n");
}

TEST(TileMap, ShowsTilesAndTheShareSkipped) {
  std::ostringstream causal;
  causal << TileMap(Causal{}, 192, 192, {.tile = {.q = 64}});
  EXPECT_EQ(causal.str(), "+..\n#+.\n##+\n33% skipped\n");

  const Predicate second_head([](Index /*batch*/, Index head, Index query, Index key) {
    return head == 1 && key <= query;
  });
  std::ostringstream exact;
  exact << TileMap(second_head, 2, 5, {.tile = {1, 2}, .query_offset = 2, .heads = 2, .head = 1});
  EXPECT_EQ(exact.str(), "#+.\n##.\n20% skipped\n");
  EXPECT_THAT([] { TileMap(Causal{}, 4, 4, {.tile = {-1}}); }, is_refused("positive sizes"));
}

}  // namespace
}  // namespace flashway::test
