// Top-k sparse attention: a small indexer chooses each query's keys, and attention sees only those.
#include <flashway/flashway.h>
#include <flashway/indexer.h>

#include <cstdint>
#include <iostream>
#include <numeric>
#include <vector>

namespace fw = flashway;

int main() {
  constexpr fw::Index keys = 1000, count = 3;

  // The indexer has two heads of two channels. One query likes the first channel of a key, and
  // dislikes the second.
  const std::vector<float> index_q{1, 0, 0, 1}, weights{1, -1};
  std::vector<float> index_k(keys * 2);
  for (const fw::Index key : {100, 200, 600, 900}) index_k[static_cast<std::size_t>(key * 2)] = 1;
  index_k[200 * 2 + 1] = 5;

  std::vector<std::int32_t> chosen(count);
  const auto lists = fw::bhqk(chosen.data(), 1, 1, 1, count);
  fw::top_keys({.q = fw::bshd(index_q.data(), 1, 1, 2, 2),
                .k = fw::bshd(index_k.data(), 1, keys, 1, 2),
                .weights = fw::bshd(weights.data(), 1, 1, 2, 1)},
               lists, fw::Causal(), {.positions = fw::Positions::bottom_right()});

  // Attention has tensors of its own. These keys are all alike and each value is its index, so the
  // output is the mean of the chosen indices.
  const std::vector<float> q{1}, k(keys, 1);
  std::vector<float> v(keys), out(1);
  std::iota(v.begin(), v.end(), 0.0f);
  const auto tokens = [](auto& numbers) {
    return fw::bshd(numbers.data(), 1, std::ssize(numbers), 1, 1);
  };
  fw::forward({tokens(q), tokens(k), tokens(v)}, {tokens(out)}, fw::BlockSparse(lists, {1, 1}));

  std::cout << "keys " << chosen[0] << ' ' << chosen[1] << ' ' << chosen[2] << ", mean " << out[0]
            << '\n';
}
