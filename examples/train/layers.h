// The plain layers of a transformer. Each keeps from forward what its backward needs.
#pragma once

#include <Eigen/Core>
#include <cmath>
#include <random>

namespace train {

using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// Weights that learn with Adam.
struct Parameter {
  Parameter(Eigen::Index rows, Eigen::Index columns, float spread, std::mt19937& generator)
      : value(rows, columns),
        gradient(Matrix::Zero(rows, columns)),
        mean(gradient),
        mean_square(gradient) {
    std::normal_distribution<float> normal(0, spread);
    for (float& weight : value.reshaped()) weight = normal(generator);
  }

  /// Takes step number `step`, counted from 1, and clears the gradient.
  void update(float learning_rate, int step) {
    constexpr float mean_decay = 0.9f, square_decay = 0.99f;
    mean = mean_decay * mean + (1 - mean_decay) * gradient;
    mean_square = square_decay * mean_square + (1 - square_decay) * gradient.cwiseAbs2();
    const auto weight_so_far = [&](float decay) {
      return 1 - std::pow(decay, static_cast<float>(step));
    };
    value.array() -= learning_rate / weight_so_far(mean_decay) * mean.array() /
                     ((mean_square.array() / weight_so_far(square_decay)).sqrt() + 1e-6f);
    gradient.setZero();
  }

  Matrix value, gradient, mean, mean_square;
};

struct Linear {
  Linear(Eigen::Index in, Eigen::Index out, std::mt19937& generator)
      : weights(in, out, 0.5f / std::sqrt(static_cast<float>(in)), generator) {}

  Matrix forward(const Matrix& x) {
    input = x;
    return x * weights.value;
  }

  Matrix backward(const Matrix& d_y) {
    weights.gradient.noalias() += input.transpose() * d_y;
    return d_y * weights.value.transpose();
  }

  Parameter weights;
  Matrix input;
};

/// Scales each token to a root mean square of 1.
struct RmsNorm {
  const Matrix& forward(const Matrix& x) {
    scales = (x.array().square().rowwise().mean() + 1e-6f).rsqrt();
    return output = scales.asDiagonal() * x;
  }

  Matrix backward(const Matrix& d_y) const {
    const Eigen::VectorXf along_output = d_y.cwiseProduct(output).rowwise().mean();
    return scales.asDiagonal() * (d_y - along_output.asDiagonal() * output);
  }

  Eigen::VectorXf scales;
  Matrix output;
};

}  // namespace train
