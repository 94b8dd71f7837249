// Fills the inputs of one of ggml's graphs.
#pragma once

#include <ggml.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

/// A run of random blocks repeats, which is far quicker than quantising them all.
inline void fill_at_random(ggml_tensor* tensor) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<float> numbers(std::size_t{32} * 509);
  std::ranges::generate(numbers, [&] { return normal(random); });
  std::vector<char> run(numbers.size() * sizeof(float));
  run.resize(ggml_quantize_chunk(tensor->type, numbers.data(), run.data(), 0, 509, 32, nullptr));
  for (std::size_t at = 0; at < ggml_nbytes(tensor); at += run.size()) {
    std::memcpy(static_cast<char*>(tensor->data) + at, run.data(),
                std::min(run.size(), ggml_nbytes(tensor) - at));
  }
}

template <class Fill>
void fill_inputs(ggml_context* context, const Fill& fill) {
  for (ggml_tensor* t = ggml_get_first_tensor(context); t != nullptr;
       t = ggml_get_next_tensor(context, t)) {
    if (t->op == GGML_OP_NONE) fill(t);
  }
}
