// The indexer with 64 heads of 128, choosing 2,048 keys, against the float peak.
#include "flashway/indexer.h"

#include <memory>
#include <random>
#include <string>
#include <vector>

#include "contest.h"
#include "machine.h"

namespace flashway::bench {
namespace {

template <class K>
class IndexerWorkload {
 public:
  static constexpr Index heads = 64, dim = 128, count = 2048;

  IndexerWorkload(Index queries, Index keys)
      : queries_(queries),
        keys_(keys),
        q_(draw<float>(queries * heads * dim)),
        k_(draw<K>(keys * dim)),
        weights_(draw<float>(queries * heads)),
        lists_(detail::to_size(queries * count)) {}

  /// Counts only the products of q and k.
  double run() {
    top_keys<float, K>({bshd(q_.data(), 1, queries_, heads, dim), bshd(k_.data(), 1, keys_, 1, dim),
                        bshd(weights_.data(), 1, queries_, heads, 1)},
                       bhqk(lists_.data(), 1, 1, queries_, count), Full(),
                       {.workspace = &workspace_});
    return 2 * static_cast<double>(queries_ * keys_ * heads * dim);
  }

 private:
  template <class T>
  std::vector<T> draw(Index size) {
    std::vector<T> numbers(detail::to_size(size));
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (T& number : numbers) detail::store_float(uniform(random_), &number);
    return numbers;
  }

  std::minstd_rand random_;
  Index queries_, keys_;
  std::vector<float> q_;
  std::vector<K> k_;
  std::vector<float> weights_;
  std::vector<std::int32_t> lists_;
  Workspace workspace_;
};

template <class K>
void add_indexer_on(const std::string& type) {
  for (const Index keys : {32768, 131072}) {
    for (const Index queries : {1, 4, 512}) {
      const std::string name =
          "indexer/" + type + "/" + std::to_string(keys) + "_keys/" + std::to_string(queries);
      add_contest(name, "GFLOP/s", "of_peak", [=] {
        const auto workload = std::make_shared<IndexerWorkload<K>>(queries, keys);
        return Contest{[=] { return workload->run(); },
                       [] { return multiply_add_at_peak(1e9, false); }};
      });
    }
  }
}

}  // namespace

void add_indexer() {
  add_indexer_on<float>("f32");
  add_indexer_on<f16>("f16");
}

}  // namespace flashway::bench
