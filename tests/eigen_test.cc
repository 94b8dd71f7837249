// Views of Eigen objects and of other people's buffers.
#include "flashway/eigen.h"

#include <unsupported/Eigen/CXX11/Tensor>

#include "support/dense.h"

namespace flashway::test {
namespace {

template <class M>
concept ViewsAsMatrix = requires { view(std::declval<M>(), 1); };
template <class M>
concept ViewsAsTensor = requires { view(std::declval<M>()); };

using Tensor = Eigen::Tensor<float, 4>;
static_assert(ViewsAsMatrix<Eigen::MatrixXf&> && ViewsAsMatrix<Eigen::Map<Eigen::MatrixXf>>);
static_assert(!ViewsAsMatrix<Eigen::MatrixXf> && !ViewsAsMatrix<const Eigen::ArrayXXf>);
static_assert(!ViewsAsMatrix<decltype(Eigen::MatrixXf() * 2)> &&
              !ViewsAsMatrix<Eigen::Ref<const Eigen::MatrixXf>>);
static_assert(ViewsAsTensor<Tensor&> && ViewsAsTensor<Eigen::TensorMap<Tensor>> &&
              !ViewsAsTensor<Tensor>);

TEST(Eigen, MatricesBlocksAndMapsAreViewedInPlace) {
  const auto expect_in_place = [](auto&& matrix) {
    const auto tensor = view(matrix, 3, 2);
    EXPECT_EQ(tensor.shape(), (Axes{2, matrix.rows() / 2, 3, matrix.cols() / 3}));
    EXPECT_EQ(tensor.address(1, 1, 2, 1),
              &matrix.coeffRef(matrix.rows() / 2 + 1, 2 * matrix.cols() / 3 + 1));
    EXPECT_EQ(pair_view(matrix).address(5, 5, 1, 2), &matrix.coeffRef(1, 2));
  };
  Eigen::MatrixXf by_columns(12, 18);
  Eigen::Matrix<float, 12, 18, Eigen::RowMajor> by_rows;
  expect_in_place(by_columns);
  expect_in_place(by_rows);
  expect_in_place(by_columns.block(1, 2, 6, 9));
  expect_in_place(by_rows.middleCols(6, 6));
  expect_in_place(by_rows.transpose());
  expect_in_place(Eigen::Map<Eigen::MatrixXf, 0, Eigen::Stride<20, 2>>(by_rows.data(), 4, 6));
  EXPECT_THAT([&] { view(by_rows, 4); }, is_refused("18 columns"));
  EXPECT_THAT([&] { view(by_rows, 3, 5); }, is_refused("12 rows"));
}

TEST(Eigen, TensorsAreViewedInPlace) {
  Tensor by_columns(2, 3, 4, 5);
  Eigen::TensorMap<Eigen::Tensor<float, 4, Eigen::RowMajor>> by_rows(by_columns.data(), 2, 3, 4, 5);
  EXPECT_EQ(view(by_columns).shape(), (Axes{2, 3, 4, 5}));
  EXPECT_EQ(view(by_columns).address(1, 2, 1, 3), &by_columns(1, 2, 1, 3));
  EXPECT_EQ(view(by_rows).address(1, 2, 1, 3), &by_rows(1, 2, 1, 3));
  EXPECT_EQ(pair_view(by_rows).address(1, 2, 1, 3), &by_rows(1, 2, 1, 3));
}

template <class Scalar, class T>
void expect_same_as_native() {
  Dense<T> native({.queries = 20, .keys = 20, .heads = 2, .kv_heads = 2, .dim = 8, .v_dim = 8});
  native.in.k = native.in.v = native.in.q;
  forward(native.in, native.result);
  Eigen::Matrix<Scalar, 20, 16> x;  // Column-major, so the channels are strided.
  Eigen::Matrix<Scalar, 20, 16> y;
  for (Index i = 0; i < 320; ++i)
    x(i / 16, i % 16) = Scalar(detail::load_float(native.q.data() + i));
  forward<T>({view(x, 2), view(x, 2), view(x, 2)}, {view(y, 2)});
  for (Index i = 0; i < 320; ++i)
    EXPECT_EQ(static_cast<float>(y(i / 16, i % 16)), detail::load_float(native.out.data() + i));
}

TEST(Eigen, SixteenBitScalarsNeedNoCast) {
  expect_same_as_native<Eigen::bfloat16, bf16>();
  expect_same_as_native<Eigen::half, f16>();
}

TEST(Views, SlicesOfFusedBuffersWork) {
  Dense p({.batch = 2, .dim = 16, .v_dim = 16});
  const std::vector<float> fused = normals(Index{2} * 70 * 8 * 16, 1);
  std::vector<float> d_fused = poisoned(std::ssize(fused));
  const auto qkv = bshd(fused.data(), 2, 70, 8, 16);
  const auto d_qkv = bshd(d_fused.data(), 2, 70, 8, 16);
  p.in = {qkv.slice_heads(0, 4), qkv.slice_heads(4, 2), qkv.slice_heads(6, 2)};
  p.d = {.out = p.d.out,
         .q = d_qkv.slice_heads(0, 4),
         .k = d_qkv.slice_heads(4, 2),
         .v = d_qkv.slice_heads(6, 2)};
  EXPECT_TRUE(p.is_right(Causal{}));
  EXPECT_EQ(qkv.slice_batch(1, 1).slice_seq(2, 3).slice_dim(4, 5).data(), qkv.address(1, 2, 0, 4));
}

}  // namespace
}  // namespace flashway::test
