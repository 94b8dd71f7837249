// Defines what detail/page_entry.h declares.
#pragma once

#include <atomic>

#include "flashway/cpu/definitions.h"
#include "flashway/cpu/kv/page_tokens-inl.h"
#include "flashway/cpu/matmul/paged-inl.h"
#include "flashway/detail/page_entry.h"

namespace flashway::detail {

FLASHWAY_ENTRY void validate_read(const Tensor& k, const Tensor& v) {
  check_output("k", k, {1, k.shape.seq, k.shape.heads, k.shape.dim});
  check_output("v", v, v.shape);
  check_apart({{"k", k}, {"v", v}}, {});
}

inline ForwardChoices matmuls_on_cache(const Call& call) {
  return on_best_target([&](auto target) {
    const Wideners widen{.cached_token = token_kernels_of(target).load};
    return ForwardChoices{choose_on_cache(target, call, false), choose_on_cache(target, call, true),
                          choose_forward<Reach::floats>(target, call, Stage::pages), widen, widen};
  });
}

FLASHWAY_ENTRY void run_forward_on_cache(const Call& call, const ErasedMask& mask) {
  forward_pass(call, mask, matmuls_on_cache(call));
}

FLASHWAY_ENTRY void run_weights_on_cache(const Call& call, const PairTensor& result,
                                         const ErasedMask& mask) {
  weights_pass(call, result, mask, matmuls_on_cache(call));
}

FLASHWAY_ENTRY void TokenMover::move(const PageList& pages, Index from, Index to) {
  const FloatMode mode;
  const TokenKernels tokens = on_best_target([](auto target) { return token_kernels_of(target); });
  for (const SlabLayout& side : {layout_.keys, layout_.values}) {
    for (Index head = 0; head < heads_; ++head) {
      tokens.move({side, side.slab(pages.of_token(from), head), from % page_tokens},
                  {side, side.slab(pages.of_token(to), head), to % page_tokens}, rows_);
    }
  }
}

FLASHWAY_ENTRY PageCopier::PageCopier(const CachedKeys& layout, const Tensor& k, const Tensor& v,
                                      Index tokens, Executor* executor)
    : layout_(layout),
      k_(k),
      v_(v),
      row_floats_(3 * std::max(layout.keys.width(), layout.values.width())) {
  const Index worthwhile =
      tokens * k.shape.heads * (k.shape.dim + v.shape.dim) / tuning::stored_numbers_per_worker;
  if (worthwhile >= 2) {
    executor_ = executor != nullptr ? executor : &default_executor();
    require(executor_->threads() >= 1, "the Executor reports ", executor_->threads(),
            " threads; expected 1 or more");
    jobs_ = static_cast<int>(std::min<Index>(worthwhile, executor_->threads()));
  }
  rows_ = reinterpret_cast<float*>(scratch_.reserve(jobs_ * row_floats_ * Index{sizeof(float)}));
}

FLASHWAY_ENTRY void PageCopier::copy(std::span<const TokenRun> runs, bool into_pages) {
  const Kernels& simd = select_kernels();
  const TokenKernels tokens = on_best_target([](auto target) { return token_kernels_of(target); });
  const auto copy_slab = [&](const TokenRun& run, Index head, const Tensor& tensor,
                             const SlabLayout& layout, float* row) {
    std::byte* const slab = layout.slab(run.page, head);
    for (Index slot = run.in_page.begin; slot < run.in_page.end; ++slot) {
      std::byte* const start =
          tensor.address(run.batch, run.token + slot - run.in_page.begin, head);
      const Rows rows{&start, 1, layout.dim, tensor.strides.dim};
      if (into_pages) {
        std::fill(row + layout.dim, row + layout.width(), 0.0f);
        simd.of(tensor.type).read(rows, {row, 0});
        tokens.store({layout, slab, slot}, row);
      } else {
        const float one = 1;
        tokens.load({layout, slab, slot}, row);
        simd.of(tensor.type).write({row, 0}, &one, 0, rows);
      }
    }
  };

  // No two of these pairs of a run and a head share a slab.
  const Index heads = k_.shape.heads;
  std::atomic<Index> next = 0;
  const auto job = [&](int number) noexcept {
    const FloatMode mode;
    for (Index pair = next++; pair < std::ssize(runs) * heads; pair = next++) {
      const TokenRun& run = runs[to_size(pair / heads)];
      copy_slab(run, pair % heads, k_, layout_.keys, rows_ + number * row_floats_);
      copy_slab(run, pair % heads, v_, layout_.values, rows_ + number * row_floats_);
    }
  };
  jobs_ == 1 ? job(0) : executor_->run(jobs_, std::cref(job));
}

}  // namespace flashway::detail
