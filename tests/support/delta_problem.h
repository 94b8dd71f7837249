// A call of the delta rule on tensors of random layouts, and its comparison with the reference.
#pragma once

#include <cmath>
#include <deque>
#include <sstream>
#include <string>
#include <vector>

#include "flashway/delta_rule/reference.h"
#include "support/strided_tensor.h"

namespace flashway::test {

struct DeltaSizes {
  enum class Form { whole, ranges, packed };

  Index batch = 1, tokens = 70, key_heads = 1, group = 2, dim = 32, v_dim = 24;
  Index gates = 1;  ///< 0, 1 or `dim`.
  bool has_beta = true, has_first_state = true, normalises = true;
  Form form = Form::whole;

  static DeltaSizes drawn(Choices& choices) {
    const auto width = [&] {
      return choices.one_in(2) ? choices.among<Index>({16, 32, 64, 128}) : choices.between(1, 70);
    };
    DeltaSizes sizes{choices.between(1, 3),
                     choices.between(0, choices.among<Index>({4, 40, 100})),
                     choices.between(1, 2),
                     choices.between(1, 3),
                     width(),
                     width()};
    sizes.gates = choices.among<Index>({0, 1, 1, sizes.dim, sizes.dim});
    sizes.has_beta = !choices.one_in(5);
    sizes.has_first_state = !choices.one_in(3);
    // The gradient of one normalised channel is nothing but rounding.
    sizes.normalises = sizes.dim > 1 && choices.one_in(2);
    sizes.form = choices.among({Form::whole, Form::ranges, Form::packed});
    if (sizes.form == Form::packed) sizes.batch = 1;
    return sizes;
  }
};

/// Inputs hold NaN in the tokens that no sequence has. The public members are there to be changed.
template <class T>
class DeltaProblem {
 public:
  DeltaProblem(Choices& choices, const DeltaSizes& s)
      : choices_(choices), sizes_(s), unit_(choices.among({1.0f, 1e-6f})) {
    if constexpr (std::is_same_v<T, f16>) unit_ = 1;
    draw_lengths();
    const Index heads = s.key_heads * s.group;
    const Four keys{s.batch, s.tokens, s.key_heads, s.dim},
        values{s.batch, s.tokens, heads, s.v_dim};
    const Four states{sequences_, s.dim, heads, s.v_dim};
    // Keys have a mean and an outlier channel, and a norm that keeps the recurrence stable.
    const float size = s.normalises ? 3 : 0.25f / std::sqrt(static_cast<float>(s.dim + 8));
    const auto token = [&](Index c) {
      return size * (choices.normal() + 1) * (c == 3 ? 3.0f : 1.0f);
    };
    const auto normal = [&](float factor) {
      return [&choices, factor](Index /*channel*/) { return factor * choices.normal(); };
    };
    in.q = tokens_of(typed_, keys, token);
    in.k = tokens_of(typed_, keys, token);
    in.v = tokens_of(typed_, values, [&](Index /*channel*/) { return choices.normal() + 0.5f; });
    const float rate = choices.among({1e-3f, 0.1f, 1.0f, 30.0f});
    if (s.gates > 0) {
      in.g = g = tokens_of(floats_, {s.batch, s.tokens, heads, s.gates},
                           [&](Index /*channel*/) { return -rate * std::abs(choices.normal()); });
    }
    const float most = choices.among({1.0f, 2.0f});
    if (s.has_beta) {
      in.beta = tokens_of(floats_, {s.batch, s.tokens, heads, 1}, [&](Index /*channel*/) {
        return most / (1 + std::exp(-2 * choices.normal()));
      });
    }
    if (s.has_first_state) in.first_state = filled(floats_, states, normal(1), false);
    d_out_ = tokens_of(typed_, values, normal(unit_));
    if (!choices.one_in(3)) d_last_ = filled(floats_, states, normal(unit_), false);
    options.normalise = s.normalises;
    if (choices.one_in(2)) options.scale = 0.7f;
    for (Results* results : {&got, &want}) make_room(*results, states);
  }

  struct Results {
    delta_rule::Outputs<T> result;
    delta_rule::Gradients<T> d;
  };

  void run() const {
    delta_rule::forward(in, got.result, options);
    delta_rule::backward(in, got.d, options);
  }

  /// Runs the reference, and names each result that is too far from it.
  std::string faults() const {
    delta_rule::reference::forward(in, want.result, options);
    delta_rule::reference::backward(in, want.d, options);
    std::ostringstream text;
    for_each_result([&](const char* name, const detail::Tensor& found, const detail::Tensor& right,
                        bool is_gradient) {
      const std::vector<float> a = numbers_of(found), b = numbers_of(right);
      // A result of few numbers may be small by chance, while its rounding follows its terms.
      const Index terms = name == std::string("dG")
                              ? sizes_.dim * sizes_.v_dim / std::max<Index>(1, sizes_.gates)
                              : 1;
      float largest = 0.02f * (is_gradient ? unit_ : 1) * std::sqrt(static_cast<float>(terms));
      for (const float number : b) largest = std::max(largest, std::abs(number));
      const float step = found.type == detail::ElementType::bf16  ? 0x1p-7f
                         : found.type == detail::ElementType::f16 ? 0x1p-10f
                                                                  : 0;
      for (std::size_t i = 0; i < a.size(); ++i) {
        if (std::abs(a[i] - b[i]) <= tolerance * largest + step * std::abs(b[i])) continue;
        text << name << " has " << a[i] << " for " << b[i] << ", among up to " << largest << " in "
             << found.shape << ", with a state of " << sizes_.dim << " by " << sizes_.v_dim << "; ";
        break;
      }
    });
    const auto gaps_untouched = [](const auto& tensor) { return tensor.gaps_untouched(); };
    if (!std::ranges::all_of(typed_, gaps_untouched) ||
        !std::ranges::all_of(floats_, gaps_untouched))
      text << "a gap was written";
    return text.str();
  }

  /// All that run() wrote.
  std::vector<float> numbers() const {
    std::vector<float> all;
    for_each_result([&](const char* /*name*/, const detail::Tensor& found,
                        const detail::Tensor& /*right*/, bool /*is_gradient*/) {
      std::ranges::copy(numbers_of(found), std::back_inserter(all));
    });
    return all;
  }

  /// As a share of a result's largest number.
  static constexpr float tolerance = 1e-5f;

  delta_rule::Inputs<T> in;
  View<float> g;  ///< `in.g`, to write to.
  delta_rule::Options options;
  Results got, want;

 private:
  static std::vector<float> numbers_of(const detail::Tensor& tensor) {
    const Axes& s = tensor.shape;
    std::vector<float> numbers;
    for (Index row = 0; row < s.batch * s.seq * s.heads; ++row) {
      for (Index c = 0; c < s.dim; ++c)
        numbers.push_back(
            tensor.load(row / s.heads / s.seq, row / s.heads % s.seq, row % s.heads, c));
    }
    return numbers;
  }

  template <class Visit>
  void for_each_result(const Visit& visit) const {
    using detail::erase;
    visit("out", erase(got.result.out), erase(want.result.out), false);
    visit("the last state", erase(got.result.last_state), erase(want.result.last_state), false);
    visit("dQ", erase(got.d.q), erase(want.d.q), true);
    visit("dK", erase(got.d.k), erase(want.d.k), true);
    visit("dV", erase(got.d.v), erase(want.d.v), true);
    visit("dG", erase(got.d.g), erase(want.d.g), true);
    visit("dBeta", erase(got.d.beta), erase(want.d.beta), true);
    visit("dState", erase(got.d.first_state), erase(want.d.first_state), true);
  }

  void draw_lengths() {
    const DeltaSizes& s = sizes_;
    sequences_ = s.form == DeltaSizes::Form::packed ? choices_.between(1, 4) : s.batch;
    begins_.assign(detail::to_size(s.batch), 0);
    ends_.assign(detail::to_size(s.batch), s.tokens);
    if (s.form == DeltaSizes::Form::ranges) {
      for (std::size_t row = 0; row < ends_.size(); ++row) {
        begins_[row] = choices_.between(0, s.tokens / 2);
        ends_[row] = choices_.between(begins_[row], s.tokens);
      }
      in.lengths = delta_rule::Lengths::ranges(begins_, ends_);
    } else if (s.form == DeltaSizes::Form::packed) {
      for (Index i = 0; i <= sequences_; ++i) starts_.push_back(choices_.between(0, s.tokens));
      std::ranges::sort(starts_);
      begins_ = {starts_.front()};
      ends_ = {starts_.back()};
      in.lengths = delta_rule::Lengths::packed(starts_);
    }
  }

  template <class U, class Draw>
  View<U> filled(std::deque<StridedTensor<U>>& store, const Four& sizes, const Draw& draw,
                 bool skips_unused) {
    store.emplace_back(choices_, sizes).for_each([&](const Four& at, U& element) {
      const std::size_t row = detail::to_size(at[0]);
      if (!skips_unused || (begins_[row] <= at[1] && at[1] < ends_[row]))
        detail::store_float(draw(at[3]), &element);
    });
    return store.back().view();
  }

  template <class U, class Draw>
  View<U> tokens_of(std::deque<StridedTensor<U>>& store, const Four& sizes, const Draw& draw) {
    return filled(store, sizes, draw, true);
  }

  void make_room(Results& results, const Four& states) {
    const auto like = [&]<class U>(std::deque<StridedTensor<U>>& store,
                                   const View<const U>& input) {
      const Axes s = detail::erase(input).shape;
      if (!detail::erase(input).given()) return View<U>();
      return store.emplace_back(choices_, Four{s.batch, s.seq, s.heads, s.dim}).view();
    };
    results.result = {like(typed_, in.v), floats_.emplace_back(choices_, states).view()};
    results.d = {d_out_,
                 d_last_,
                 like(typed_, in.q),
                 like(typed_, in.k),
                 like(typed_, in.v),
                 like(floats_, in.g),
                 like(floats_, in.beta),
                 like(floats_, in.first_state)};
  }

  Choices& choices_;
  DeltaSizes sizes_;
  float unit_;  ///< The size of the gradients.
  Index sequences_ = 0;
  std::vector<Index> begins_, ends_, starts_;
  std::deque<StridedTensor<T>> typed_;
  std::deque<StridedTensor<float>> floats_;
  View<const T> d_out_;
  View<const float> d_last_;
};

}  // namespace flashway::test
