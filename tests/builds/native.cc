// Built with -march=native, which on Zen 4 and 5 does not by itself give Highway its bf16 product.
// On x86 it is also built with -masm=intel, which turns the operands of assembly round.
#include <hwy/highway.h>

#include "check_attention.h"

namespace {

/// With q = 0, each row is the mean of the values, in any precision.
bool integer_products_are_right() {
  constexpr std::size_t tokens = 64;
  const std::vector<float> zeros(tokens), v(tokens, 3);
  std::vector<float> out(tokens);
  const auto column = [](auto& values) { return flashway::bshd(values.data(), 1, tokens, 1, 1); };
  return std::ranges::all_of(std::array{flashway::Precision::int16, flashway::Precision::int8},
                             [&](flashway::Precision precision) {
                               flashway::forward<float>({column(zeros), column(v), column(v)},
                                                        {column(out)}, flashway::Full{},
                                                        {.precision = precision});
                               return std::abs(out[5] - 3) < 0.03f;
                             });
}

}  // namespace

bool right_with_other_flags() {
  flashway::detail::Call call{};
  call.options.precision = flashway::Precision::bf16;
  const flashway::detail::Arithmetic arithmetic = flashway::detail::on_best_target(
      [&](auto target) { return arithmetic_on(target, call, flashway::detail::Stage::forward); });
  const bool has_bf16_product = (hwy::SupportedTargets() & HWY_TARGETS & HWY_AVX3_ZEN4) != 0 &&
                                flashway::detail::cpu_maker() == flashway::detail::CpuMaker::amd;
  return attention_is_right() && integer_products_are_right() &&
         (!has_bf16_product || arithmetic.keys == flashway::detail::Rounding::bf16);
}
