// PyTorch's threads, through two functions of its stable C interface, whose addresses Python finds.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>

#include "array.h"

namespace flashway::python {

class TorchThreads final : public Executor {
 public:
  using Body = void (*)(std::int64_t begin, std::int64_t end, void* context);
  using ParallelFor = std::int32_t (*)(std::int64_t begin, std::int64_t end, std::int64_t grain,
                                       Body, void* context);
  using Count = std::int32_t (*)(std::uint32_t* threads);

  /// Null where they cannot be used, which leaves the calling thread.
  ParallelFor parallel_for = nullptr;
  Count count_threads = nullptr;

  int threads() const override {
    std::uint32_t count = 1;
    if (count_threads != nullptr) succeed(count_threads(&count));
    return static_cast<int>(count);
  }

  void run(int count, const std::function<void(int)>& job) override {
    using Job = std::function<void(int)>;
    const Body body = [](std::int64_t begin, std::int64_t end, void* context) {
      for (; begin < end; ++begin) (*static_cast<Job*>(context))(static_cast<int>(begin));
    };
    if (parallel_for == nullptr) return body(0, count, const_cast<Job*>(&job));
    succeed(parallel_for(0, count, 1, body, const_cast<Job*>(&job)));
  }

 private:
  static void succeed(std::int32_t status) {
    if (status != 0) throw std::runtime_error("flashway: PyTorch's thread pool failed");
  }
};

inline TorchThreads torch_threads;

/// Null stands for flashway's own pool.
inline Executor* threads_for(const Array& array) {
  return array.is_tensor ? &torch_threads : nullptr;
}

}  // namespace flashway::python
