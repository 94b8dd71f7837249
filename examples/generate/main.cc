// Continues the token ids on standard input greedily, and prints an id a line as it goes.
// generate.py wraps it with a tokenizer.
#include <CLI/CLI.hpp>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <iterator>
#include <map>

#include "prompt_cache.h"

namespace {

using llama::Index;

struct Request {
  std::string folder;
  Index most_tokens = 200;
  bool past_the_end = false;
  std::string logits_path;
  std::string cache = "f32";
  std::string prompt_cache;
};

std::map<std::string, flashway::CacheType> cache_types() {
  using enum flashway::CacheType;
  return {{"f32", f32}, {"bf16", bf16}, {"f16", f16}, {"int8", int8}, {"int4", int4}};
}

void generate(const Request& request) {
  const std::vector<Index> prompt(std::istream_iterator<Index>(std::cin), {});
  llama::require(std::cin.eof() && !prompt.empty(),
                 "expected one or more token ids on standard input");
  llama::Model model(request.folder, cache_types().at(request.cache));
  std::ofstream logits_file;
  if (!request.logits_path.empty()) logits_file.open(request.logits_path, std::ios::binary);

  const auto next_after = [&](const std::vector<Index>& tokens) {
    const llama::Matrix states = model.read(tokens);
    const llama::Matrix logits =
        model.logits(states.bottomRows(request.logits_path.empty() ? 1 : states.rows()));
    if (!request.logits_path.empty()) {
      logits_file
          .write(reinterpret_cast<const char*>(logits.data()), logits.size() * Index{sizeof(float)})
          .flush();
      llama::require(logits_file.good(), "cannot write ", request.logits_path);
    }
    Index best = 0;
    logits.row(logits.rows() - 1).maxCoeff(&best);
    return best;
  };

  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  std::vector<Index> unread = prompt;
  Index reused = 0;
  if (!request.prompt_cache.empty()) {
    // The file has no logits, so the last token is always read.
    reused =
        llama::PromptCache(request.prompt_cache, model).read({prompt.begin(), prompt.end() - 1});
    unread = {prompt.back()};
  }
  Index token = next_after(unread);
  const Clock::time_point prefilled = Clock::now();
  const auto prefill_attention = std::exchange(model.attention_time, {});
  Index steps = 0;
  while (request.past_the_end || std::ranges::count(model.config.end_tokens, token) == 0) {
    std::cout << token << '\n' << std::flush;
    if (steps + 1 == request.most_tokens || std::ssize(prompt) + steps == model.config.longest)
      break;
    token = next_after({token});
    ++steps;
  }
  const auto rate = [](Index tokens, std::chrono::duration<double> time) {
    return static_cast<double>(tokens) / time.count();
  };
  const auto decoding = Clock::now() - prefilled;
  std::fprintf(stderr,
               "prefill: %zu tokens, %lld of them saved, %.1f a second, %.0f%% in attention; "
               "decode: %lld tokens, %.1f a second, %.0f%% in attention; %s cache on %s\n",
               prompt.size(), static_cast<long long>(reused),
               rate(std::ssize(prompt), prefilled - start),
               100 * (prefill_attention / (prefilled - start)), static_cast<long long>(steps),
               rate(steps, decoding), 100 * (model.attention_time / decoding),
               request.cache.c_str(), flashway::active_target());
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Continues the token ids on standard input with a Llama-family model.");
  Request request;
  app.add_option("folder", request.folder, "Holds config.json and .safetensors files")->required();
  app.add_option("--tokens", request.most_tokens, "The most tokens to generate")
      ->check(CLI::PositiveNumber);
  app.add_option("--cache", request.cache, "How keys and values are stored")
      ->check(CLI::IsMember(cache_types()));
  app.add_flag("--past-the-end", request.past_the_end, "Do not stop at an end-of-text token");
  app.add_option("--logits", request.logits_path,
                 "Write every position's logits here, as raw floats");
  app.add_option("--prompt-cache", request.prompt_cache, "Keep the prompt here, and reuse it")
      ->excludes("--logits");
  CLI11_PARSE(app, argc, argv);
  generate(request);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
