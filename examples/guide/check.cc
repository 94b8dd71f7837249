#include <flashway/eigen.h>
#include <flashway/flashway.h>
#include <flashway/reference.h>

#include <iostream>

namespace fw = flashway;
using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

namespace {
Matrix my_attention(const Matrix& q, const Matrix& k, const Matrix& v, float scale) {
  const Matrix weights = (scale * q * k.transpose()).array().exp();
  return weights.rowwise().sum().asDiagonal().inverse() * weights * v;
}
}  // namespace

int main() {
  const Matrix q = Matrix::Random(100, 64), k = Matrix::Random(100, 64);
  const Matrix v = Matrix::Random(100, 64);
  const fw::Inputs<float> in{fw::view(q, 1), fw::view(k, 1), fw::view(v, 1)};

  for (const float scale : {0.125f, 0.126f}) {  // The second is wrong.
    const Matrix out = my_attention(q, k, v, scale);
    std::cout << fw::reference::check_forward(in, {fw::view(out, 1)});
  }
}
