// Trains the transformer on text files, and prints a sample: train FILE...
#include <algorithm>
#include <cstdio>
#include <span>

#include "transformer.h"

namespace {

void learn(train::Transformer<>& model, const train::Corpus& corpus, std::mt19937& generator) {
  constexpr int steps = 400, report_every = 40;
  float losses = 0;
  for (int step = 1; step <= steps; ++step) {
    const auto warming = static_cast<float>(step) / 20;
    const auto cooling = static_cast<float>(steps + 1 - step) / (0.5f * steps);
    const float loss =
        model.learn(corpus.draw(3, 192, generator), 5e-3f * std::min({warming, 1.0f, cooling}));
    losses += loss;
    if (step > 1 && step % report_every != 0) continue;
    const float mean = step == 1 ? loss : std::exchange(losses, 0.0f) / report_every;
    std::printf("step %3d/%d  loss %.3f  %s\n", step, steps, mean,
                std::string(static_cast<std::size_t>(8 * mean), '#').c_str());
    std::fflush(stdout);
  }
}

std::string sample(train::Transformer<>& model, std::mt19937& generator) {
  train::Batch paragraph{.bytes = {train::separator}, .segments = {0}};
  std::string text;
  while (text.size() < 160) {
    // Squaring the probabilities is a temperature of 1/2.
    const Eigen::RowVectorXf odds = model.predict(paragraph).bottomRows<1>().array().square();
    const int byte = std::discrete_distribution<int>(odds.begin(), odds.end())(generator);
    text += static_cast<char>(byte);
    paragraph.bytes.push_back(byte);
    paragraph.segments.push_back(paragraph.segments.back() + (byte == train::separator ? 1 : 0));
  }
  return text;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("usage: train FILE...");
  train::Corpus corpus;
  for (const char* path : std::span(argv + 1, argv + argc)) corpus.read(path);
  std::printf("training a byte-level transformer on %zu paragraphs\n", corpus.paragraphs());

  std::mt19937 generator(1);
  train::Transformer model(generator);
  learn(model, corpus, generator);
  std::printf("\nsample: %s\n", sample(model, generator).c_str());
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
