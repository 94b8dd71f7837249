// The targets that flashway does not have either.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "machine.cc"
#include "machine.h"

#include <hwy/foreach_target.h>  // Before highway.h.
#include <hwy/highway.h>

#include <atomic>
#include <cmath>

#include "flashway/executor.h"

HWY_BEFORE_NAMESPACE();
namespace flashway::bench::HWY_NAMESPACE {

namespace {

namespace hn = hwy::HWY_NAMESPACE;

#if HWY_HAVE_SCALABLE || HWY_TARGET == HWY_SCALAR
// flashway has no such target, and main() forbids them.
double multiply_add(bool /*in_bf16*/, float* /*sink*/) { HWY_ABORT("not a flashway target"); }
#else
template <bool InBf16>
double multiply_add_rounds(float* sink) {
  constexpr int chains = 12;  // Enough for two units with a latency of 6, and few enough for AVX2.
  constexpr int rounds = 20000;
  const hn::ScalableTag<float> df;
  const auto factor = hn::Set(df, *sink);
  hn::Vec<decltype(df)> sums[chains];
  HWY_UNROLL(12)
  for (int i = 0; i < chains; ++i) sums[i] = hn::Set(df, *sink + static_cast<float>(i));
  for (int round = 0; round < rounds; ++round) {
    HWY_UNROLL(12)
    for (auto& sum : sums) {
      if constexpr (InBf16) {
        const auto pairs = hn::BitCast(hn::Repartition<hwy::bfloat16_t, decltype(df)>(), factor);
        auto unused = hn::Zero(df);
        sum = hn::ReorderWidenMulAccumulate(df, pairs, pairs, sum, unused);
      } else {
        sum = hn::MulAdd(factor, factor, sum);
      }
    }
  }
  HWY_UNROLL(12)
  for (int i = 1; i < chains; ++i) sums[0] = hn::Add(sums[0], sums[i]);
  *sink = hn::ReduceSum(df, sums[0]);
  return (InBf16 ? 4.0 : 2.0) * rounds * chains * static_cast<double>(hn::Lanes(df));
}

double multiply_add(bool in_bf16, float* sink) {
  if constexpr (HWY_NATIVE_DOT_BF16 != 0) {
    if (in_bf16) return multiply_add_rounds<true>(sink);
  }
  return multiply_add_rounds<false>(sink);
}
#endif

std::uint8_t read_bytes(const std::uint8_t* bytes, std::size_t count) {
  const hn::ScalableTag<std::uint8_t> tag;
  const std::size_t step = hn::Lanes(tag);
  auto even = hn::Zero(tag);
  auto odd = hn::Zero(tag);
  for (std::size_t i = 0; i + 2 * step <= count; i += 2 * step) {
    even = hn::Xor(even, hn::LoadU(tag, bytes + i));
    odd = hn::Xor(odd, hn::LoadU(tag, bytes + i + step));
  }
  return static_cast<std::uint8_t>(hn::CountTrue(tag, hn::Eq(even, odd)));
}

}  // namespace
}  // namespace flashway::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flashway::bench {

HWY_EXPORT(multiply_add);
HWY_EXPORT(read_bytes);

double multiply_add_at_peak(double operations, bool in_bf16) {
  std::atomic<double> done = 0;
  default_executor().run(default_executor().threads(), [&](int /*thread*/) {
    while (done < operations) {
      float sink = 0.5f;
      done += HWY_DYNAMIC_DISPATCH(multiply_add)(in_bf16, &sink);
    }
  });
  return done;
}

void plain_read(std::span<const std::byte> bytes, std::size_t page_bytes) {
  constexpr std::size_t chunk = std::size_t{1} << 20;
  const std::size_t page = page_bytes > 0 ? page_bytes : chunk;
  const std::size_t scatter = page_bytes > 0 ? 1000003 : 1;  // A prime, so no page repeats.
  std::atomic<std::size_t> next = 0;
  std::atomic<unsigned> sink = 0;
  default_executor().run(default_executor().threads(), [&](int /*thread*/) {
    unsigned seen = 0;
    for (std::size_t at = next.fetch_add(chunk); at < bytes.size(); at = next.fetch_add(chunk)) {
      for (const std::size_t end = std::min(at + chunk, bytes.size()); at < end; at += page) {
        const auto* const first = &bytes[at * scatter % bytes.size()];
        seen += HWY_DYNAMIC_DISPATCH(read_bytes)(reinterpret_cast<const std::uint8_t*>(first),
                                                 std::min(page, end - at));
      }
    }
    sink += seen;
  });
}

}  // namespace flashway::bench
#endif
