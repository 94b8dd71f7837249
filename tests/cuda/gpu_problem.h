// A problem on the host, which runs on a copy in device memory and is held to the reference.
#pragma once

#include <gtest/gtest.h>

#include <list>

#include "flashway/cuda.h"
#include "flashway/reference.h"
#include "host_device.h"
#include "support/dense.h"

namespace flashway::test {

/// Its parameter is an architecture that the host stands in for, or 0 for the machine's own GPU.
class OnEachGpu : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (GetParam() != 0) detail::cudnn::stand_in = host = std::make_shared<HostDevice>(GetParam());
    try {
      detail::cudnn::open_device(nullptr);
    } catch (const std::runtime_error& error) {
      GTEST_SKIP() << error.what();
    }
  }
  void TearDown() override { detail::cudnn::stand_in = nullptr; }

  std::shared_ptr<HostDevice> host;
};

inline std::string name_of_gpu(const testing::TestParamInfo<int>& gpu) {
  return gpu.param == 0 ? "this_gpu" : "described_sm_" + std::to_string(gpu.param);
}

/// Copies of host vectors in device memory.
class Mirror {
 public:
  template <class T>
  T* add(std::vector<T>& values) {
    const auto bytes = static_cast<Index>(values.size() * sizeof(T));
    const Copy& copy = copies_.emplace_back(
        Copy{reinterpret_cast<std::byte*>(values.data()), bytes, device_->allocate(bytes)});
    device_->copy(copy.host, copy.device.get(), bytes);
    return reinterpret_cast<T*>(copy.device.get());
  }

  /// An address in none of the vectors stays as it is.
  template <class T>
  T* operator()(T* address) const {
    const auto* const byte = reinterpret_cast<const std::byte*>(address);
    for (const Copy& copy : copies_) {
      if (copy.host <= byte && byte < copy.host + copy.bytes)
        return reinterpret_cast<T*>(copy.device.get() + (byte - copy.host));
    }
    return address;
  }

  template <class T>
  View<T> operator()(const View<T>& view) const {
    return {(*this)(view.data()), view.shape(), view.strides()};
  }
  template <class T>
  PairView<T> operator()(const PairView<T>& view) const {
    return {(*this)(view.data()), view.shape(), view.strides()};
  }
  template <class T>
  Span<T> operator()(const Span<T>& list) const {
    return {(*this)(list.data()), list.size()};
  }

  template <class T>
  Inputs<T> operator()(Inputs<T> in) const {
    for (View<const T>* view : {&in.q, &in.k, &in.v}) *view = (*this)(*view);
    detail::Access::state(in.bias).data = (*this)(detail::Access::state(in.bias).data);
    detail::Access::state(in.sinks).logits = (*this)(detail::Access::state(in.sinks).logits);
    return in;
  }

  void copy_back() const {
    for (const Copy& copy : copies_) device_->copy(copy.device.get(), copy.host, copy.bytes);
  }

 private:
  struct Copy {
    std::byte* host;
    Index bytes;
    detail::cudnn::DeviceMemory device;
  };

  std::shared_ptr<detail::cudnn::Device> device_ = detail::cudnn::open_device(nullptr);
  std::list<Copy> copies_;
};

template <class T>
std::vector<float> floats_of(const std::vector<T>& values) {
  std::vector<float> floats;
  floats.reserve(values.size());
  for (const T& value : values) floats.push_back(detail::load_float(&value));
  return floats;
}

/// The root mean square of the finite numbers other than 0.
inline double typical_size(const std::vector<float>& values) {
  double squares = 0, count = 0;
  for (const float value : values) {
    if (std::isfinite(value) && value != 0) squares += double{value} * value, ++count;
  }
  return std::sqrt(squares / std::max(count, 1.0));
}

/// Each number may be off by `share` of its own size and of the tensor's typical one, or of
/// `least_size` if that is more. cuDNN rounds the weights, dS and the results to the tensors' type.
inline testing::AssertionResult is_near(const char* name, const std::vector<float>& got,
                                        const std::vector<float>& want, double share,
                                        double least_size = 0) {
  const double typical = std::max(typical_size(want), least_size);
  for (std::size_t i = 0; i < want.size(); ++i) {
    const bool is_right = std::isnan(want[i]) ? std::isnan(got[i])
                          : std::isinf(want[i])
                              ? got[i] == want[i]
                              : std::abs(got[i] - want[i]) <= share * (std::abs(want[i]) + typical);
    if (!is_right)
      return testing::AssertionFailure()
             << name << "[" << i << "] is " << got[i] << "; expected " << want[i];
  }
  return testing::AssertionSuccess();
}

/// The public members are there to be changed.
template <class T>
struct GpuProblem : Dense<T> {
  using Base = Dense<T>;
  using Base::d, Base::in, Base::result, Base::lse;
  using Base::q, Base::k, Base::v, Base::out, Base::d_out, Base::d_q, Base::d_k, Base::d_v;

  static constexpr double tolerance = std::same_as<T, bf16> ? 0.05 : 0.007;

  /// K and V have means, Q an outlier channel, and the gradient is small.
  explicit GpuProblem(const Sizes& sizes = {}) : Base(sizes) {
    add(0.3f, k);
    add(0.5f, v);
    for (std::size_t i = 0; i < q.size(); i += detail::to_size(sizes.dim))
      detail::store_float(2 * detail::load_float(&q[i]), &q[i]);
    multiply(std::same_as<T, bf16> ? 1e-6f : 0.1f, d_out);
  }

  void add_bias(const PairAxes& shape) {
    bias = normals(shape.batch * shape.heads * shape.queries * shape.keys, 5);
    d_bias = poisoned(std::ssize(bias));
    in.bias = bhqk(bias.data(), shape.batch, shape.heads, shape.queries, shape.keys);
    d.bias = bhqk(d_bias.data(), shape.batch, shape.heads, shape.queries, shape.keys);
  }

  void add_sinks(Index count, bool per_head = true) {
    sinks = normals(count * (per_head ? in.q.shape().heads : 1), 6);
    add(2.0f, sinks);
    d_sinks = poisoned(std::ssize(sinks));
    in.sinks = per_head ? Sinks::per_head(sinks) : Sinks::shared(sinks);
    d.sinks = d_sinks;
  }

  /// Cuts K and V into pages, which the table lists from the last to the first.
  void add_pages(Index page_size) {
    const Axes keys = in.k.shape();
    const Index pages = keys.batch * keys.seq / page_size;
    for (Index page = pages; page-- > 0;) table.push_back(page);
    in.k = bshd(k.data(), pages, page_size, keys.heads, keys.dim);
    in.v = bshd(v.data(), pages, page_size, keys.heads, in.v.shape().dim);
    in.pages = {table, keys.seq / page_size};
  }

  /// Forward, and then backward if that is asked for.
  void run_on_gpu(bool goes_backward = true) {
    Mirror mirror;
    for (auto* tensor : {&q, &k, &v, &out, &d_out, &d_q, &d_k, &d_v, &narrow_bias})
      mirror.add(*tensor);
    for (auto* floats : {&lse, &bias, &d_bias, &sinks, &d_sinks}) mirror.add(*floats);
    const Outputs<T> written{mirror(result.out), mirror(result.lse)};
    try {
      cuda::forward(mirror(in), written, mask, options, nullptr, values);
      if (goes_backward) {
        cuda::backward(mirror(in), written,
                       {mirror(d.out), mirror(d.lse), mirror(d.q), mirror(d.k), mirror(d.v),
                        mirror(d.bias), mirror(d.sinks)},
                       mask, options, nullptr, values);
      }
    } catch (...) {
      mirror.copy_back();
      throw;
    }
    mirror.copy_back();
  }

  testing::AssertionResult is_right_on_gpu(bool goes_backward = true) {
    poison_results();
    run_on_gpu(goes_backward);
    const auto got = results();
    poison_results();
    reference::forward(in, result, mask, options);
    if (goes_backward) reference::backward(in, result, d, mask, options);
    const auto want = results();
    const double least_gradient = goes_backward ? size_of_d_values() : 0;
    for (const auto& [name, numbers] : want) {
      auto verdict = is_near(name.c_str(), got.at(name), numbers, name == "lse" ? 1e-3 : tolerance,
                             name.starts_with('d') ? least_gradient : 0);
      if (!verdict) return verdict;
    }
    return testing::AssertionSuccess();
  }

  /// Where few keys make dS cancel, the rounding of O remains. Its terms have about the size of
  /// dV, or of dO where one key has most of a query's weight.
  double size_of_d_values() const {
    std::vector<T> numbers(v.size());
    const Axes shape = in.v.shape();
    reference::backward(
        in, result,
        {.out = d.out, .v = bshd(numbers.data(), shape.batch, shape.seq, shape.heads, shape.dim)},
        mask, options);
    return std::max(typical_size(floats_of(numbers)), typical_size(floats_of(d_out)) / 2);
  }

  std::map<std::string, std::vector<float>> results() const {
    return {{"out", floats_of(out)}, {"lse", lse},           {"dQ", floats_of(d_q)},
            {"dK", floats_of(d_k)},  {"dV", floats_of(d_v)}, {"dBias", d_bias},
            {"dSinks", d_sinks}};
  }

  void poison_results() {
    for (auto* tensor : {&out, &d_q, &d_k, &d_v}) add(NAN, *tensor);
    for (auto* floats : {&lse, &d_bias, &d_sinks}) add(NAN, *floats);
  }

  AnyMask mask;
  Options options;
  cuda::Values values = cuda::Values::any;
  std::vector<float> bias, d_bias, sinks, d_sinks;
  std::vector<T> narrow_bias;
  std::vector<Index> table, q_list, kv_list;  ///< For the lists that `in` and `mask` borrow.
};

}  // namespace flashway::test
