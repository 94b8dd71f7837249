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

class TrainingText : public testing::Test {
 protected:
  ~TrainingText() override { std::filesystem::remove(path); }

  train::Corpus corpus_of(const std::string& bytes) const {
    std::ofstream(path, std::ios::binary) << bytes;
    train::Corpus corpus;
    corpus.read(path);
    return corpus;
  }

  std::string path = testing::TempDir() + "flashway_text_" + std::to_string(getpid());
};

TEST_F(TrainingText, ParagraphsSurviveAnyLineEndsAndAByteOrderMark) {
  for (const char* text : {"\na  b\nc\n \n\na b c", "\r\na  b\r\nc\r\n \r\n\r\na b c",
                           "\ra  b\rc\r \r\ra b c", "\uFEFFa b\r\nc\r\ra\nb c\n"}) {
    const train::Corpus corpus = corpus_of(text);
    std::mt19937 generator(1);
    const train::Batch batch = corpus.draw(1, 64, generator);
    EXPECT_EQ(corpus.paragraphs(), 2U);
    EXPECT_THAT(std::string(batch.next_bytes.begin(), batch.next_bytes.end()),
                testing::MatchesRegex("(a b c\n)+a b "));
    EXPECT_THAT(std::vector(batch.segments.begin(), batch.segments.begin() + 8),
                testing::ElementsAre(0, 0, 0, 0, 0, 0, 1, 1));
  }
}

TEST_F(TrainingText, WideEncodingsAndMissingFilesAreNamed) {
  // With a mark and without, and a Chinese character that has no zero byte.
  for (const std::string& text :
       {std::string("\xFF\xFE!\0", 4), std::string("\0a\0b", 4), std::string("\xFE\xFF\x4E\x2D")}) {
    EXPECT_THAT([&] { corpus_of(text); },
                testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("is UTF-16")));
  }
  EXPECT_THAT(
      [] { train::Corpus().read("absent.txt"); },
      testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("cannot read absent.txt")));
}

}  // namespace
}  // namespace flashway::test
