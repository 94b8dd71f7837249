// Runs a serialised call.
#pragma once

#include <chrono>
#include <exception>

#include "request.h"

namespace flashway::python {

using codes::Step;

/// The bits of codes::Wanted.
struct Wanted {
  Index bits = 0;

  bool has(codes::Wanted array) const { return (bits & static_cast<Index>(array)) != 0; }
};

/// `threads` may be null, for flashway's own pool.
void run_step(Step step, Wanted wanted, CallReader& reader, Executor* threads);

/// Counts one call of the kernels, and the time until the end of its scope, unless that throws.
class KernelCall {
 public:
  KernelCall() = default;
  KernelCall(const KernelCall&) = delete;
  KernelCall& operator=(const KernelCall&) = delete;
  ~KernelCall();

  static Index count();
  /// Calls that overlap in time count that time once.
  static double seconds();

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  int exceptions_ = std::uncaught_exceptions();
};

/// Lends a thread's scratch memory to one call. Allocating would add a sixth to a small call, so
/// the thread keeps that much.
struct ThreadScratch {
  static inline thread_local std::optional<Workspace> kept;

  explicit ThreadScratch(Options& options) { options.workspace = kept ? &*kept : &kept.emplace(); }
  ~ThreadScratch() {
    if (kept->bytes() > 1 << 19) kept.reset();
  }
};

/// Its results are contiguous doubles, [batch, seq, heads, dim] in either layout.
void run_reference(const Request& request, Wanted wanted, CallReader& reader);

/// An XLA_FFI_Handler, whose types only xla.cc includes.
void* xla_handler(void* frame);

}  // namespace flashway::python
