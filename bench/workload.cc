#include "workload.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace flashway::bench {
namespace {

using detail::to_size;

constexpr Index window_keys = 1024;

/// Drawing every value would take longer than most benchmarks, so a long random run repeats.
template <class T>
std::vector<T> normal_values(Index count) {
  static std::mt19937 generator(1);
  std::normal_distribution<float> normal;
  std::vector<T> values(to_size(count));
  constexpr std::size_t period = 100003;
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = i < period ? hwy::ConvertScalarTo<T>(normal(generator)) : values[i - period];
  }
  return values;
}

template <class T>
class TypedWorkload final : public Workload {
 public:
  explicit TypedWorkload(const Shape& given) : Workload(given) {
    const Shape& s = shape;
    const Index pages = s.page_size > 0 ? s.batch * detail::ceil_div(s.keys, s.page_size) : 0;
    const Index rows = pages > 0 ? pages : s.batch;
    const Index slots = pages > 0 ? s.page_size : s.keys;
    in_.k = tensor({rows, slots, s.kv_heads, s.dim});
    in_.v = s.latent ? in_.k.slice_dim(0, s.v_dim) : tensor({rows, slots, s.kv_heads, s.v_dim});
    in_.q = tensor({s.batch, s.queries, s.heads, s.dim});
    table_.resize(to_size(pages));
    std::iota(table_.begin(), table_.end(), 0);
    if (s.shuffled) std::shuffle(table_.begin(), table_.end(), std::mt19937(1));
    if (pages > 0) in_.pages = {table_, pages / s.batch};
    lse_.resize(to_size(s.batch * s.heads * s.queries));
    result_ = {tensor({s.batch, s.queries, s.heads, s.v_dim}), lse_};
  }

  void run(Pass pass) override {
    in_.bias = bias;
    in_.sinks = sinks;
    in_.lengths = lengths;
    if (pass == Pass::forward)
      return forward(in_, returns_lse ? result_ : Outputs<T>{result_.out}, mask, options, blocks);
    if (pass == Pass::key_weights) {
      if (key_weights_.empty()) run(Pass::forward);
      key_weights_.resize(to_size(shape.batch * shape.heads * shape.keys));
      return weights(in_, lse_, bhqk(key_weights_.data(), shape.batch, shape.heads, 1, shape.keys),
                     mask, options, blocks);
    }
    if (d_.out.data() == nullptr) {
      run(Pass::forward);
      d_ = {.out = tensor(result_.out.shape()),
            .q = tensor(in_.q.shape()),
            .k = tensor(in_.k.shape()),
            .v = tensor(in_.v.shape())};
    }
    d_.bias = d_bias;
    backward(in_, result_, d_, mask, options, blocks);
  }

  Tuning tune(const TuneOptions& tuning) override {
    return flashway::tune(in_, mask, options, tuning);
  }

  std::vector<std::span<const std::byte>> cache() const override {
    std::vector parts{std::as_bytes(tensors_[0])};
    if (!shape.latent) parts.push_back(std::as_bytes(tensors_[1]));
    return parts;
  }

 private:
  View<T> tensor(const Axes& a) {
    const Index count =
        detail::checked_product({a.batch, a.seq, a.heads, a.dim}, "a tensor's size");
    std::vector<T>& memory = memory_.emplace_back(normal_values<T>(count + 2 * detail::cache_line));
    const auto past_a_line =
        static_cast<Index>(reinterpret_cast<std::uintptr_t>(memory.data()) % detail::cache_line);
    T* const data =
        memory.data() + (detail::cache_line - past_a_line + shape.misalignment) / Index{sizeof(T)};
    tensors_.emplace_back(data, to_size(count));
    return shape.head_major ? bhsd(data, a.batch, a.heads, a.seq, a.dim)
                            : bshd(data, a.batch, a.seq, a.heads, a.dim);
  }

  std::vector<std::vector<T>> memory_;
  std::vector<std::span<T>> tensors_;
  std::vector<std::int32_t> table_;
  std::vector<float> lse_, key_weights_;
  Inputs<T> in_;
  Outputs<T> result_;
  Gradients<T> d_;
};

}  // namespace

std::string name_of(Type type) {
  return std::array{"f32", "bf16", "f16"}[static_cast<std::size_t>(type)];
}
std::string name_of(Pass pass) {
  return std::array{"forward", "backward", "key_weights"}[static_cast<std::size_t>(pass)];
}

std::vector<float> normal_floats(Index count) { return normal_values<float>(count); }

const std::vector<Shape>& dense_suite() {
  static const std::vector<Shape> shapes{
      {"bert", 8, 12, 12, 512, 64},
      {"llama-1b", 1, 32, 8, 2048, 64, Masking::causal},
      {"long", 1, 8, 2, 4096, 128, Masking::causal},
      {"full", 1, 8, 8, 2048, 128},
      {"deepseek", 1, 8, 8, 2048, 192, Masking::causal, 128},
      {"gemma", 1, 8, 1, 2048, 256, Masking::causal},
  };
  return shapes;
}

Shape suite_shape(const std::string& name) {
  std::vector<Shape> all = dense_suite();
  all.push_back({"packed", 1, 8, 2, 8192, 64, Masking::packed});
  all.push_back({"window", 1, 8, 2, 8192, 64, Masking::window});
  all.push_back({"decode", 1, 32, 8, 16384, 128, Masking::none, 0, 1});
  const auto found = std::ranges::find(all, name, &Shape::name);
  detail::require(found != all.end(), "the suite has no shape called ", name);
  return *found;
}

std::shared_ptr<Workload> Workload::make(Shape shape, Type type) {
  if (shape.v_dim == 0) shape.v_dim = shape.dim;
  if (shape.queries == 0) shape.queries = shape.keys;
  if (type == Type::bf16) return std::make_shared<TypedWorkload<bf16>>(shape);
  if (type == Type::f16) return std::make_shared<TypedWorkload<f16>>(shape);
  return std::make_shared<TypedWorkload<float>>(shape);
}

Workload::Workload(Shape given) : shape(std::move(given)) {
  constexpr std::array<std::size_t, 9> sizes{1500, 300, 700, 2048, 90, 1010, 512, 1200, 832};
  for (std::int32_t id = 0; std::ssize(documents_) < shape.keys; ++id) {
    documents_.resize(documents_.size() + sizes[to_size(id) % sizes.size()], id);
  }
  documents_.resize(to_size(shape.keys));
  detail::require(shape.masking == Masking::none || shape.queries <= shape.keys,
                  "a masked benchmark needs at least as many keys as queries");

  const Index first_query = shape.keys - shape.queries;
  if (shape.masking == Masking::causal) mask = Causal{};
  if (shape.masking == Masking::window) mask = Window::causal(window_keys);
  if (shape.masking == Masking::packed) {
    mask = Causal{} & Segments{{documents_.data() + first_query, shape.queries}, documents_};
  }
  options.positions = Positions::bottom_right();
  options.workspace = &workspace;

  for (Index position = first_query; position < shape.keys; ++position) {
    Index seen = shape.masking == Masking::none ? shape.keys : position + 1;
    if (shape.masking == Masking::window) seen = std::min(seen, window_keys);
    if (shape.masking == Masking::packed) {
      seen -=
          std::ranges::lower_bound(documents_, documents_[to_size(position)]) - documents_.begin();
    }
    pairs_ += static_cast<double>(seen * shape.batch * shape.heads);
  }
}

void Workload::add_bias(const PairAxes& size, bool with_gradient) {
  const auto tensor = [&] {
    auto& values = own(normal_floats(size.batch * size.heads * size.queries * size.keys));
    return bhqk(values.data(), size.batch, size.heads, size.queries, size.keys);
  };
  bias = tensor();
  if (with_gradient) d_bias = tensor();
}

double Workload::operations(Pass pass) const {
  const Index per_pair =
      pass != Pass::backward ? shape.dim + shape.v_dim : 3 * shape.dim + 2 * shape.v_dim;
  return 2 * pairs_ * static_cast<double>(per_pair);
}

}  // namespace flashway::bench
