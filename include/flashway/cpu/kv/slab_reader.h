// Copies the slabs of a PagedCache into the operands of the panel matmuls.
#pragma once

#include <algorithm>

#include "flashway/cpu/schedule/plan.h"
#include "flashway/cpu/simd/page_kernels.h"

namespace flashway::detail {

using LoadToken = decltype(TokenKernels::load);

class SlabReader {
 public:
  /// `layout` is null for a call without such a cache, and nothing else may then be called.
  SlabReader(const Plan& plan, Arena& arena, const SlabLayout* layout, LoadToken load_token)
      : plan_(plan), layout_(layout), load_token_(load_token) {
    if (layout == nullptr || !plan.any_panels) return;
    starts_ = arena.take<std::byte*>(plan.key_block);
    if (layout->of_keys) by_token_ = arena.panels(1, layout->dim)[0];
    if (plan.gatherings != nullptr) loaded_ = arena.matrix(plan.key_block + 2, layout->width());
  }

  /// A row of floats for each of some gathered keys, valid until the next call.
  Rows load(const Task& task, const Tokens& keys) const {
    for (Index i = 0; i < keys.count; ++i) {
      const Index key = task.key_index(keys.index + i);
      // This overwrites the next two rows too.
      load_token_({*layout_, slab_of(task, {.index = key}), key % page_tokens}, loaded_.row(i));
      starts_[i] = reinterpret_cast<std::byte*>(loaded_.row(i));
    }
    return {starts_, keys.count, layout_->dim, 1};
  }

  /// The first keys of a page, whose words must be the matmul's cells, or f16 for float cells.
  Operand copy(const Task& task, const Tokens& keys, const Operand& to) const {
    const ElementType word = layout_->type == CacheType::f16 ? ElementType::f16 : ElementType::f32;
    std::byte* const slab = slab_of(task, keys);
    const auto copy_words = [&](Index first, Index rows, Index width, Matrix target) {
      for (Index row = 0; row < rows; ++row)
        starts_[row] = slab + (first + row) * width * size_of(word);
      plan_.simd.of(word).read({starts_, rows, width, 1}, target.from(first));
    };
    if (layout_->of_keys) {
      const Index cells = plan_.matmul.cells(layout_->dim);
      for (Index cell = 0; cell < cells; cell += keys.count)
        copy_words(cell, std::min(keys.count, cells - cell), page_tokens, by_token_);
      plan_.simd.transpose(by_token_, cells, keys.count, to.by_channels);
      return to;
    }
    copy_words(0, plan_.matmul.cells(keys.count), layout_->width(), to.by_rows);
    // The other half of the last pair may be what a roll-back left, which a weight of 0 does not
    // hide.
    for (Index c = 0; keys.count % layout_->per_word() != 0 && c < layout_->width(); ++c) {
      store_float(0, reinterpret_cast<bf16*>(to.by_rows.row(keys.count / 2) + c) + 1);
    }
    return to;
  }

  void prefetch(const Task& task, const Tokens& keys, PrefetchQueue& queue) const {
    if (keys.count > 0 && task.gathered == nullptr)
      queue.add(slab_of(task, keys), layout_->word_bytes());
  }

 private:
  std::byte* slab_of(const Task& task, const Tokens& keys) const {
    const PageList& pages = plan_.call.cache->sequences[task.sequence.number];
    return layout_->slab(pages.of_token(keys.index), task.kv_heads(plan_.call).begin);
  }

  const Plan& plan_;
  const SlabLayout* layout_;
  LoadToken load_token_;
  std::byte** starts_ = nullptr;
  Matrix by_token_{};  ///< A slab of keys, before it is transposed.
  Matrix loaded_{};
};

}  // namespace flashway::detail
