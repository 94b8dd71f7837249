// The gated delta rule as a memory: it stores values under keys, and recalls and overwrites them.
#include <flashway/delta_rule.h>

#include <array>
#include <cmath>
#include <iostream>

namespace fw = flashway;
namespace delta = flashway::delta_rule;

int main() {
  constexpr fw::Index dim = 2;
  std::array<float, dim> memory{};  // One head, and values of one number.
  const auto state = fw::bhsd(memory.data(), 1, 1, dim, 1);
  const auto tokens = [](auto& numbers, fw::Index channels) {
    return fw::bshd(numbers.data(), 1, std::ssize(numbers) / channels, 1, channels);
  };

  // A prompt stores 3 under one key, and 5 under another.
  const std::array<float, 2 * dim> keys{1, 0, 0, 1};
  const std::array<float, 2> values{3, 5};
  std::array<float, 2> outs{};
  const delta::Inputs<float> prompt{tokens(keys, dim), tokens(keys, dim), tokens(values, 1)};
  delta::forward(prompt, {.out = tokens(outs, 1), .last_state = state}, {.scale = 1});

  // A step of decoding halves the state in place, puts 7 under the first key, and asks for both.
  const std::array<float, dim> query{1, 1}, key{1, 0};
  const std::array<float, 1> value{7}, gate{std::log(0.5f)};
  std::array<float, 1> out{};
  delta::forward({.q = tokens(query, dim),
                  .k = tokens(key, dim),
                  .v = tokens(value, 1),
                  .g = tokens(gate, 1),
                  .first_state = state},
                 {.out = tokens(out, 1), .last_state = state}, {.scale = 1});

  // Ask for the gradients that you need: here, only that of the prompt's values.
  const std::array<float, 2> d_outs{1, 2};
  std::array<float, 2> d_values{};
  delta::backward(prompt, {.out = tokens(d_outs, 1), .v = tokens(d_values, 1)}, {.scale = 1});

  std::cout << "7 + 5 / 2 = " << out[0] << ", dV = " << d_values[0] << ' ' << d_values[1] << '\n';
}
