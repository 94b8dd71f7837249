// The problems that the benchmarks time.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "flashway/flashway.h"
#include "flashway/tune.h"

namespace flashway::bench {

enum class Type { f32, bf16, f16 };
enum class Masking { none, causal, packed, window };
enum class Pass { forward, backward, key_weights };

std::string name_of(Type type);
std::string name_of(Pass pass);

struct Shape {
  std::string name{};
  Index batch = 1;
  Index heads = 8;
  Index kv_heads = 8;
  Index keys = 2048;
  Index dim = 128;
  Masking masking = Masking::none;
  Index v_dim = 0;    ///< 0 means `dim`.
  Index queries = 0;  ///< 0 means `keys`.
  bool head_major = false;
  Index page_size = 0;     ///< If not 0, the keys lie in pages.
  bool shuffled = true;    ///< If not, those pages are in order.
  bool latent = false;     ///< V is the first channels of K.
  Index misalignment = 0;  ///< Bytes past a cache line. Tensor libraries give 0, and malloc 16.
};

/// The six dense shapes.
const std::vector<Shape>& dense_suite();
/// A dense shape, or "packed", "window" or "decode".
Shape suite_shape(const std::string& name);

/// Random normal tensors of one shape and type, and everything else that a call takes.
class Workload {
 public:
  static std::shared_ptr<Workload> make(Shape shape, Type type);
  virtual ~Workload() = default;

  virtual void run(Pass pass) = 0;
  /// For a mask of your own: how many pairs of all heads it shows.
  void count_pairs(Index pairs) { pairs_ = static_cast<double>(pairs); }
  virtual Tuning tune(const TuneOptions& tuning) = 0;

  /// The memory of K, then that of V if it has its own.
  virtual std::vector<std::span<const std::byte>> cache() const = 0;

  /// Floating-point operations on the visible pairs.
  double operations(Pass pass) const;

  /// Segment ids for documents of the suite's lengths, repeated to fill the keys.
  const std::vector<std::int32_t>& documents() const { return documents_; }

  const Shape shape;
  AnyMask mask;
  Bias bias;
  PairView<float> d_bias;
  Sinks sinks;
  Lengths lengths;
  Options options;
  BlockSizes blocks;
  bool returns_lse = true;  ///< Backward needs it, and inference does not.
  Workspace workspace;
  /// Whatever the members above borrow.
  std::vector<std::shared_ptr<void>> owned;

  template <class T>
  T& own(T value) {
    return *static_cast<T*>(owned.emplace_back(std::make_shared<T>(std::move(value))).get());
  }

  /// A random bias of this shape, with a gradient if that is asked for.
  void add_bias(const PairAxes& size, bool with_gradient);

 protected:
  explicit Workload(Shape given);

 private:
  std::vector<std::int32_t> documents_;
  double pairs_ = 0;
};

std::vector<float> normal_floats(Index count);

}  // namespace flashway::bench
