// Views of Eigen matrices, maps, blocks and rank-4 tensors. Nothing is copied.
#pragma once

#include <Eigen/Core>
#include <array>
#include <type_traits>

#include "flashway/view.h"

#if !EIGEN_VERSION_AT_LEAST(3, 4, 0)
#error "flashway needs Eigen 3.4 or later."
#endif

namespace flashway {
namespace detail {

template <>
struct SameBits<Eigen::bfloat16> {
  using type = bf16;
};
template <>
struct SameBits<Eigen::half> {
  using type = f16;
};

template <class M>
concept EigenMatrix = requires(M& matrix) {
  matrix.data();
  matrix.rowStride();
  matrix.colStride();
};

template <class M>
concept EigenTensor = std::remove_cvref_t<M>::NumIndices == 4 && requires(M& tensor) {
  tensor.data();
  tensor.dimension(0);
};

/// A Ref to const may hold a copy of its own.
template <class M>
inline constexpr bool is_const_ref = false;
template <class M, int Alignment, class Stride>
inline constexpr bool is_const_ref<Eigen::Ref<const M, Alignment, Stride>> = true;

template <class M>
concept OwnsItsElements = std::is_base_of_v<Eigen::PlainObjectBase<M>, M> || is_const_ref<M> ||
                          (EigenTensor<M> && !requires { typename M::PointerType; });

/// A named object, or a temporary such as a block or a map, which points into another.
template <class M>
concept NotATemporaryOwner =
    std::is_lvalue_reference_v<M> || !OwnsItsElements<std::remove_cvref_t<M>>;

template <template <class> class AnyView, class Shape, class M>
auto view_of_tensor(M& tensor) {
  const auto& given = tensor.dimensions();
  const std::array<Index, 4> sizes{given[0], given[1], given[2], given[3]};
  std::array<Index, 4> steps{};
  Index step = 1;
  for (std::size_t i = 0; i < 4; ++i) {
    const std::size_t axis = int{M::Layout} == int{Eigen::RowMajor} ? 3 - i : i;
    steps[axis] = step;
    step *= sizes[axis];
  }
  return AnyView<Viewed<void, std::remove_pointer_t<decltype(tensor.data())>>>(
      tensor.data(), Shape{sizes[0], sizes[1], sizes[2], sizes[3]},
      Shape{steps[0], steps[1], steps[2], steps[3]});
}

}  // namespace detail

/// A matrix of [batch · tokens, heads · dim], in either storage order.
template <detail::EigenMatrix M>
  requires detail::NotATemporaryOwner<M>
auto view(M&& matrix, Index heads, Index batch = 1) {
  detail::require(heads >= 1 && matrix.cols() % heads == 0, "the matrix has ", matrix.cols(),
                  " columns; expected a multiple of ", heads, " heads");
  detail::require(batch >= 1 && matrix.rows() % batch == 0, "the matrix has ", matrix.rows(),
                  " rows; expected a multiple of the batch of ", batch);
  const Axes shape{batch, matrix.rows() / batch, heads, matrix.cols() / heads};
  const Index token = matrix.rowStride();
  const Index channel = matrix.colStride();
  return View<detail::Viewed<void, std::remove_pointer_t<decltype(matrix.data())>>>(
      matrix.data(), shape, {shape.seq * token, token, shape.dim * channel, channel});
}

/// An Eigen::Tensor or TensorMap indexed (batch, token, head, channel), in either layout.
template <detail::EigenTensor M>
  requires detail::NotATemporaryOwner<M>
auto view(M&& tensor) {
  return detail::view_of_tensor<View, Axes>(tensor);
}

/// A matrix of [queries, keys] as a bias or a dense mask for all batch rows and heads.
template <detail::EigenMatrix M>
  requires detail::NotATemporaryOwner<M>
auto pair_view(M&& matrix) {
  return PairView<detail::Viewed<void, std::remove_pointer_t<decltype(matrix.data())>>>(
      matrix.data(), {1, 1, matrix.rows(), matrix.cols()},
      {0, 0, matrix.rowStride(), matrix.colStride()});
}

/// An Eigen::Tensor or TensorMap indexed (batch, head, query, key), in either layout.
template <detail::EigenTensor M>
  requires detail::NotATemporaryOwner<M>
auto pair_view(M&& tensor) {
  return detail::view_of_tensor<PairView, PairAxes>(tensor);
}

}  // namespace flashway
