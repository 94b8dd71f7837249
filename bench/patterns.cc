// Sparse patterns, a relative bias, a score function and the weights, against dense attention.
#include <algorithm>
#include <numeric>
#include <random>

#include "contest.h"

namespace flashway::bench {
namespace {

using SetUp = std::function<void(Workload&)>;

/// Both sides count their own visible pairs, unless `set_up` leaves the count as it is.
void add_pattern(const std::string& name, const Shape& shape, std::initializer_list<Pass> passes,
                 const SetUp& set_up) {
  for (const Type type : {Type::f32, Type::bf16}) {
    for (const Pass pass : passes) {
      add_contest("pattern/" + name + "/" + name_of(type) + "/" + name_of(pass), "GFLOP/s",
                  "of_dense_speed", [=] {
                    const auto workload = Workload::make(shape, type);
                    const Pass dense_pass = pass == Pass::backward ? pass : Pass::forward;
                    set_up(*workload);
                    return Contest{operations_of(workload, pass),
                                   operations_of(Workload::make(shape, type), dense_pass)};
                  });
    }
  }
}

/// Each KV head and block of queries gets `count` different blocks of 64 keys, at random.
SetUp random_lists(Index query_block, Index count) {
  return [=](Workload& workload) {
    const Shape& s = workload.shape;
    std::vector<int> blocks(detail::to_size(s.keys / 64)), lists;
    std::iota(blocks.begin(), blocks.end(), 0);
    std::mt19937 generator(1);
    for (Index list = 0; list < s.kv_heads * s.queries / query_block; ++list) {
      std::sample(blocks.begin(), blocks.end(), std::back_inserter(lists), count, generator);
    }
    workload.mask = BlockSparse(bhqk(lists.data(), 1, s.kv_heads, s.queries / query_block, count),
                                {query_block, 64});
    workload.count_pairs(s.heads * s.queries * count * 64);
  };
}

void relative_bias(Workload& workload) {
  workload.add_bias({1, workload.shape.heads, 1, 257}, /*with_gradient=*/true);
  detail::Access::state(workload.bias).before = 128;
}

void linear_score(Workload& workload) {
  workload.options.score = &workload.own(
      ScoreFunction([](float x, Index, Index, Index p,
                       Index j) { return 0.9f * x + 0.001f * static_cast<float>(j - p); },
                    [](float, Index, Index, Index, Index) { return 0.9f; }));
}

bool within_seven(Index /*sequence*/, Index /*head*/, Index query, Index key) {
  return std::abs(std::clamp<Index>(query / 64, 3, 60) - key / 64) <= 3 &&
         std::abs(std::clamp<Index>(query % 64, 3, 60) - key % 64) <= 3;
}

}  // namespace

void add_patterns() {
  using enum Pass;
  add_pattern("blocks_of_64", {"", 1, 8, 8, 4096, 128}, {forward, backward}, random_lists(64, 8));
  add_pattern("list_for_each_token", {"", 1, 16, 1, 8192, 128, Masking::none, 0, 1024},
              {forward, backward}, random_lists(1, 16));

  const Shape image{"", 1, 8, 8, 4096, 64};
  add_pattern("window_7x7", image, {forward, backward}, [](Workload& workload) {
    workload.mask = Neighborhood{.grid = {64, 64}, .window = {7, 7}};
  });
  add_pattern("stored_predicate_7x7", image, {forward}, [](Workload& workload) {
    workload.mask = stored(Predicate(&within_seven), {1, 1, 4096, 4096});
  });

  for (const Shape& shape : {suite_shape("bert"), suite_shape("long")}) {
    add_pattern("relative_bias/" + shape.name, shape, {forward, backward}, relative_bias);
    add_pattern("linear_score/" + shape.name, shape, {forward, backward}, linear_score);
    add_pattern("weights/" + shape.name, shape, {key_weights}, [](Workload& /*workload*/) {});
  }
}

}  // namespace flashway::bench
