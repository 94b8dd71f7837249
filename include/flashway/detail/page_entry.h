// The functions behind PagedCache, as entry.h has those behind the calls.
#pragma once

#include <algorithm>
#include <span>

#include "flashway/detail/entry.h"
#include "flashway/detail/page_layout.h"

namespace flashway::detail {

/// Consecutive tokens of a tensor, and their slots within one page.
struct TokenRun {
  Index batch = 0;
  Index token = 0;
  std::byte* page = nullptr;
  Range in_page{};
};

/// Converts tokens between a pair of tensors and pages.
class PageCopier {
 public:
  /// Takes all the memory that it needs. A null `executor` means the default one.
  FLASHWAY_ENTRY PageCopier(const CachedKeys& layout, const Tensor& k, const Tensor& v,
                            Index tokens, Executor* executor);

  void store(std::span<const TokenRun> runs) { copy(runs, true); }
  void load(std::span<const TokenRun> runs) { copy(runs, false); }

 private:
  FLASHWAY_ENTRY void copy(std::span<const TokenRun> runs, bool into_pages);

  CachedKeys layout_;
  Tensor k_, v_;
  Executor* executor_ = nullptr;
  int jobs_ = 1;
  Index row_floats_ = 0;
  Buffer scratch_;
  float* rows_ = nullptr;
};

/// Moves stored tokens towards the start of a sequence, from the first to the last.
class TokenMover {
 public:
  /// Takes all the memory that it needs.
  TokenMover(const CachedKeys& layout, Index heads)
      : layout_(layout),
        heads_(heads),
        rows_(reinterpret_cast<float*>(scratch_.reserve(
            3 * std::max(layout.keys.width(), layout.values.width()) * Index{sizeof(float)}))) {}

  FLASHWAY_ENTRY void move(const PageList& pages, Index from, Index to);

 private:
  CachedKeys layout_;
  Index heads_;
  Buffer scratch_;
  float* rows_;
};

/// Checks the tensors that tokens are read back into.
FLASHWAY_ENTRY void validate_read(const Tensor& k, const Tensor& v);

/// As run_forward() and run_weights(), for a call that has a `cache`.
FLASHWAY_ENTRY void run_forward_on_cache(const Call& call, const ErasedMask& mask);
FLASHWAY_ENTRY void run_weights_on_cache(const Call& call, const PairTensor& result,
                                         const ErasedMask& mask);

}  // namespace flashway::detail
