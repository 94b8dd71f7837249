// KVCache, with a window and a roll-back.
#include <flashway/flashway.h>
#include <flashway/kv_cache.h>

#include "check.h"

namespace fw = flashway;

int main() {
  // The query is 0, so the output is the mean of the values that it sees.
  const std::vector<float> q{0}, values{1, 2, 3, 4, 5};
  auto out = unwritten(1);
  fw::KVCache<fw::bf16> cache({.batch = 1, .kv_heads = 1, .dim = 1, .window = 3, .capacity = 2});
  const auto attend = [&] {
    fw::forward(cache.inputs(fw::bshd(q.data(), 1, 1, 1, 1)), {fw::bshd(out.data(), 1, 1, 1, 1)},
                cache.mask(), {.positions = cache.positions()});
    return out[0];
  };
  const auto tokens = fw::bshd(values.data(), 1, 5, 1, 1);
  cache.append(tokens, tokens);
  CHECK(cache.length(0) == 5 && cache.capacity() >= 5 && std::abs(attend() - 4) < 1e-5f);
  cache.roll_back(2);
  CHECK(cache.length(0) == 3 && std::abs(attend() - 2) < 1e-5f);
  CHECK(throws<fw::Error>([&] { cache.roll_back(4); }));
  cache.clear();
  CHECK(cache.length(0) == 0);
  std::puts("KVCache holds");
}
