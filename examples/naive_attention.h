// The baseline for speed: attention in plain float Eigen, with a score matrix for each head.
#pragma once

#include <Eigen/Core>
#include <cmath>

#include "flashway/flashway.h"

/// Needs adjacent channels. The causal mask is aligned bottom right. Heads run in parallel if there
/// is an executor.
inline void naive_attention(const flashway::Inputs<float>& in, const flashway::View<float>& out,
                            bool causal, flashway::Executor* executor) {
  using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const flashway::Axes& shape = in.q.shape();
  const auto attend = [&](int number) {
    const auto matrix = [&]<class T>(const flashway::View<T>& view) {
      const flashway::Index head = number % shape.heads / (shape.heads / view.shape().heads);
      using Mapped = std::conditional_t<std::is_const_v<T>, const Matrix, Matrix>;
      return Eigen::Map<Mapped, 0, Eigen::OuterStride<>>(
          view.address(number / shape.heads, 0, head), view.shape().seq, view.shape().dim,
          Eigen::OuterStride<>(view.strides().seq));
    };
    Matrix scores = matrix(in.q) * matrix(in.k).transpose();
    const float scale = 1 / std::sqrt(static_cast<float>(shape.dim));
    for (Eigen::Index i = 0; i < scores.rows(); ++i) {
      const Eigen::Index hidden = causal ? scores.rows() - 1 - i : 0;
      auto row = scores.row(i).head(scores.cols() - hidden).array();
      row = ((row - row.maxCoeff()) * scale).exp();
      row /= row.sum();
      scores.row(i).tail(hidden).setZero();
    }
    matrix(out).noalias() = scores * matrix(in.v);
  };
  const auto count = static_cast<int>(shape.batch * shape.heads);
  if (executor != nullptr) return executor->run(count, attend);
  for (int number = 0; number < count; ++number) attend(number);
}
