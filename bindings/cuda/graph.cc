#include "graph.h"

#include <cudnn_frontend.h>

#include <algorithm>
#include <stdexcept>
#include <unordered_map>
#include <vector>

namespace flashway::detail::cudnn {
namespace {

namespace fe = cudnn_frontend;
using FeGraph = std::shared_ptr<fe::graph::Graph>;
using FeTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

/// The oldest that the tests have been run with.
constexpr std::size_t oldest_cudnn = 91900;

fe::DataType_t data_type(Type type) {
  constexpr std::array types{fe::DataType_t::FLOAT, fe::DataType_t::BFLOAT16, fe::DataType_t::HALF,
                             fe::DataType_t::INT32, fe::DataType_t::INT64};
  return types[static_cast<std::size_t>(type)];
}

std::string version_name(std::size_t version) {
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100);
}

/// Names what a graph asks of cuDNN, whose own messages often do not.
std::string features_of(const GraphSpec& spec) {
  const auto& tensors = spec.tensors;
  std::string text = tensors[d_out] ? "backward" : "forward";
  text += " with head sizes " + std::to_string(tensors[q]->sizes[3]) + " and " +
          std::to_string(tensors[v]->sizes[3]);
  for (const auto& [is_there, name] : {std::pair{tensors[q]->sizes[2] == 1, "one query"},
                                       {spec.soft_cap > 0, "a soft cap"},
                                       {tensors[bias].has_value(), "a bias or a dense mask"},
                                       {tensors[d_bias].has_value(), "the bias's gradient"},
                                       {spec.packed_queries > 0, "packed sequences"},
                                       {spec.paged_keys > 0, "pages"}}) {
    if (is_there) text += std::string(", ") + name;
  }
  return text;
}

/// Gives access to a graph's nodes.
struct Nodes : fe::graph::INode {
  static const auto& of(const fe::graph::INode& graph) { return graph.*&Nodes::sub_nodes; }
};

/// A part of the graph that cuDNN runs on each score, or on its gradient.
struct Modifier {
  FeGraph graph;
  FeTensor input, output;

  nlohmann::json json() const {
    nlohmann::json nodes = nlohmann::json::array();
    add_nodes(*graph, nodes);
    return {{"input", input->get_uid()}, {"output", output->get_uid()}, {"nodes", nodes}};
  }

 private:
  static void add_nodes(const fe::graph::INode& parent, nlohmann::json& nodes) {
    for (const auto& node : Nodes::of(parent))
      Nodes::of(*node).empty() ? nodes.push_back(*node) : add_nodes(*node, nodes);
  }
};

FeTensor pointwise(const FeGraph& graph, fe::PointwiseMode_t mode, const FeTensor& a,
                   const FeTensor& b = nullptr) {
  const auto how = fe::graph::Pointwise_attributes().set_mode(mode);
  return b ? graph->pointwise(a, b, how) : graph->pointwise(a, how);
}

}  // namespace

struct Graph::State {
  GraphSpec spec;
  fe::graph::Graph graph{};
  std::array<FeTensor, port_count> tensors{};
  FeTensor score_over_cap{};
  std::vector<Modifier> modifiers{};
  std::string json{};
  bool has_kernels = false;

  void add_attention() {
    graph.set_io_data_type(data_type(spec.tensors[q]->type))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    if (!spec.tensors[d_out]) {
      auto attributes = shared_attributes<fe::graph::SDPA_attributes>();
      attributes.set_generate_stats(true);
      if (spec.paged_keys > 0) {
        attributes.set_paged_attention_k_table(input(k_table))
            .set_paged_attention_v_table(input(v_table))
            .set_paged_attention_max_seq_len_kv(static_cast<int>(spec.paged_keys));
      }
      const auto results = graph.sdpa(input(q), input(k), input(v), attributes);
      describe(out, results[0])->set_output(true);
      describe(stats, results[1])->set_output(true);
      return;
    }
    auto attributes = shared_attributes<fe::graph::SDPA_backward_attributes>();
    if (spec.tensors[d_bias]) attributes.set_dbias(input(d_bias));
    if (spec.packed_queries > 0) {
      attributes.set_max_total_seq_len_q(spec.packed_queries)
          .set_max_total_seq_len_kv(spec.packed_keys);
    }
    if (spec.soft_cap > 0) {
      attributes.set_score_mod_bprop([this](const FeGraph& part, const FeTensor& d_logits) {
        return noted(part, d_logits,
                     pointwise(part, fe::PointwiseMode_t::TANH_BWD, d_logits, score_over_cap));
      });
    }
    const auto results = graph.sdpa_backward(input(q), input(k), input(v), input(out), input(d_out),
                                             input(stats), attributes);
    for (const Port port : {d_q, d_k, d_v}) describe(port, results[port - d_q])->set_output(true);
  }

 private:
  template <class Attributes>
  Attributes shared_attributes() {
    Attributes attributes;
    attributes.set_attn_scale(spec.scale);
    if (spec.tensors[bias]) attributes.set_bias(input(bias));
    if (spec.soft_cap > 0) {
      attributes.set_score_mod([this](const FeGraph& part, const FeTensor& scores) {
        return noted(part, scores, cap_and_mask(part, scores));
      });
      return attributes;
    }
    if (spec.tensors[q_lengths]) {
      attributes.set_padding_mask(true)
          .set_seq_len_q(input(q_lengths))
          .set_seq_len_kv(input(kv_lengths));
    }
    attributes.set_diagonal_alignment(alignment());
    if (spec.band.left) attributes.set_diagonal_band_left_bound(static_cast<int>(*spec.band.left));
    if (spec.band.right)
      attributes.set_diagonal_band_right_bound(static_cast<int>(*spec.band.right));
    return attributes;
  }

  /// cuDNN takes no built-in band beside a score modifier, so this adds the frontend's nodes for
  /// it.
  FeTensor cap_and_mask(const FeGraph& part, const FeTensor& scores) {
    using Mode = fe::PointwiseMode_t;
    const auto cap = std::make_shared<fe::graph::Tensor_attributes>(spec.soft_cap);
    score_over_cap = pointwise(part, Mode::DIV, scores, cap);
    const FeTensor logits =
        pointwise(part, Mode::MUL, pointwise(part, Mode::TANH_FWD, score_over_cap), cap);
    return fe::graph::attn::score_modifiers::sliding_window_mask(
        part, logits, alignment(), spec.band.left, spec.band.right, spec.tensors[q]->sizes[2],
        spec.tensors[k]->sizes[2], nullptr, nullptr);
  }

  FeTensor noted(const FeGraph& part, const FeTensor& from, const FeTensor& to) {
    modifiers.push_back({part, from, to});
    return to;
  }

  fe::DiagonalAlignment_t alignment() const {
    return spec.band.is_bottom_right ? fe::DiagonalAlignment_t::BOTTOM_RIGHT
                                     : fe::DiagonalAlignment_t::TOP_LEFT;
  }

  FeTensor input(Port port) {
    return tensors[port] ? tensors[port] : describe(port, graph.tensor({}));
  }

  FeTensor describe(Port port, const FeTensor& tensor) {
    const GraphTensor& given = *spec.tensors[port];
    tensor->set_uid(static_cast<std::int64_t>(port) + 1)
        .set_data_type(data_type(given.type))
        .set_dim({given.sizes.begin(), given.sizes.end()})
        .set_stride({given.strides.begin(), given.strides.end()});
    if (given.offsets) tensor->set_ragged_offset(input(*given.offsets));
    return tensors[port] = tensor;
  }
};

Graph::Graph(const GraphSpec& spec, const std::variant<cudnnContext*, DescribedGpu>& gpu)
    : state_(new State{spec}) {
  require(cudnnGetVersion() >= oldest_cudnn, "cuDNN is ", version_name(cudnnGetVersion()),
          "; expected ", version_name(oldest_cudnn), " or later");
  const auto check = [&](const fe::error_t& status) {
    if (status.is_good()) return;
    // The further lines are pages of each engine's reasons.
    refuse("cuDNN ", version_name(cudnnGetVersion()), " refuses ", features_of(spec),
           " on this GPU: ", status.err_msg.substr(0, status.err_msg.find('\n')));
  };
  fe::graph::Graph& graph = state_->graph;
  const auto* const described = std::get_if<DescribedGpu>(&gpu);
  if (described != nullptr) {
    const auto properties = std::make_shared<fe::DeviceProperties>();
    check(properties->deserialize({described->properties.begin(), described->properties.end()}));
    graph.set_device_properties(properties).set_sm_version(described->sm);
  }
  state_->add_attention();
  check(graph.validate());
  // Building turns K and V round, so the description is taken first.
  nlohmann::json json = described != nullptr ? nlohmann::json(graph) : nlohmann::json();
  check(described != nullptr ? graph.build_operation_graph()
                             : graph.build_operation_graph(std::get<cudnnContext*>(gpu)));
  check(graph.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}));
  check(graph.check_support());
  if (described == nullptr) {
    check(graph.build_plans());
    state_->has_kernels = true;
    return;
  }
  for (const Modifier& modifier : state_->modifiers) json["modifiers"].push_back(modifier.json());
  state_->json = json.dump();
}

Graph::~Graph() {
  if (state_->has_kernels) cudaDeviceSynchronize();  // They may still be running.
}

Index Graph::workspace_bytes() const {
  return state_->has_kernels ? state_->graph.get_workspace_size() : 0;
}

void Graph::execute(cudnnContext* handle, const Buffers& buffers, void* workspace) const {
  std::unordered_map<std::int64_t, void*> by_id;
  for (std::size_t port = 0; port < port_count; ++port) {
    if (state_->tensors[port]) by_id[state_->tensors[port]->get_uid()] = buffers[port];
  }
  const fe::error_t status = state_->graph.execute(handle, by_id, workspace);
  if (status.is_bad()) throw std::runtime_error("flashway: cuDNN failed: " + status.err_msg);
}

const std::string& Graph::json() const { return state_->json; }

}  // namespace flashway::detail::cudnn
