// The source of a random test's decisions: a seed, or a fuzzer's bytes.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <span>

#include "flashway/index.h"

namespace flashway::test {

class Choices {
 public:
  /// Only ever describes valid calls.
  explicit Choices(std::uint64_t seed) : generator_(seed) {}

  /// Takes its decisions from `bytes`, and may spoil any argument. Tensor values stay random.
  explicit Choices(std::span<const std::uint8_t> bytes)
      : generator_(bytes.size()), bytes_(bytes), hostile_(true) {}

  /// From `lowest` to `highest`, both included.
  Index between(Index lowest, Index highest) {
    const auto count = static_cast<std::uint64_t>(highest - lowest + 1);
    if (!hostile_) return lowest + static_cast<Index>(generator_() % count);
    std::uint64_t number = 0;
    for (std::uint64_t reach = 1; reach < count && !bytes_.empty(); reach *= 256) {
      number = number * 256 + bytes_.front();
      bytes_ = bytes_.subspan(1);
    }
    return lowest + static_cast<Index>(number % count);
  }

  bool one_in(Index count) { return between(1, count) == count; }

  template <class T>
  T among(std::initializer_list<T> values) {
    return values.begin()[between(0, std::ssize(values) - 1)];
  }

  /// `value`, or now and then in a hostile call one of `wrong`.
  template <class T>
  T or_wrong(T value, std::initializer_list<T> wrong) {
    return hostile_ && one_in(128) ? among(wrong) : value;
  }

  /// The size of something that is then allocated.
  Index size(Index value) {
    return or_wrong<Index>(value, {0, 1, value + 1, value / 2, 2 * value});
  }

  /// A length, offset, id or page.
  Index number(Index value) {
    return or_wrong<Index>(value, {-1, 0, value + 1, value + 1000, INT32_MAX, INT32_MIN,
                                   Index{1} << 60, -(Index{1} << 60), INT64_MAX, INT64_MIN});
  }

  /// For bulk data, which a fuzzer has no need to steer.
  float normal() { return normal_(generator_); }
  std::uint64_t bits() { return generator_(); }

 private:
  std::mt19937_64 generator_;
  std::normal_distribution<float> normal_;
  std::span<const std::uint8_t> bytes_;
  bool hostile_ = false;
};

}  // namespace flashway::test
