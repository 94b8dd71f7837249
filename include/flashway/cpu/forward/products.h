// The four ways to do forward's two products. Each has the same members, which the one loop calls.
#pragma once

#include "flashway/cpu/forward/byte_products.h"
#include "flashway/cpu/forward/decode_products.h"
#include "flashway/cpu/forward/page_products.h"
#include "flashway/cpu/forward/panel_products.h"

namespace flashway::detail {

class ForwardProducts {
 public:
  ForwardProducts(const Plan& plan, Arena& arena, const KeyReader& k, const KeyReader& v,
                  Lookahead& lookahead)
      : plan_(plan),
        panels_(plan, arena, k, v, lookahead),
        bytes_(plan, arena, k, v, lookahead),
        decode_(plan, arena, k, v, lookahead),
        pages_(plan, arena) {}

  /// Calls use(products) with those that suit the task.
  template <class Use>
  void choose(const Task& task, const Use& use) {
    if (plan_.reads_pages_in_place(task)) return use(pages_);
    if (task.tiling.decode) return use(decode_);
    plan_.bytes != nullptr ? use(bytes_) : use(panels_);
  }

 private:
  const Plan& plan_;
  PanelProducts panels_;
  ByteProducts bytes_;
  DecodeProducts decode_;
  PageProducts pages_;
};

}  // namespace flashway::detail
