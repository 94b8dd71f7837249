// Frameworks pass masks as a bias of 0 and -inf. As a mask it is read once and not once a head, and
// its hidden tiles are skipped.
#pragma once

#include <algorithm>
#include <atomic>
#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "flashway/flashway.h"

namespace flashway::python {

/// What a type's lowest finite number, or one from -1e30 down, does in a bias.
enum class LowestBias {
  hides,
  /// It is added. That weighs its pair 0 if the query has a key with a bias of 0, and nothing else
  /// hides that key.
  hides_beside_zero,
  is_added,
};

struct BiasAsMask {
  std::optional<AnyMask> mask;  ///< Nothing if it would hide no pair.
  bool bias_is_needed = true;
};

/// Decides for each batch row on its own, so that no row's rounding depends on its neighbours.
/// `Bits` is the unsigned integer of Float's size.
template <class Float, class Bits>
class AdditiveMask {
 public:
  AdditiveMask(const detail::PairTensor& bias, LowestBias lowest)
      : bias_(detail::without_repeats(PairView<const Bits>(reinterpret_cast<const Bits*>(bias.data),
                                                           bias.shape, bias.strides))),
        lowest_(lowest),
        first_hiding_(lowest == LowestBias::is_added ? minus_infinity()
                                                     : bits_of(detail::hiding_bias(bias.type))),
        is_true_bias_(detail::to_size(bias_.shape().batch)) {}

  BiasAsMask read(Executor& threads) {
    const PairAxes& shape = bias_.shape();
    const Index rows_in_batch_row = shape.heads * shape.queries;
    const Index rows = shape.batch * rows_in_batch_row;
    const auto visible =
        std::make_unique_for_overwrite<std::uint8_t[]>(detail::to_size(rows * shape.keys));
    std::vector<std::atomic<bool>> hides(is_true_bias_.size());
    const int jobs = rows * shape.keys < (1 << 18) ? 1 : threads.threads();
    const auto read_rows = [&](int job) {
      for (Index row = rows * job / jobs; row < rows * (job + 1) / jobs; ++row) {
        const Index batch = row / rows_in_batch_row;
        // A true bias shows in its first rows.
        if (is_true_bias_[detail::to_size(batch)]) continue;
        const Bits* const values =
            bias_.address(batch, row / shape.queries % shape.heads, row % shape.queries, 0);
        std::atomic<bool>& hides_some = hides[detail::to_size(batch)];
        if (read_row(batch, values, visible.get() + row * shape.keys) && !hides_some) {
          hides_some = true;
        }
      }
    };
    jobs == 1 ? read_rows(0) : threads.run(jobs, read_rows);

    BiasAsMask found{std::nullopt, has_uniform_row_};
    bool has_mask = false;
    for (std::size_t batch = 0; batch < hides.size(); ++batch) {
      found.bias_is_needed |= is_true_bias_[batch];
      has_mask |= hides[batch] && !is_true_bias_[batch];
    }
    if (!has_mask) return found;
    for (Index batch = 0; batch < shape.batch; ++batch) {
      const Index pairs = rows_in_batch_row * shape.keys;
      if (is_true_bias_[detail::to_size(batch)])
        std::fill_n(visible.get() + batch * pairs, pairs, 1);
    }
    found.mask =
        DenseMask(bhqk(visible.get(), shape.batch, shape.heads, shape.queries, shape.keys));
    return found;
  }

 private:
  static Bits bits_of(float value) {
    return hwy::BitCastScalar<Bits>(hwy::ConvertScalarTo<Float>(value));
  }

  static Bits minus_infinity() { return bits_of(-std::numeric_limits<float>::infinity()); }

  /// Returns whether the row hides a pair.
  bool read_row(Index batch, const Bits* values, std::uint8_t* visible) {
    // As integers, the negative floats grow towards -inf, and NaN lies beyond it.
    const Bits first = first_hiding_;
    const auto span = static_cast<Bits>(minus_infinity() - first);
    const Index keys = bias_.shape().keys;
    std::uint8_t any_zero = 0;
    std::uint8_t all_zero = 1;
    std::uint8_t all_known = 1;
    const auto scan = [&](Index stride) {
      for (Index key = 0; key < keys; ++key) {
        const Bits value = values[key * stride];
        const std::uint8_t zero = static_cast<Bits>(value << 1) == 0 ? 1 : 0;
        const std::uint8_t hides = static_cast<Bits>(value - first) <= span ? 1 : 0;
        visible[key] = zero;
        any_zero |= zero;
        all_zero &= zero;
        all_known &= static_cast<std::uint8_t>(zero | hides);
      }
    };
    bias_.strides().keys == 1 ? scan(1) : scan(bias_.strides().keys);  // The first is vectorised.
    if (all_known == 0) is_true_bias_[detail::to_size(batch)] = true;
    if (any_zero == 0 && lowest_ == LowestBias::hides_beside_zero) {
      for (Index key = 0; key < keys; ++key) {
        visible[key] = values[key * bias_.strides().keys] == minus_infinity() ? 0 : 1;
        if (visible[key] != 0 && !has_uniform_row_) has_uniform_row_ = true;
      }
    }
    return all_zero == 0;
  }

  PairView<const Bits> bias_;
  LowestBias lowest_;
  Bits first_hiding_;
  std::vector<std::atomic<bool>> is_true_bias_;  ///< For each batch row.
  /// Whether some query has only the lowest number, whose rounding makes its keys weigh the same.
  std::atomic<bool> has_uniform_row_ = false;
};

inline BiasAsMask as_mask(const detail::PairTensor& bias, LowestBias lowest, Executor& threads) {
  using detail::ElementType;
  if (bias.type == ElementType::f32)
    return AdditiveMask<float, std::uint32_t>(bias, lowest).read(threads);
  if (bias.type == ElementType::bf16)
    return AdditiveMask<bf16, std::uint16_t>(bias, lowest).read(threads);
  return AdditiveMask<f16, std::uint16_t>(bias, lowest).read(threads);
}

}  // namespace flashway::python
