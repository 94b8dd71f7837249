#include "support/random_problem.h"

#include <cmath>
#include <numeric>
#include <optional>
#include <sstream>

#include "flashway/reference.h"
#include "support/channels.h"
#include "support/random_geometry.h"
#include "support/random_mask.h"
#include "support/strided_tensor.h"

namespace flashway::test {
namespace {

template <class T, class KV, class Out = T>
class Problem final : public RandomProblem {
 public:
  Problem(Choices& choices, const ProblemSizes& sizes)
      : choices_(choices),
        geometry_(choices, sizes, lists_),
        extent_(geometry_.extent),
        key_channels_(choices, 1, 24, /*may_be_massive=*/true) {
    const Four q_shape{extent_.batch, extent_.queries, extent_.heads, geometry_.dim};
    const Four out_shape{extent_.batch, extent_.queries, extent_.heads, geometry_.v_dim};
    in_.q = fill_used(make(q_, q_shape), geometry_.queries,
                      Channels(choices, 1, 1).against(key_channels_));
    const bool paged = choices.one_in(6) && extent_.keys > 0;
    paged ? draw_pages() : draw_keys();
    in_.lengths = geometry_.lengths;
    const Index rows = extent_.batch * extent_.heads * extent_.queries;
    if (choices.one_in(2)) {
      options_.precision = choices.among({Precision::bf16, Precision::int8, Precision::int16});
    }
    const bool has_backward =
        std::same_as<T, KV> && !paged && options_.precision != Precision::int8;
    const bool has_weights = choices.one_in(3);
    if (has_backward || has_weights || choices.one_in(2)) lse_.resize(to_size(choices.size(rows)));
    result_ = {make(out_, out_shape).view(), lse_};
    mask_ = sizes.scattered ? draw_scattered_mask(choices, extent_, lists_)
                            : draw_mask(choices, extent_, lists_);
    if (sizes.scattered && !paged) poison_unchosen_keys();
    draw_bias_and_sinks();
    draw_options();
    if (has_backward) draw_gradients(out_shape, rows);
    if (has_weights) make(weights_, draw_pair_sizes());
    if (choices.one_in(16)) plant_nan(*q_);
    if (choices.one_in(16)) plant_nan(*k_);
    if (choices.one_in(16)) plant_nan(*v_);
    // A row whose weights are all dropped does not depend on dO, so either answer would be right.
    if (choices.one_in(16) && d_out_ && options_.dropout.rate == 0) plant_nan(*d_out_);
  }

  void run(Executor* executor) override {
    options_.executor = executor;
    poison_results();
    forward_done_ = backward_done_ = false;
    forward(in_, result_, mask_.mask, options_, forward_blocks_);
    forward_done_ = true;
    if constexpr (std::same_as<T, KV>) {
      if (d_out_) backward(in_, result_, d_, mask_.mask, options_, backward_blocks_);
    }
    backward_done_ = true;
    if (weights_) weights(in_, lse_, weights_->pairs(), mask_.mask, options_, backward_blocks_);
  }

  void run_through(const Binding& binding) override {
    poison_results();
    binding(detail::describe(in_, result_, mask_.mask, options_, forward_blocks_), {},
            mask_.recipe);
    const detail::Call call =
        detail::describe(in_, result_, mask_.mask, options_, backward_blocks_);
    if (const detail::GradientCall d = detail::describe(d_); d_out_)
      binding(call, {.d = &d}, mask_.recipe);
    if (!weights_) return;
    const detail::PairTensor pairs = detail::erase(weights_->pairs());
    binding(call, {.weights = &pairs}, mask_.recipe);
  }

  std::string faults() const override {
    std::ostringstream faults;
    const auto note = [&](const reference::Report& report) {
      if (!report.ok()) faults << report;
    };
    note(reference::check_forward(in_, result_, mask_.mask, options_));
    if constexpr (std::same_as<T, KV>) {
      if (d_out_) note(reference::check_backward(in_, result_, d_, mask_.mask, options_));
    }
    if (weights_)
      note(reference::check_weights(in_, lse_, weights_->pairs(), mask_.mask, options_));
    for_each_result([&](const auto& tensor) {
      if (!tensor.gaps_untouched()) faults << "a gap in a result was written\n";
    });
    return faults.str();
  }

  bool refused_cleanly() const override {
    if (backward_done_) return weights_->untouched();
    const auto is_nan = [](float value) { return std::isnan(value); };
    bool clean = std::ranges::all_of(d_sinks_, is_nan) &&
                 (forward_done_ || std::ranges::all_of(lse_, is_nan));
    for_each_result([&](const auto& tensor) {
      clean &= tensor.untouched() || (forward_done_ && static_cast<const void*>(&tensor) == &*out_);
    });
    return clean;
  }

  std::vector<std::byte> result_bytes() const override {
    std::vector<std::byte> all;
    const auto append = [&](std::span<const std::byte> bytes) {
      all.insert(all.end(), bytes.begin(), bytes.end());
    };
    for_each_result([&](const auto& tensor) { append(tensor.bytes()); });
    for (const auto* list : {&lse_, &d_sinks_}) append(std::as_bytes(std::span(*list)));
    return all;
  }

  std::string description() const override {
    std::ostringstream text;
    text << "types " << static_cast<int>(detail::element_type<T>) << "/"
         << static_cast<int>(detail::element_type<KV>) << "/"
         << static_cast<int>(detail::element_type<Out>) << ", q " << in_.q.shape() << ", v "
         << in_.v.shape() << ", " << mask_.name << ", bias "
         << detail::Access::state(in_.bias).shape
         << (detail::Access::state(in_.bias).before ? " relative" : "")
         << (detail::Access::state(in_.bias).is_additive_mask ? " additive" : "")
         << (options_.score != nullptr ? ", scored" : "") << " order "
         << static_cast<int>(options_.bias_order) << ", scale " << options_.scale.value_or(NAN)
         << ", cap " << options_.soft_cap << ", dropout " << options_.dropout.rate << ", slopes "
         << slopes_.size() << ", sinks " << sinks_.size() << ", precision "
         << static_cast<int>(options_.precision) << ", blocks " << forward_blocks_.q << "/"
         << forward_blocks_.kv << " and " << backward_blocks_.q << "/" << backward_blocks_.kv;
    return text.str();
  }

 private:
  template <class E>
  using Slot = std::optional<StridedTensor<E>>;

  template <class E>
  StridedTensor<E>& make(Slot<E>& slot, Four sizes) {
    Index& size = sizes[to_size(choices_.between(0, 3))];
    size = choices_.size(size);
    return slot.emplace(choices_, sizes);
  }

  /// Unused tokens stay NaN.
  template <class E>
  View<E> fill_used(const StridedTensor<E>& tensor, const std::vector<Range>& ranges,
                    const Channels& channels) {
    tensor.for_each([&](const Four& at, E& element) {
      if (geometry_.uses(ranges, at[0], at[1]))
        detail::store_float(channels.draw(at[1], at[3]), &element);
    });
    return tensor.view();
  }

  void poison_unchosen_keys() {
    for (const Slot<KV>* slot : {&k_, &v_}) {
      (*slot)->for_each([](const Four& at, KV& element) {
        if (is_never_chosen(at[1])) detail::store_float(NAN, &element);
      });
    }
  }

  /// It has to reach exactly the results that it reaches in the reference.
  template <class E>
  void plant_nan(const StridedTensor<E>& tensor) {
    Four at = tensor.sizes();
    if (std::ranges::min(at) == 0) return;
    for (Index& index : at) index = choices_.between(0, index - 1);
    detail::store_float(NAN, &tensor[at]);
  }

  std::vector<float> normals(Index count, float scale) {
    std::vector<float> values(to_size(choices_.size(count)));
    for (float& value : values) value = scale * choices_.normal();
    return values;
  }

  /// For V or dO: from 1e-6 to 1e3, or as far as f16 holds them and their products.
  float draw_size() {
    constexpr bool narrow = std::same_as<KV, f16>;
    return std::pow(10.0f, static_cast<float>(choices_.between(narrow ? -4 : -6, narrow ? 1 : 3)));
  }

  Channels value_channels() {
    v_size_ = draw_size();
    return {choices_, v_size_, 8, /*may_be_massive=*/!std::same_as<KV, f16> || v_size_ < 0.05f};
  }

  void draw_keys() {
    const Geometry& g = geometry_;
    in_.k = fill_used(make(k_, {extent_.batch, extent_.keys, g.kv_heads, g.dim}), g.keys,
                      key_channels_);
    in_.v = fill_used(make(v_, {extent_.batch, extent_.keys, g.kv_heads, g.v_dim}), g.keys,
                      value_channels());
  }

  /// Scatters the used keys over pages. Other slots stay NaN, and other table entries are -1.
  void draw_pages() {
    const Geometry& g = geometry_;
    const auto page_size = choices_.among<Index>({1, 3, 16, 50});
    const Index per_row = detail::ceil_div(extent_.keys, page_size);
    const Index pages = extent_.sequences * per_row;
    extent_.keys = g.packed ? g.keys.back().end : per_row * page_size;
    std::vector<Index> table(to_size(pages), -1);
    std::vector<bool> used(to_size(pages * page_size));
    for (Index number = 0; number < extent_.sequences; ++number) {
      Range slots = g.keys[to_size(number)];
      if (g.packed) slots = {0, slots.size()};
      if (g.all_used) slots = {0, extent_.keys};
      for (Index slot = slots.begin; slot < slots.end; ++slot) {
        const Index entry = number * per_row + slot / page_size;
        table[to_size(entry)] = (entry * 7919 + 3) % pages;
        used[to_size(table[to_size(entry)] * page_size + slot % page_size)] = true;
      }
    }
    const auto fill = [&](const StridedTensor<KV>& tensor, const Channels& channels) {
      tensor.for_each([&](const Four& at, KV& element) {
        const std::size_t slot = to_size(at[0] * page_size + at[1]);
        if (slot < used.size() && used[slot])
          detail::store_float(channels.draw(at[1], at[3]), &element);
      });
      return tensor.view();
    };
    in_.k = fill(make(k_, {pages, page_size, g.kv_heads, g.dim}), key_channels_);
    in_.v = fill(make(v_, {pages, page_size, g.kv_heads, g.v_dim}), value_channels());
    const bool has_spare_rows = choices_.one_in(3);
    if (has_spare_rows) table.resize(table.size() + to_size(2 * per_row), -1);
    in_.pages = {lists_.keep(choices_, table), choices_.number(per_row)};
  }

  Four draw_pair_sizes() {
    Four sizes{extent_.batch, extent_.heads, extent_.queries, extent_.keys};
    for (Index& size : sizes) size = choices_.one_in(3) ? 1 : size;
    return sizes;
  }

  /// Rectangles of hidden, shown and mixed pairs.
  template <class E>
  void draw_additive_mask(const StridedTensor<E>& values) {
    const bool adds = choices_.one_in(2);
    const auto side = choices_.among<Index>({5, 64, 90});
    const std::uint64_t pattern = choices_.bits();
    values.for_each([&](const Four& at, E& element) {
      const Index place = at[0] * 11 + at[1] * 7 + at[2] / side * 5 + at[3] / side;
      const std::uint64_t kind = pattern >> (2 * place % 64) & 3;
      const bool hides = kind == 0 || (kind == 1 && choices_.bits() % 3 == 0);
      detail::store_float(hides ? -INFINITY : adds ? choices_.normal() : 0, &element);
    });
    if (choices_.one_in(2)) head_factors_ = normals(extent_.heads, 1);
    for (float& factor : head_factors_) factor = choices_.or_wrong(std::exp(factor), {0.0f, NAN});
    in_.bias = Bias::additive_mask(values.pairs(), head_factors_);
  }

  template <class E>
  void draw_bias(Slot<E>& slot) {
    Four sizes = draw_pair_sizes();
    const bool relative = choices_.one_in(3);
    if (relative) sizes = {sizes[0], sizes[1], 1, choices_.among<Index>({1, 2, 33, 257, 2000})};
    if (!relative && choices_.one_in(2)) return draw_additive_mask(make(slot, sizes));
    const bool hides = choices_.one_in(3);
    const auto hiding =
        choices_.among<float>({-INFINITY, hwy::ConvertScalarTo<float>(hwy::LowestValue<E>())});
    // One key in 64 may lead the others so far that their weights are faint, and nearly equal.
    const float lead = choices_.among({0.0f, 0.0f, 6.3f});
    make(slot, sizes).for_each([&](const Four& at, E& element) {
      const float added = lead == 0 ? choices_.normal() : at[3] % 64 == 0 ? lead : 0;
      detail::store_float(hides && choices_.bits() % 3 == 0 ? hiding : added, &element);
    });
    in_.bias = slot->pairs();
    if (relative)
      in_.bias = Bias::relative(slot->pairs(), choices_.number(choices_.between(-5, sizes[3] + 5)));
    bias_sizes_ = slot->sizes();
  }

  void draw_bias_and_sinks() {
    const Index bias_type = choices_.between(2, 8);
    if (bias_type == 6) draw_bias(float_bias_);
    if (bias_type == 7) draw_bias(bf16_bias_);
    if (bias_type == 8) draw_bias(f16_bias_);
    if (!choices_.one_in(4)) return;
    const bool shared = choices_.one_in(2);
    sinks_ = normals(choices_.between(1, 3) * (shared ? 1 : extent_.heads), 2);
    in_.sinks = shared ? Sinks::shared(sinks_) : Sinks::per_head(sinks_);
  }

  Positions draw_positions() {
    const auto offsets = [&]() -> PerRow {
      if (choices_.one_in(2)) return choices_.number(choices_.between(-20, 100));
      std::vector<Index> values(to_size(extent_.sequences));
      for (Index& value : values) value = choices_.between(-20, 100);
      return lists_.keep(choices_, values);
    };
    switch (choices_.between(0, 4)) {
      case 0:
        return choices_.or_wrong(Positions::top_left(), {Positions()});
      case 1:
        return Positions::offset(offsets(), offsets());
      case 2:
        return Positions::bottom_right(offsets());
      default:
        return Positions::bottom_right();
    }
  }

  void draw_options() {
    const auto real = [&](float value) {
      return choices_.or_wrong<float>(value, {NAN, INFINITY, -INFINITY, -1.0f, 1e-40f});
    };
    if (choices_.one_in(4)) options_.scale = real(choices_.among({0.0f, -0.3f, 0.05f, 0.5f}));
    if (choices_.one_in(4)) options_.soft_cap = real(choices_.among({0.5f, 3.0f, 50.0f}));
    options_.bias_order =
        static_cast<BiasOrder>(choices_.or_wrong<Index>(choices_.between(0, 2), {-1, 3}));
    if (choices_.one_in(4)) {
      slopes_ = normals(extent_.heads * (choices_.one_in(2) ? 1 : extent_.sequences), 0.02f);
    }
    options_.alibi_slopes = slopes_;
    if (choices_.one_in(4))
      options_.dropout = {real(choices_.among({0.1f, 0.5f})), choices_.bits()};
    if (choices_.one_in(5)) options_.score = &score_;
    options_.positions = draw_positions();
    if (choices_.one_in(2)) options_.workspace = &workspace_;
    for (Index* size :
         {&forward_blocks_.q, &forward_blocks_.kv, &backward_blocks_.q, &backward_blocks_.kv}) {
      if (choices_.one_in(3))
        *size = choices_.number(choices_.among<Index>({3, 16, 33, 64, 100, 1000}));
    }
  }

  void draw_gradients(const Four& out_shape, Index rows) {
    const auto wanted = [&] { return !choices_.one_in(5); };
    const float size = draw_size();
    d_.out = fill_used(make(d_out_, out_shape), geometry_.queries, {choices_, size, 1});
    if (choices_.one_in(4)) d_lse_ = normals(rows, size * v_size_);
    d_.lse = d_lse_;
    if (wanted()) d_.q = make(d_q_, q_->sizes()).view();
    if (wanted()) d_.k = make(d_k_, k_->sizes()).view();
    if (wanted()) d_.v = make(d_v_, v_->sizes()).view();
    if (bias_sizes_ && wanted()) d_.bias = make(d_bias_, *bias_sizes_).pairs();
    if (wanted()) d_sinks_ = normals(std::ssize(sinks_), 1);
    d_.sinks = d_sinks_;
  }

  void poison_results() {
    for_each_result([](const auto& tensor) { tensor.poison(); });
    for (auto* list : {&lse_, &d_sinks_}) std::ranges::fill(*list, NAN);
  }

  template <class Visit>
  void for_each_result(const Visit& visit) const {
    if (out_) visit(*out_);
    for (const Slot<T>* slot : {&d_q_, &d_k_, &d_v_}) {
      if (*slot) visit(**slot);
    }
    if (d_bias_) visit(*d_bias_);
    if (weights_) visit(*weights_);
  }

  Choices& choices_;
  IntLists lists_;
  Geometry geometry_;
  MaskExtent extent_;
  Channels key_channels_;
  Slot<Out> out_;
  Slot<T> q_, d_out_, d_q_, d_k_, d_v_;
  Slot<KV> k_, v_;
  Slot<float> float_bias_, d_bias_, weights_;
  Slot<bf16> bf16_bias_;
  Slot<f16> f16_bias_;
  std::optional<Four> bias_sizes_;
  std::vector<float> lse_, d_lse_, sinks_, d_sinks_, slopes_, head_factors_;
  Workspace workspace_;
  ScoreFunction score_{&wavy_score, &wavy_slope};

  Inputs<T, KV> in_;
  Outputs<Out> result_;
  Gradients<T> d_;
  RandomMask mask_;
  Options options_;
  BlockSizes forward_blocks_, backward_blocks_;
  float v_size_ = 1;
  bool forward_done_ = false;
  bool backward_done_ = false;
};

double factor_of(Index sequence, Index head, Index query, Index key) {
  return std::array{1.0, 0.5, -0.75, 1.25}[to_size((sequence + head + query % 5 + key % 3) & 3)];
}

}  // namespace

float wavy_score(float logit, Index sequence, Index head, Index query, Index key) {
  return static_cast<float>(factor_of(sequence, head, query, key) * logit +
                            std::sin(double{logit}) / 4);
}

float wavy_slope(float logit, Index sequence, Index head, Index query, Index key) {
  return static_cast<float>(factor_of(sequence, head, query, key) + std::cos(double{logit}) / 4);
}

std::unique_ptr<RandomProblem> draw_problem(Choices& choices, const ProblemSizes& sizes) {
  const Index types = choices.between(0, 12);
  if (types < 4) return std::make_unique<Problem<float, float>>(choices, sizes);
  if (types < 7) return std::make_unique<Problem<bf16, bf16>>(choices, sizes);
  if (types < 9) return std::make_unique<Problem<f16, f16>>(choices, sizes);
  if (types == 9) return std::make_unique<Problem<float, bf16>>(choices, sizes);
  if (types == 10) return std::make_unique<Problem<float, f16>>(choices, sizes);
  if (types == 11) return std::make_unique<Problem<bf16, bf16, float>>(choices, sizes);
  return std::make_unique<Problem<f16, f16, float>>(choices, sizes);
}

}  // namespace flashway::test
