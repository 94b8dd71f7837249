// Built with -march=native, which on Zen 4 and 5 does not by itself give Highway its bf16 product.
#include <hwy/highway.h>

#include "check_attention.h"

bool right_with_other_flags() {
  flashway::detail::Call call{};
  call.options.precision = flashway::Precision::bf16;
  const flashway::detail::MatmulTraits matmul = flashway::detail::on_best_target(
      [&](auto target) { return matmul_traits<float, false>(target, call, false); });
  const bool has_bf16_product = (hwy::SupportedTargets() & HWY_TARGETS & HWY_AVX3_ZEN4) != 0 &&
                                flashway::detail::cpu_maker() == flashway::detail::CpuMaker::amd;
  return attention_is_right() && (!has_bf16_product || matmul.numbers_per_cell == 2);
}
