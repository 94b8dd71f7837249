// The gated delta rule token by token, in double, as its definition reads. It shares the kernels'
// description of a call, and none of their arithmetic.
#pragma once

#include <cmath>
#include <vector>

#include "flashway/delta_rule.h"

namespace flashway {
namespace detail {

/// One head of one sequence. Rows are tokens, or for a state the channels of k.
struct NaiveDeltaHead {
  using Row = std::vector<double>;
  using Table = std::vector<Row>;

  /// The inputs, or the gradients by them. `g` has a number for each channel.
  struct Operands {
    Table q, k, v, g, beta, first_state;
  };

  Operands in;
  double scale = 1;
  bool normalises = false;

  static Table zeros_like(Table table) {
    for (Row& row : table) row.assign(row.size(), 0);
    return table;
  }

  /// Returns the outputs, and leaves the last state in `state`.
  Table forward(Table& state, std::vector<Table>* states_before = nullptr) const {
    state = in.first_state;
    Table out;
    for (std::size_t t = 0; t < in.v.size(); ++t) {
      if (states_before != nullptr) states_before->push_back(state);
      decay(state, t);
      add_outer(state, in.beta[t][0], normalised(in.k[t]), error(state, t));
      out.push_back(transposed_times(state, normalised(in.q[t]), scale));
    }
    return out;
  }

  Operands backward(const Table& d_out, Table d_state) const {
    Table last;
    std::vector<Table> states;
    forward(last, &states);
    Operands d{zeros_like(in.q), zeros_like(in.k), in.v, zeros_like(in.g), in.beta, {}};
    for (std::size_t t = in.v.size(); t-- > 0; last = states[t]) {
      const Row k = normalised(in.k[t]);
      const double beta = in.beta[t][0];
      Table decayed = states[t];
      decay(decayed, t);
      const Row z = error(decayed, t);

      add_outer(d_state, scale, normalised(in.q[t]), d_out[t]);
      d.beta[t][0] = dot(transposed_times(d_state, k, 1), z);
      d.v[t] = transposed_times(d_state, k, beta);
      for (std::size_t c = 0; c < k.size(); ++c) {
        d.q[t][c] = scale * dot(last[c], d_out[t]);
        d.k[t][c] = beta * dot(d_state[c], z) - dot(decayed[c], d.v[t]);
      }
      add_outer(d_state, -1, k, d.v[t]);
      for (std::size_t c = 0; c < k.size(); ++c) d.g[t][c] = dot(d_state[c], decayed[c]);
      decay(d_state, t);
      through_normalisation(in.q[t], d.q[t]);
      through_normalisation(in.k[t], d.k[t]);
    }
    d.first_state = d_state;
    return d;
  }

 private:
  static double dot(const Row& a, const Row& b) {
    double sum = 0;
    for (std::size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
    return sum;
  }

  /// factor · stateᵀ x
  static Row transposed_times(const Table& state, const Row& x, double factor) {
    Row sums(state[0].size(), 0);
    for (std::size_t c = 0; c < x.size(); ++c) {
      for (std::size_t j = 0; j < sums.size(); ++j) sums[j] += factor * x[c] * state[c][j];
    }
    return sums;
  }

  static void add_outer(Table& state, double factor, const Row& a, const Row& b) {
    for (std::size_t c = 0; c < a.size(); ++c) {
      for (std::size_t j = 0; j < b.size(); ++j) state[c][j] += factor * a[c] * b[j];
    }
  }

  void decay(Table& state, std::size_t t) const {
    for (std::size_t c = 0; c < state.size(); ++c) {
      const double factor = std::exp(in.g[t][c]);
      for (double& number : state[c]) number *= factor;
    }
  }

  /// v − stateᵀ k
  Row error(const Table& state, std::size_t t) const {
    Row z = transposed_times(state, normalised(in.k[t]), -1);
    for (std::size_t j = 0; j < z.size(); ++j) z[j] += in.v[t][j];
    return z;
  }

  double factor_of(const Row& x) const {
    return normalises ? 1 / std::sqrt(dot(x, x) + double{normalising_epsilon}) : 1;
  }

  Row normalised(Row x) const {
    const double factor = factor_of(x);
    for (double& number : x) number *= factor;
    return x;
  }

  void through_normalisation(const Row& x, Row& gradient) const {
    if (!normalises) return;
    const double factor = factor_of(x);
    const double along = factor * factor * dot(x, gradient);
    for (std::size_t c = 0; c < x.size(); ++c) gradient[c] = factor * (gradient[c] - along * x[c]);
  }
};

/// Takes the heads of a call through NaiveDeltaHead.
class NaiveDeltaRule {
 public:
  using Table = NaiveDeltaHead::Table;

  explicit NaiveDeltaRule(const DeltaCall& call) : call_(call) {}

  void forward(const DeltaResults& results) const {
    Sums out(results.out), last(results.last_state);
    for_each_head([&](const DeltaSequence& at, Index head, const NaiveDeltaHead& h) {
      Table state;
      out.add(at.batch, at.tokens.begin, head, h.forward(state));
      last.add(at.number, 0, head, state);
    });
    for (const Sums* sums : {&out, &last}) sums->write();
  }

  void backward(const DeltaGradients& d) const {
    Sums q(d.q), k(d.k), v(d.v), g(d.g), beta(d.beta), first(d.first_state);
    for_each_head([&](const DeltaSequence& at, Index head, const NaiveDeltaHead& h) {
      const NaiveDeltaHead::Operands found =
          h.backward(read(d.out, at.batch, at.tokens, head, call_.v_dim()),
                     read_state(d.last_state, at, head));
      q.add(at.batch, at.tokens.begin, call_.key_head_of(head), found.q);
      k.add(at.batch, at.tokens.begin, call_.key_head_of(head), found.k);
      v.add(at.batch, at.tokens.begin, head, found.v);
      g.add(at.batch, at.tokens.begin, head, found.g);
      beta.add(at.batch, at.tokens.begin, head, found.beta);
      first.add(at.number, 0, head, found.first_state);
    });
    for (const Sums* sums : {&q, &k, &v, &g, &beta, &first}) sums->write();
  }

 private:
  /// A result in double, which is rounded once. A tensor with one channel takes the sum of all.
  class Sums {
   public:
    explicit Sums(const Tensor& tensor)
        : tensor_(tensor),
          shape_(tensor.shape),
          values_(to_size(shape_.batch * shape_.seq * shape_.heads * shape_.dim)) {}

    void add(Index batch, Index first, Index head, const Table& rows) {
      for (Index t = 0; t < std::ssize(rows) && !values_.empty(); ++t) {
        const Index start = ((batch * shape_.seq + first + t) * shape_.heads + head) * shape_.dim;
        for (Index c = 0; const double number : rows[to_size(t)])
          values_[to_size(start + c++ % shape_.dim)] += number;
      }
    }

    void write() const {
      for (Index flat = 0; flat < std::ssize(values_); ++flat) {
        const Index row = flat / shape_.dim / shape_.heads;
        std::byte* const place =
            tensor_.address(row / shape_.seq, row % shape_.seq, flat / shape_.dim % shape_.heads,
                            flat % shape_.dim);
        visit_element(tensor_.type, [&]<class T>(T) {
          store_float(static_cast<float>(values_[to_size(flat)]), reinterpret_cast<T*>(place));
        });
      }
    }

   private:
    Tensor tensor_;
    Axes shape_;
    std::vector<double> values_;
  };

  static Table read(const Tensor& tensor, Index batch, Range tokens, Index head, Index channels,
                    double if_left_out = 0) {
    Table rows(to_size(tokens.size()), NaiveDeltaHead::Row(to_size(channels), if_left_out));
    for (Index t = 0; t < tokens.size() && tensor.given(); ++t) {
      for (Index c = 0; c < channels; ++c)
        rows[to_size(t)][to_size(c)] = tensor.load(batch, tokens.begin + t, head, c);
    }
    return rows;
  }

  Table read_state(const Tensor& tensor, const DeltaSequence& at, Index head) const {
    return read(tensor, at.number, {0, call_.dim()}, head, call_.v_dim());
  }

  template <class Visit>
  void for_each_head(const Visit& visit) const {
    const Index dim = call_.dim();
    const double scale = call_.options.scale ? double{*call_.options.scale}
                                             : 1 / std::sqrt(static_cast<double>(dim));
    for (Index number = 0; number < call_.sequences(); ++number) {
      const DeltaSequence at = call_.sequence(number);
      for (Index head = 0; head < call_.heads(); ++head) {
        const Index key_head = call_.key_head_of(head);
        visit(at, head,
              NaiveDeltaHead{{read(call_.q, at.batch, at.tokens, key_head, dim),
                              read(call_.k, at.batch, at.tokens, key_head, dim),
                              read(call_.v, at.batch, at.tokens, head, call_.v_dim()),
                              read(call_.g, at.batch, at.tokens, head, dim),
                              read(call_.beta, at.batch, at.tokens, head, 1, 1),
                              read_state(call_.first_state, at, head)},
                             scale,
                             call_.options.normalise});
      }
    }
  }

  const DeltaCall& call_;
};

}  // namespace detail

/// These take the arguments of the kernels. Backward keeps one head's state for every token.
namespace delta_rule::reference {

template <class T = float>
void forward(const Inputs<T>& in, const Outputs<T>& result, const Options& options = {}) {
  const detail::WholeFloatMode mode;
  const detail::DeltaCall call = detail::describe(in, options);
  detail::validate(call, detail::describe(result));
  detail::NaiveDeltaRule(call).forward(detail::describe(result));
}

template <class T = float>
void backward(const Inputs<T>& in, const Gradients<T>& gradients, const Options& options = {}) {
  const detail::WholeFloatMode mode;
  const detail::DeltaCall call = detail::describe(in, options);
  detail::validate(call, detail::describe(gradients));
  detail::NaiveDeltaRule(call).backward(detail::describe(gradients));
}

}  // namespace delta_rule::reference
}  // namespace flashway
