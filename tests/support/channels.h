// Values like those of a real model's activations and gradients.
#pragma once

#include <cmath>
#include <vector>

#include "support/choices.h"

namespace flashway::test {

/// Unit noise times `size`. Half of the time, channels also have means, and a few are outliers.
class Channels {
 public:
  /// With `may_be_massive`, one channel is now and then 1,000 times the rest.
  Channels(Choices& choices, float size, float largest_mean, bool may_be_massive = false)
      : choices_(choices), size_(size) {
    const bool plain = choices.one_in(2);
    const float mean = plain ? 0 : largest_mean * choices.among({0.1f, 0.3f, 1.0f});
    const bool same_mean = choices.one_in(2);
    const bool has_outliers = !plain && choices.one_in(2);
    for (Channel& channel : channels_) {
      channel = {size * mean * (same_mean ? 1 : choices.normal()), size};
      if (has_outliers && choices.bits() % 24 == 0)
        channel = {size * 20 * choices.normal(), 5 * size};
    }
    if (may_be_massive && choices.one_in(8)) channels_[1] = {0, 1000 * size};
    if (!plain && choices.one_in(3)) sinks_ = choices.among<Index>({1, 1, 4});
  }

  /// For the queries of keys with these channels, whose logits then keep their usual size.
  Channels against(const Channels& keys) const {
    Channels queries = *this;
    if (keys.channels_[1].spread >= 1000 * keys.size_) queries.channels_[1] = {0, size_ / 1000};
    return queries;
  }

  /// The first few tokens may lack what the others share, as attention sinks do.
  float draw(Index token, Index number) const {
    if (token < sinks_) return size_ * choices_.normal();
    const Channel& channel = channels_[detail::to_size(number) % channels_.size()];
    return channel.mean + channel.spread * choices_.normal();
  }

 private:
  struct Channel {
    float mean = 0;
    float spread = 0;
  };

  Choices& choices_;
  float size_;
  Index sinks_ = 0;
  std::vector<Channel> channels_ = std::vector<Channel>(101);
};

}  // namespace flashway::test
