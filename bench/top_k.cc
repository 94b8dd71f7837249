// Attention on keys that are chosen at random for each query, against dense attention on as many.
#include <algorithm>
#include <numeric>
#include <random>

#include "contest.h"

namespace flashway::bench {
namespace {

/// Each query gets `count` different keys, which all heads share.
void choose_keys(Workload& workload, Index count) {
  const Shape& s = workload.shape;
  std::vector<int> keys(detail::to_size(s.keys)), lists;
  std::iota(keys.begin(), keys.end(), 0);
  std::mt19937 generator(1);
  for (Index query = 0; query < s.queries; ++query)
    std::sample(keys.begin(), keys.end(), std::back_inserter(lists), count, generator);
  workload.mask = BlockSparse(bhqk(lists.data(), 1, 1, s.queries, count), {1, 1});
  workload.count_pairs(s.heads * s.queries * count);
}

void add_chosen(const std::string& name, const Shape& shape, Index count, Type type, Pass pass,
                bool returns_lse = true) {
  add_contest("top_k/" + name + "/" + name_of(type) + "/" + name_of(pass) +
                  (returns_lse ? "" : "_without_lse"),
              "GFLOP/s", "of_dense_speed", [=] {
                const auto sparse = Workload::make(shape, type);
                choose_keys(*sparse, count);
                sparse->returns_lse = returns_lse;
                Shape dense = shape;
                dense.keys = count;
                return Contest{operations_of(sparse, pass),
                               operations_of(Workload::make(dense, type), pass)};
              });
}

}  // namespace

void add_top_k() {
  const Shape latent{"latent", 1, 64, 1, 0, 576, Masking::none, 512, 128, false, 0, true, true};
  const Shape groups{"groups_of_16", 1, 16, 1, 0, 128, Masking::none, 0, 1024};
  for (Shape shape : {latent, groups}) {
    for (const Index keys : {32768, 131072}) {
      shape.keys = keys;
      for (const Type type : {Type::f32, Type::bf16}) {
        const std::string name = shape.name + "/" + std::to_string(keys);
        for (const Pass pass : {Pass::forward, Pass::backward})
          add_chosen(name, shape, 2048, type, pass);
        if (shape.heads == 16) add_chosen(name, shape, 2048, type, Pass::forward, false);
      }
    }
  }

  // Across the change from tiles to gathering, the speed should fall and then level out.
  for (const Index heads : {1, 4, 16, 64}) {
    for (const Index one_in : {2, 3, 4, 8, 16, 64}) {
      add_chosen("share/" + std::to_string(heads) + "_heads/one_in_" + std::to_string(one_in),
                 {"", 1, heads, 1, 8192, 128, Masking::none, 0, 2048 / heads}, 8192 / one_in,
                 Type::f32, Pass::forward);
    }
  }
}

}  // namespace flashway::bench
