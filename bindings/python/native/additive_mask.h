// Frameworks pass masks as a bias of 0 and -inf. As a mask it is read once and not once a head, and
// its hidden tiles are skipped.
#pragma once

#include <atomic>
#include <bit>
#include <limits>
#include <memory>
#include <optional>

#include "flashway/flashway.h"

namespace flashway::python {

/// `Bits` is the unsigned integer of Float's size.
template <class Float, class Bits>
class AdditiveMask {
 public:
  explicit AdditiveMask(const detail::PairTensor& bias)
      : bias_(detail::without_repeats(PairView<const Bits>(reinterpret_cast<const Bits*>(bias.data),
                                                           bias.shape, bias.strides))),
        first_hiding_(bits_of(detail::hiding_bias(bias.type))) {}

  /// Nothing if some value neither is 0 nor hides its pair. A true bias shows that in its first
  /// rows.
  std::optional<AnyMask> read(Executor& threads) {
    const PairAxes& shape = bias_.shape();
    const Index rows = shape.batch * shape.heads * shape.queries;
    const auto visible =
        std::make_unique_for_overwrite<std::uint8_t[]>(detail::to_size(rows * shape.keys));
    const int jobs = rows * shape.keys < (1 << 18) ? 1 : threads.threads();
    const auto read_rows = [&](int job) {
      for (Index row = rows * job / jobs; row < rows * (job + 1) / jobs && !is_bias_; ++row) {
        read_row(bias_.address(row / shape.queries / shape.heads, row / shape.queries % shape.heads,
                               row % shape.queries, 0),
                 visible.get() + row * shape.keys);
      }
    };
    jobs == 1 ? read_rows(0) : threads.run(jobs, read_rows);
    if (is_bias_) return std::nullopt;
    if (!hides_) return AnyMask();
    return DenseMask(bhqk(visible.get(), shape.batch, shape.heads, shape.queries, shape.keys));
  }

 private:
  static Bits bits_of(float value) {
    return hwy::BitCastScalar<Bits>(hwy::ConvertScalarTo<Float>(value));
  }

  void read_row(const Bits* values, std::uint8_t* visible) {
    // As integers, the negative floats grow towards -inf, and NaN lies beyond it.
    const Bits first = first_hiding_;
    const auto span = static_cast<Bits>(bits_of(-std::numeric_limits<float>::infinity()) - first);
    const Index keys = bias_.shape().keys;
    std::uint8_t all_zero = 1;
    std::uint8_t all_known = 1;
    const auto scan = [&](Index stride) {
      for (Index key = 0; key < keys; ++key) {
        const Bits value = values[key * stride];
        const std::uint8_t zero = static_cast<Bits>(value << 1) == 0 ? 1 : 0;
        const std::uint8_t hides = static_cast<Bits>(value - first) <= span ? 1 : 0;
        visible[key] = zero;
        all_zero &= zero;
        all_known &= static_cast<std::uint8_t>(zero | hides);
      }
    };
    bias_.strides().keys == 1 ? scan(1) : scan(bias_.strides().keys);  // The first is vectorised.
    if (all_zero == 0 && !hides_) hides_ = true;
    if (all_known == 0) is_bias_ = true;
  }

  PairView<const Bits> bias_;
  Bits first_hiding_;
  std::atomic<bool> hides_ = false;
  std::atomic<bool> is_bias_ = false;
};

inline std::optional<AnyMask> as_mask(const detail::PairTensor& bias, Executor& threads) {
  using enum detail::ElementType;
  if (bias.type == f32) return AdditiveMask<float, std::uint32_t>(bias).read(threads);
  if (bias.type == bf16) return AdditiveMask<flashway::bf16, std::uint16_t>(bias).read(threads);
  return AdditiveMask<flashway::f16, std::uint16_t>(bias).read(threads);
}

}  // namespace flashway::python
