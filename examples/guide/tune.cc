#include <flashway/flashway.h>
#include <flashway/tune.h>

#include <iostream>
#include <vector>

namespace fw = flashway;

int main() {
  const fw::Index tokens = 500, heads = 4, dim = 80;
  std::vector<float> x(tokens * heads * dim, 0.1f), out(x.size());
  const auto qkv = fw::bshd(x.data(), 1, tokens, heads, dim);
  const fw::Inputs<float> in{qkv, qkv, qkv};

  const fw::Tuning found = fw::tune(in, fw::Causal{}, {}, {.seconds = 1});
  std::cout << "forward: q " << found.forward.q << ", kv " << found.forward.kv << '\n';
  fw::forward(in, {fw::bshd(out.data(), 1, tokens, heads, dim)}, fw::Causal{}, {}, found.forward);
}
