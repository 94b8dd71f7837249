// one_call WORK QUERIES KEYS HEADS KV_HEADS DIM RUNS: one call of the library, on one thread.
#include <flashway/attention.h>
#include <flashway/executor.h>
#include <flashway/workspace.h>

#include <random>
#include <string>
#include <vector>

#include "markers.h"

namespace fw = flashway;

namespace {

/// Aligned as a framework's tensors are. The values matter only in that they are finite.
template <class T>
fw::View<T> tokens(fw::Index count, fw::Index heads, fw::Index dim) {
  static std::vector<fw::detail::Buffer> buffers;
  const fw::Index items = count * heads * dim / fw::detail::numbers_in<T>;
  auto* const data =
      reinterpret_cast<T*>(buffers.emplace_back().reserve(items * fw::Index{sizeof(T)}));
  std::minstd_rand random(static_cast<unsigned>(buffers.size()));
  for (T& item : std::span(data, fw::detail::to_size(items))) {
    const float number = static_cast<float>(random() % 2001) / 1000 - 1;
    if constexpr (fw::BlockFormat<T>) {
      std::memset(static_cast<void*>(&item), static_cast<int>(random() % 256), sizeof item);
      fw::detail::store_float(number / 64, &item.scale);
    } else {
      fw::detail::store_float(number, &item);
    }
  }
  return fw::bshd(data, 1, count, heads, dim);
}

struct Shape {
  fw::Index queries, keys, heads, kv_heads, dim;
};

template <class T, class KV = T>
void run(const Shape& shape, fw::Precision precision, bool backward, int runs) {
  const auto rows = [&] { return tokens<T>(shape.queries, shape.heads, shape.dim); };
  const auto keys = [&] { return tokens<KV>(shape.keys, shape.kv_heads, shape.dim); };
  std::vector<float> lse(fw::detail::to_size(shape.queries * shape.heads));
  const fw::Inputs<T, KV> in{rows(), keys(), keys()};
  const fw::Outputs<T> result{rows(), lse};
  fw::ThreadPool one_thread(1);
  fw::Workspace workspace;
  const fw::Options options{
      .precision = precision, .executor = &one_thread, .workspace = &workspace};
  const auto forward = [&] { fw::forward(in, result, fw::Full{}, options); };
  if (!backward) return trace(runs, forward);
  if constexpr (std::same_as<T, KV>) {
    forward();
    const fw::Gradients<T> d{.out = rows(), .q = rows(), .k = keys(), .v = keys()};
    trace(runs, [&] { fw::backward(in, result, d, fw::Full{}, options); });
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 8) return 2;
  const auto number = [&](int place) { return std::stoi(argv[place]); };
  const Shape shape{number(2), number(3), number(4), number(5), number(6)};
  const std::string work = argv[1];
  const bool backward = work.ends_with("backward");
  const int runs = number(7);
  const auto precision = work.starts_with("int8")  ? fw::Precision::int8
                         : work.ends_with("int16") ? fw::Precision::int16
                                                   : fw::Precision::tensor;
  if (work.starts_with("bf16") || work.starts_with("int8")) {
    run<fw::bf16>(shape, precision, backward, runs);
  } else if (work.starts_with("f16")) {
    run<float, fw::f16>(shape, precision, backward, runs);
  } else if (work.starts_with("q8_0")) {
    run<float, fw::q8_0>(shape, precision, backward, runs);
  } else if (work.starts_with("q4_0")) {
    run<float, fw::q4_0>(shape, precision, backward, runs);
  } else {
    run<float>(shape, precision, backward, runs);
  }
  return 0;
}
