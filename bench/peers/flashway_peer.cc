// flashway behind peer.h. Tensors are [batch, seq, heads, dim].
#include <flashway/flashway.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string_view>
#include <vector>

#include "peer.h"

namespace peer {
namespace {

namespace fw = flashway;

constexpr std::array precisions{fw::Precision::tensor, fw::Precision::int16, fw::Precision::bf16,
                                fw::Precision::int8};

// The patterns' sizes are those of cases.py.

bool near(fw::Index query, fw::Index key) {
  return std::abs(std::clamp<fw::Index>(query, 3, 60) - key) <= 3;
}

fw::AnyMask mask_of(const Problem& p) {
  const std::string_view pattern = p.pattern;
  if (p.lists != nullptr) {
    const fw::Index rows = pattern == "lists" ? 1 : 64;
    return fw::BlockSparse(fw::bhqk(p.lists, 1, 1, p.queries / rows, p.keys / 64 / 8), {rows, 64});
  }
  if (pattern == "grid") return fw::Neighborhood{.grid = {64, 64}, .window = {7, 7}};
  if (pattern == "stored") {
    const fw::Predicate rule([](fw::Index, fw::Index, fw::Index query, fw::Index key) {
      return near(query / 64, key / 64) && near(query % 64, key % 64);
    });
    return fw::stored(rule, {1, 1, p.queries, p.keys});
  }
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
  std::shared_ptr<fw::ScoreFunction> score;
  if (std::string_view(p.pattern) == "score") {
    score = std::make_shared<fw::ScoreFunction>(
        [](float x, fw::Index, fw::Index, fw::Index query, fw::Index key) {
          return 0.9f * x + 0.001f * static_cast<float>(key - query);
        });
  }
  const auto options = [=] {
    return fw::Options{.precision = precisions.at(static_cast<std::size_t>(p.precision)),
                       .executor = pool.get(),
                       .workspace = workspace.get(),
                       .score = score.get()};
  };
  fw::Inputs<T> in{queries(p.q, p.dim), keys(p.k, p.dim), keys(p.v, p.v_dim)};
  if (p.table != nullptr) in.bias = fw::Bias::relative(fw::bhqk(p.table, 1, p.heads, 1, 257), 128);
  const fw::View<T> out = queries(p.out, p.v_dim);
  const fw::AnyMask mask = mask_of(p);
  if (p.backward == 0 && p.weights == nullptr)
    return [=] { fw::forward(in, {out}, mask, options()); };

  std::vector<float> lse(static_cast<std::size_t>(p.batch * p.heads * p.queries));
  fw::forward(in, {out, lse}, mask, options());
  if (p.weights != nullptr) {
    const auto by_key = fw::bhqk(p.weights, p.batch, p.heads, 1, p.keys);
    return [=] { fw::weights(in, lse, by_key, mask, options()); };
  }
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
