// Decides how many threads a call is worth.
#pragma once

#include <algorithm>

#include "flashway/cpu/schedule/tuning.h"
#include "flashway/executor.h"

namespace flashway::detail {

struct Threads {
  Executor* executor = nullptr;  ///< Null if the calling thread works alone.
  Index workers = 1;
};

inline bool is_awake(const Executor* executor) {
  return executor != nullptr && executor->is_awake();
}

/// A null `executor` means the default one.
inline Threads threads_worth(Executor* executor, double multiply_adds) {
  const double worthwhile = multiply_adds / tuning::multiply_adds_per_worker(is_awake(executor));
  if (worthwhile < 2) return {};
  if (executor == nullptr) executor = &default_executor();
  const int threads = executor->threads();
  require(threads >= 1, "the Executor reports ", threads, " threads; expected 1 or more");
  return {executor, static_cast<Index>(std::min<double>(worthwhile, threads))};
}

}  // namespace flashway::detail
