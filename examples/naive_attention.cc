#include "naive_attention.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <type_traits>

namespace naive {
namespace {

using Eigen::Index;
using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// A band's scores stay in the cache, and its products leave out the keys that it cannot see.
constexpr Index band_queries = 256;

}  // namespace

void attend(const Problem& problem, int job) {
  const auto head_of = [&]<class T>(T* tensor, Index seq, Index heads, Index dim) {
    const Index head = job % problem.heads / (problem.heads / heads);
    using Mapped = std::conditional_t<std::is_const_v<T>, const Matrix, Matrix>;
    return Eigen::Map<Mapped, 0, Eigen::OuterStride<>>(
        tensor + (job / problem.heads * seq * heads + head) * dim, seq, dim,
        Eigen::OuterStride<>(heads * dim));
  };
  const auto q = head_of(problem.q, problem.queries, problem.heads, problem.dim);
  const auto k = head_of(problem.k, problem.keys, problem.kv_heads, problem.dim);
  const auto v = head_of(problem.v, problem.keys, problem.kv_heads, problem.v_dim);
  auto out = head_of(problem.out, problem.queries, problem.heads, problem.v_dim);
  const float scale = 1 / std::sqrt(static_cast<float>(problem.dim));
  const auto keys_seen_by = [&](Index query) {
    return problem.causal ? k.rows() - q.rows() + query + 1 : k.rows();
  };

  Eigen::VectorXf memory(std::min(band_queries, q.rows()) * k.rows());
  for (Index first = 0; first < q.rows(); first += band_queries) {
    const Index queries = std::min(band_queries, q.rows() - first);
    const Index keys = keys_seen_by(first + queries - 1);
    Eigen::Map<Matrix> scores(memory.data(), queries, keys);
    scores.noalias() = q.middleRows(first, queries) * k.topRows(keys).transpose();
    for (Index i = 0; i < queries; ++i) {
      auto row = scores.row(i).head(keys_seen_by(first + i)).array();
      row = ((row - row.maxCoeff()) * scale).exp();
      row *= 1 / row.sum();
      scores.row(i).tail(keys - row.size()).setZero();
    }
    out.middleRows(first, queries).noalias() = scores * v.topRows(keys);
  }
}

}  // namespace naive
