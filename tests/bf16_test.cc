// The bf16 matmuls, at sizes that leave a part of each tile of their GEMM over.
#include "support/dense.h"
#include "support/targets.h"

namespace flashway::test {
namespace {

FLASHWAY_SUITE_ON_EACH_TARGET(Bf16);

TEST_P(Bf16, RoundsToBf16WhereTheCpuGainsFromIt) {
  // A head of 1,030 has more steps than Arm's kernel packs.
  for (const Index dim : {1, 38, 1030}) {
    Dense p({.queries = 23, .keys = 23, .heads = 1, .kv_heads = 1, .dim = dim, .v_dim = 11});
    p.run(Causal{});
    const std::vector<float> exact = p.out;
    EXPECT_TRUE(p.is_right(Causal{}, {.precision = Precision::bf16})) << dim;
    EXPECT_EQ(same_bits(p.out, exact), !multiplies_in_bf16()) << dim;
    EXPECT_LT(relative_distance(p.out, exact), 1e-2) << dim;
  }
}

}  // namespace
}  // namespace flashway::test
