// oneDNN's attention pattern behind peer.h. Tensors are [batch, heads, seq, dim].
// The threads are OpenMP's, which compare.py sets.
#include <cmath>
#include <map>
#include <memory>
#include <oneapi/dnnl/dnnl_graph.hpp>
#include <stdexcept>
#include <vector>

#include "peer.h"

namespace peer {
namespace {

using dnnl::graph::logical_tensor;
using dnnl::graph::op;
using Type = logical_tensor::data_type;
using Dims = logical_tensor::dims;

/// A graph that has to fuse into one partition.
class Fused {
 public:
  logical_tensor tensor(Type type, const Dims& dims, void* data = nullptr) {
    data_[next_id_] = data;
    return {next_id_++, type, dims, logical_tensor::layout_type::strided};
  }

  void allow_bf16() { graph_.set_fpmath_mode(dnnl::fpmath_mode::bf16); }

  logical_tensor constant(float value) {
    return tensor(Type::f32, {1}, constants_.emplace_back(std::make_unique<float>(value)).get());
  }

  template <class Value = bool>
  logical_tensor add(op::kind kind, const std::vector<logical_tensor>& inputs,
                     const logical_tensor& output,
                     const std::map<op::attr, Value>& attributes = {}) {
    op node(next_id_++, kind, inputs, {output});
    for (const auto& [name, value] : attributes) node.set_attr(name, value);
    graph_.add_op(node);
    return output;
  }

  void compile() {
    graph_.finalize();
    const auto partitions = graph_.get_partitions();
    if (partitions.size() != 1) throw std::runtime_error("the pattern is not fused");
    const auto inputs = partitions[0].get_input_ports();
    const auto outputs = partitions[0].get_output_ports();
    compiled_ = partitions[0].compile(inputs, outputs, engine_);
    for (const auto& port : inputs) inputs_.emplace_back(port, engine_, data_.at(port.get_id()));
    for (const auto& port : outputs) outputs_.emplace_back(port, engine_, data_.at(port.get_id()));
  }

  void run() {
    compiled_.execute(stream_, inputs_, outputs_);
    stream_.wait();
  }

 private:
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  dnnl::graph::graph graph_{dnnl::engine::kind::cpu};
  std::size_t next_id_ = 0;
  std::map<std::size_t, void*> data_;
  std::vector<std::unique_ptr<float>> constants_;
  dnnl::graph::compiled_partition compiled_;
  std::vector<dnnl::graph::tensor> inputs_, outputs_;
};

}  // namespace

std::string version() {
  const dnnl_version_t& v = *dnnl_version();
  return std::to_string(v.major) + "." + std::to_string(v.minor) + "." + std::to_string(v.patch);
}

Call prepare(const Problem& p) {
  const auto fused = std::make_shared<Fused>();
  Fused& g = *fused;
  if (p.precision == Precision::bf16) g.allow_bf16();
  const Type type = p.bf16 != 0 ? Type::bf16 : Type::f32;
  const std::int64_t group = p.heads / p.kv_heads;
  // Grouped heads get an axis of their own, along which K and V broadcast.
  const auto dims = [&](Dims all) {
    if (group == 1) all.erase(all.begin() + 2);
    return all;
  };
  const auto by_query = [&](std::int64_t width) {
    return dims({p.batch, p.kv_heads, group, p.queries, width});
  };
  const auto by_key = [&](std::int64_t width) {
    return dims({p.batch, p.kv_heads, 1, p.keys, width});
  };
  const auto scores = [&](Type of = Type::f32) { return g.tensor(of, by_query(p.keys)); };

  logical_tensor s = g.add(
      op::kind::MatMul, {g.tensor(type, by_query(p.dim), p.q), g.tensor(type, by_key(p.dim), p.k)},
      scores(), {{op::attr::transpose_b, true}});
  s = g.add(op::kind::Divide, {s, g.constant(std::sqrt(static_cast<float>(p.dim)))}, scores());
  if (p.additive_mask != nullptr) {
    const auto mask = g.tensor(type, dims({1, 1, 1, p.queries, p.keys}), p.additive_mask);
    s = g.add(op::kind::Add, {s, mask}, scores());
  }
  s = g.add<std::int64_t>(op::kind::SoftMax, {s}, scores(type), {{op::attr::axis, -1}});
  g.add(op::kind::MatMul, {s, g.tensor(type, by_key(p.v_dim), p.v)},
        g.tensor(type, by_query(p.v_dim), p.out));
  g.compile();
  return [fused] { fused->run(); };
}

}  // namespace peer
