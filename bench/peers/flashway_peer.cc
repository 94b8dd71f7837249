// flashway behind peer.h. Tensors are [batch, seq, heads, dim].
#include <flashway/flashway.h>

#include <memory>
#include <vector>

#include "peer.h"

namespace peer {
namespace {

namespace fw = flashway;

fw::AnyMask mask_of(const Problem& p) {
  if (p.window != 0) return fw::Window::causal(p.window);
  if (p.segment_ids != nullptr) {
    return fw::Causal{} & fw::Segments{{p.segment_ids, p.queries}, {p.segment_ids, p.keys}};
  }
  return p.causal != 0 ? fw::AnyMask(fw::Causal{}) : fw::AnyMask();
}

template <class T>
Call prepare_for(const Problem& p) {
  const auto queries = [&](void* data, fw::Index dim) {
    return fw::bshd(static_cast<T*>(data), p.batch, p.queries, p.heads, dim);
  };
  const auto keys = [&](void* data, fw::Index dim) {
    return fw::bshd(static_cast<T*>(data), p.batch, p.keys, p.kv_heads, dim);
  };
  const auto pool = std::make_shared<fw::ThreadPool>(static_cast<int>(p.threads));
  const auto workspace = std::make_shared<fw::Workspace>();
  const auto options = [=] {
    return fw::Options{.executor = pool.get(), .workspace = workspace.get()};
  };
  const fw::Inputs<T> in{queries(p.q, p.dim), keys(p.k, p.dim), keys(p.v, p.v_dim)};
  const fw::View<T> out = queries(p.out, p.v_dim);
  const fw::AnyMask mask = mask_of(p);
  if (p.backward == 0) return [=] { fw::forward(in, {out}, mask, options()); };

  std::vector<float> lse(static_cast<std::size_t>(p.batch * p.heads * p.queries));
  fw::forward(in, {out, lse}, mask, options());
  const fw::Gradients<T> d{.out = queries(p.d_out, p.v_dim),
                           .q = queries(p.d_q, p.dim),
                           .k = keys(p.d_k, p.dim),
                           .v = keys(p.d_v, p.v_dim)};
  return [=] { fw::backward(in, {out, lse}, d, mask, options()); };
}

}  // namespace

std::string version() { return std::string("on ") + fw::active_target(); }

Call prepare(const Problem& problem) {
  return problem.bf16 != 0 ? prepare_for<fw::bf16>(problem) : prepare_for<float>(problem);
}

}  // namespace peer
