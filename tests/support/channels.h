// Values like those of a real model's activations and gradients.
#pragma once

#include <cmath>
#include <vector>

#include "support/choices.h"

namespace flashway::test {

/// Unit noise times `size`. Half of the time, channels also have means, and a few are outliers.
class Channels {
 public:
  Channels(Choices& choices, float size, float largest_mean) : choices_(choices) {
    const bool plain = choices.one_in(2);
    const float mean = plain ? 0 : largest_mean * choices.among({0.1f, 0.3f, 1.0f});
    const bool same_mean = choices.one_in(2);
    const bool has_outliers = !plain && choices.one_in(2);
    for (Channel& channel : channels_) {
      channel = {size * mean * (same_mean ? 1 : choices.normal()), size};
      if (has_outliers && choices.bits() % 24 == 0)
        channel = {size * 20 * choices.normal(), 5 * size};
    }
  }

  float draw(Index number) const {
    const Channel& channel = channels_[detail::to_size(number) % channels_.size()];
    return channel.mean + channel.spread * choices_.normal();
  }

 private:
  struct Channel {
    float mean = 0;
    float spread = 0;
  };

  Choices& choices_;
  std::vector<Channel> channels_ = std::vector<Channel>(101);
};

}  // namespace flashway::test
