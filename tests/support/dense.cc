#include "support/dense.h"

#include "flashway/reference.h"

namespace flashway::test {

template <class T>
Dense<T>::Dense(const Sizes& s) : lse(poisoned(s.batch * s.heads * s.queries)) {
  unsigned seed = 0;
  const auto pair = [&](std::vector<T>& input, std::vector<T>& output, const Axes& a) {
    input = normals<T>(a.batch * a.seq * a.heads * a.dim, ++seed);
    output = poisoned<T>(std::ssize(input));
    return std::pair{bshd(input.data(), a.batch, a.seq, a.heads, a.dim),
                     bshd(output.data(), a.batch, a.seq, a.heads, a.dim)};
  };
  std::tie(in.q, d.q) = pair(q, d_q, {s.batch, s.queries, s.heads, s.dim});
  std::tie(in.k, d.k) = pair(k, d_k, {s.batch, s.keys, s.kv_heads, s.dim});
  std::tie(in.v, d.v) = pair(v, d_v, {s.batch, s.keys, s.kv_heads, s.v_dim});
  std::tie(d.out, result.out) = pair(d_out, out, {s.batch, s.queries, s.heads, s.v_dim});
  result.lse = lse;
}

template <class T>
void Dense<T>::run(const AnyMask& mask, const Options& options) {
  forward(in, result, mask, options);
  backward(in, result, d, mask, options);
}

template <class T>
testing::AssertionResult Dense<T>::is_right(const AnyMask& mask, const Options& options) {
  run(mask, options);
  const reference::Report output = reference::check_forward(in, result, mask, options);
  const reference::Report gradients = reference::check_backward(in, result, d, mask, options);
  return testing::AssertionResult(output.ok() && gradients.ok()) << '\n' << output << gradients;
}

template <class T>
double Dense<T>::relative_error(std::vector<T> Dense::* gradient, const AnyMask& mask,
                                const Options& options) {
  const std::array got{d_q, d_k, d_v};
  const std::vector<T> ours = this->*gradient;
  reference::backward(in, result, d, mask, options);
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < ours.size(); ++i) {
    const double want = detail::load_float(&(this->*gradient)[i]);
    error += std::pow(detail::load_float(&ours[i]) - want, 2);
    size += want * want;
  }
  for (auto from = got.begin(); std::vector<T>* to : {&d_q, &d_k, &d_v}) {
    std::ranges::copy(*from++, to->begin());
  }
  return std::sqrt(error / size);
}

template struct Dense<float>;
template struct Dense<bf16>;
template struct Dense<f16>;

}  // namespace flashway::test
