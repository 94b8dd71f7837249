// What each option and each form of mask costs.
#include "contest.h"

namespace flashway::bench {
namespace {

using Data = std::vector<float>;

/// `turn_on` may borrow from the list that it is given.
void add_option(const std::string& name, const std::function<void(Workload&, Data&)>& turn_on) {
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    add_contest("option/" + name + "/" + name_of(pass), "GFLOP/s", "of_plain_speed", [=] {
      const auto workload = Workload::make(suite_shape("long"), Type::f32);
      const auto data = std::make_shared<Data>();
      turn_on(*workload, *data);
      return Contest{[data, side = operations_of(workload, pass)] { return side(); },
                     operations_of(Workload::make(suite_shape("long"), Type::f32), pass)};
    });
  }
}

std::vector<std::uint8_t> packed_mask_bytes(const Workload& workload) {
  const std::vector<std::int32_t>& ids = workload.documents();
  std::vector<std::uint8_t> bytes(ids.size() * ids.size());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    for (std::size_t j = 0; j <= i; ++j) bytes[i * ids.size() + j] = ids[i] == ids[j] ? 1 : 0;
  }
  return bytes;
}

template <class Policy>
void add_dense_mask(const std::string& name) {
  const Shape shape = suite_shape("packed");
  const auto convert = [=](const std::vector<std::uint8_t>& bytes) {
    return DenseMask(bhqk(bytes.data(), 1, 1, shape.keys, shape.keys), Policy());
  };
  add_contest("dense_mask/" + name + "/forward", "GFLOP/s", "of_segments_speed", [=] {
    const auto workload = Workload::make(shape, Type::f32);
    workload->mask = convert(packed_mask_bytes(*workload));
    return Contest{operations_of(workload), operations_of(Workload::make(shape, Type::f32))};
  });
  add_contest("dense_mask/" + name + "/build", "GB/s", "of_copy_speed", [=] {
    const auto bytes = packed_mask_bytes(*Workload::make(shape, Type::f32));
    const auto size = static_cast<double>(bytes.size());
    return Contest{[=] { return convert(bytes), size; },
                   [=, copy = bytes]() mutable { return copy = bytes, size; }};
  });
}

}  // namespace

void add_option_costs() {
  add_option("all_off", [](Workload& workload, Data& /*data*/) {
    workload.options.bias_order = BiasOrder::before_scale;
    workload.options.dropout = {.rate = 0, .seed = 1};
  });
  add_option("soft_cap",
             [](Workload& workload, Data& /*data*/) { workload.options.soft_cap = 50; });
  add_option("dropout", [](Workload& workload, Data& /*data*/) {
    workload.options.dropout = {.rate = 0.1f, .seed = 1};
  });
  add_option("bias", [](Workload& workload, Data& data) {
    const Shape& s = workload.shape;
    data = normal_floats(s.heads * s.queries * s.keys);
    workload.bias = bhqk(data.data(), 1, s.heads, s.queries, s.keys);
  });
  add_option("sinks", [](Workload& workload, Data& data) {
    data = normal_floats(workload.shape.heads);
    workload.sinks = Sinks::per_head(data);
  });
  add_option("alibi", [](Workload& workload, Data& data) {
    for (int head = 1; head <= workload.shape.heads; ++head)
      data.push_back(std::ldexp(1.0f, -head));
    workload.options.alibi_slopes = data;
  });
  // Logits with a spread of 25, so that most weights lie in or near the subnormal range.
  add_option("tiny_weights",
             [](Workload& workload, Data& /*data*/) { workload.options.scale = 2.2f; });
  for (const Shape& shape : dense_suite()) {
    const auto in = [=](Precision precision) {
      const auto workload = Workload::make(shape, Type::bf16);
      workload->options.precision = precision;
      return operations_of(workload);
    };
    add_contest(
        "int8/" + shape.name, "GFLOP/s", "times_bf16",
        [=] { return Contest{in(Precision::int8), in(Precision::tensor)}; }, "int8");
  }
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    for (const Shape& shape : dense_suite()) {
      const auto in = [=](Precision precision) {
        const auto workload = Workload::make(shape, Type::f32);
        workload->options.precision = precision;
        return operations_of(workload, pass);
      };
      add_contest(
          "int16/" + shape.name + "/" + name_of(pass), "GFLOP/s", "times_float",
          [=] { return Contest{in(Precision::int16), in(Precision::tensor)}; },
          "int16 " + name_of(pass));
    }
  }
  add_dense_mask<PreferSegments>("as_segments");
  add_dense_mask<KeepDense>("as_bits");
}

}  // namespace flashway::bench
