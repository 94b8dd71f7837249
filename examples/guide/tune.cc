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
  const fw::Outputs<float> result{fw::bshd(out.data(), 1, tokens, heads, dim)};
  const fw::Options options;

  const fw::Tuning found = fw::tune(in, fw::Causal{}, options, {.seconds = 1});
  for (const fw::BlockTiming& t : found.timings)
    std::cout << "q " << t.blocks.q << ", kv " << t.blocks.kv << ": " << t.forward << " s\n";
  fw::forward(in, result, fw::Causal{}, options, found.forward);
}
