#include <flashway/layer.h>

#include <iostream>

namespace fw = flashway;
using Matrix = fw::DotProductAttention<float>::Matrix;

int main() {
  const fw::Index batch = 8, tokens = 32, heads = 2, dim = 8, width = heads * dim;
  fw::DotProductAttention<float> attention({.heads = heads, .dim = dim});
  const fw::LayerStep causal{.batch = batch, .mask = fw::Causal{}};

  // The model has to learn the projections that gave this target.
  const Matrix x = Matrix::Random(batch * tokens, width);
  const Matrix target = attention.forward(x, x, x, causal);
  Matrix w_q = 0.3f * Matrix::Random(width, width), w_k = w_q, w_v = w_q;

  const float rate = 0.02f;
  for (int step = 0; step <= 400; ++step) {
    const Matrix error = attention.forward(x * w_q, x * w_k, x * w_v, causal) - target;
    if (step % 200 == 0) std::cout << "loss " << error.squaredNorm() / target.squaredNorm() << '\n';
    const auto& d = attention.backward(error);
    w_q -= rate * x.transpose() * d.q;
    w_k -= rate * x.transpose() * d.k;
    w_v -= rate * x.transpose() * d.v;
  }
}
