// The training example, with flashway and with the reference in its place.
#include "../examples/train/transformer.h"
#include "flashway/reference.h"
#include "support/dense.h"

namespace flashway::test {
namespace {

using train::Matrix;

class ReferenceAttention {
 public:
  explicit ReferenceAttention(const LayerConfig& config) : config_(config) {}

  const Matrix& forward(const Matrix& q, const Matrix& k, const Matrix& v, const LayerStep& step) {
    inputs_ = d_ = {q, k, v, {}, {}};
    step_ = step;
    out_ = q;
    lse_.resize(detail::to_size(q.rows() * config_.heads));
    reference::forward(in(), {queries(out_), lse_}, step_.mask, config_.options);
    return out_;
  }

  const auto& backward(const Matrix& d_out) {
    reference::backward(
        in(), {queries(out_), lse_},
        {.out = queries(d_out), .q = queries(d_.q), .k = keys(d_.k), .v = keys(d_.v)}, step_.mask,
        config_.options);
    return d_;
  }

 private:
  View<const float> queries(const Matrix& matrix) const {
    return view(matrix, config_.heads, step_.batch);
  }
  View<float> queries(Matrix& matrix) const { return view(matrix, config_.heads, step_.batch); }
  View<float> keys(Matrix& matrix) const { return view(matrix, config_.kv_heads, step_.batch); }
  Inputs<float> in() { return {queries(inputs_.q), keys(inputs_.k), keys(inputs_.v)}; }

  LayerConfig config_;
  LayerStep step_;
  DotProductAttention<float>::InputGradients inputs_, d_;
  Matrix out_;
  std::vector<float> lse_;
};

template <class Attention>
std::vector<float> first_losses() {
  train::Corpus corpus;
  corpus.read(FLASHWAY_SOURCE_DIR "/LICENSE");
  std::mt19937 generator(1);
  train::Transformer<Attention> model(generator);
  std::vector<float> losses(8);
  for (float& loss : losses) loss = model.learn(corpus.draw(2, 150, generator), 2e-3f);
  return losses;
}

TEST(Training, FlashwayAndTheReferenceGiveTheSameFallingLosses) {
  const std::vector<float> losses = first_losses<DotProductAttention<float>>();
  EXPECT_THAT(losses,
              testing::Pointwise(testing::FloatNear(1e-3f), first_losses<ReferenceAttention>()));
  EXPECT_LT(losses.back(), losses.front() - 1);
}

TEST(Training, ParagraphsSurviveWindowsLineEnds) {
  const std::string path = testing::TempDir() + "flashway_paragraphs.txt";
  std::ofstream(path) << "\r\na  b\r\nc\r\n \r\n\r\na b c";
  train::Corpus corpus;
  corpus.read(path);
  std::filesystem::remove(path);
  std::mt19937 generator(1);
  const train::Batch batch = corpus.draw(1, 8, generator);
  EXPECT_EQ(corpus.paragraphs(), 2U);
  EXPECT_EQ(std::string(batch.next_bytes.begin(), batch.next_bytes.end()), "a b c\na ");
  EXPECT_THAT(batch.segments, testing::ElementsAre(0, 0, 0, 0, 0, 0, 1, 1));
  EXPECT_THROW(corpus.read(path), std::runtime_error);
}

}  // namespace
}  // namespace flashway::test
