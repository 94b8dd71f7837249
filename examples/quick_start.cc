#include <flashway/eigen.h>
#include <flashway/flashway.h>

#include <Eigen/Core>
#include <iostream>
#include <vector>

namespace fw = flashway;
using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

int main() {
  // Each matrix is [tokens, heads * head size]. Eight query heads share two KV heads.
  const fw::Index tokens = 300, heads = 8, kv_heads = 2, dim = 80;
  const Matrix q = Matrix::Random(tokens, heads * dim);
  const Matrix k = Matrix::Random(tokens, kv_heads * dim);
  const Matrix v = Matrix::Random(tokens, kv_heads * dim);
  const fw::Inputs<float> in{fw::view(q, heads), fw::view(k, kv_heads), fw::view(v, kv_heads)};

  // Two documents packed into one row, each causal.
  std::vector<int> ids(tokens, 0);
  std::fill(ids.begin() + 100, ids.end(), 1);
  const auto mask = fw::Causal{} & fw::Segments{.q = ids, .kv = ids};

  Matrix out(tokens, heads * dim);
  std::vector<float> lse(heads * tokens);
  const fw::Outputs<float> result{.out = fw::view(out, heads), .lse = lse};
  fw::forward(in, result, mask);

  // Ask for the gradients that you need: here, only Q's.
  const Matrix d_out = Matrix::Ones(tokens, heads * dim);
  Matrix d_q(tokens, heads * dim);
  fw::backward(in, result, {.out = fw::view(d_out, heads), .q = fw::view(d_q, heads)}, mask);

  // Token 100 starts a document, so it sees only itself.
  std::cout << "out - v = " << out(100, 0) - v(100, 0) << ", |dQ| = " << d_q.norm() << '\n';
}
