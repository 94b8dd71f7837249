#include "pass.h"

#include <algorithm>
#include <vector>

#include "flashway/detail/validate.h"
#include "operands.h"

namespace flashway::detail::cudnn {
namespace {

/// Gathers a call's memory and kernels, and runs them once all is there.
class Pass {
 public:
  Pass(Device& device, const Call& call, const GradientCall* d, const Plan& plan, Values values)
      : device_(device),
        call_(call),
        d_(d),
        plan_(plan),
        operands_(choose_operands(device.graphs(), call, d, plan, values)) {
    for (Operand& operand : operands_.all) {
      if (operand.is_staged) operand.seen.data = allocate(operand.seen.type, operand.seen.sizes);
      buffers_[operand.port] = operand.seen.data;
    }
    if (needs_no_helper()) {
      buffers_[stats] =
          call.lse.empty() ? graph_array(stats).data : static_cast<void*>(call.lse.data());
      return;
    }
    bind_lists();
    const Problem problem = make_problem();
    stage_inputs(problem);
    d == nullptr ? write_output(problem) : write_gradients(problem);
  }

  void run() {
    const Graph* const graph = operands_.graph.get();
    void* const workspace = graph != nullptr ? take<std::byte>(graph->workspace_bytes()) : nullptr;
    for (const Helper& helper : before_) device_.run(helper);
    if (graph != nullptr) device_.execute(*graph, buffers_, workspace);
    for (const Helper& helper : after_) device_.run(helper);
  }

 private:
  /// Then every token is in some pair, and cuDNN reads and writes the caller's tensors.
  bool needs_no_helper() const {
    const auto is_copied = [](const Operand& operand) {
      return operand.is_staged && operand.given.data != nullptr;
    };
    const auto starts_unpaired = [](const Piece& piece) {
      return piece.lowest > 0 || piece.highest < 0;
    };
    return !plan_.pieces.empty() && plan_.form == Form::dense && !plan_.bias_sizes &&
           call_.sinks.logits.empty() && std::ranges::none_of(operands_.all, is_copied) &&
           std::ranges::none_of(plan_.pieces, starts_unpaired);
  }

  void bind_lists() {
    const auto& tensors = operands_.spec.tensors;
    if (tensors[q_lengths]) {
      buffers_[q_lengths] = upload(lengths_of(plan_, Side::queries));
      buffers_[kv_lengths] = upload(lengths_of(plan_, Side::keys));
    }
    if (tensors[k_table])
      buffers_[k_table] = buffers_[v_table] = upload(page_table_of(call_, plan_));
    for (const Operand& operand : operands_.all) {
      const std::optional<Port> port =
          tensors[operand.port] ? tensors[operand.port]->offsets : std::nullopt;
      if (port && buffers_[*port] == nullptr) buffers_[*port] = upload(offsets_of(plan_, operand));
    }
  }

  Problem make_problem() {
    const Span<const float> sinks = call_.sinks.logits, factors = call_.bias_factors();
    const Index sink_count = call_.heads() > 0 ? call_.sinks_of(0).size() : 0;
    const bool is_scaled = call_.options.bias_order == BiasOrder::before_scale;
    return {.batch = call_.q.shape.batch,
            .heads = call_.heads(),
            .queries = call_.q.shape.seq,
            .group = call_.group(),
            .pieces = {upload(plan_.pieces), std::ssize(plan_.pieces)},
            .terms = {.bias = array_of(call_.bias),
                      .hiding_bias = call_.hiding_bias(),
                      .factor = is_scaled ? operands_.spec.scale : 1,
                      .head_factors = upload(std::vector(factors.begin(), factors.end())),
                      .bits = upload(plan_.bits),
                      .bit_sizes = plan_.bit_sizes},
            .found = make_findings(),
            .sinks = sinks.data(),
            .sink_count = sink_count,
            .sink_stride = call_.sinks.per_head ? sink_count : 0,
            .stats = graph_array(stats),
            .stats_are_by_piece = plan_.form == Form::packed};
  }

  Findings make_findings() {
    const Index batch = call_.q.shape.batch;
    const Four queries{batch, plan_.queries, call_.heads(), 1},
        keys{batch, plan_.keys, call_.k.shape.heads, 1};
    const Index words = ceil_div(product(queries) + product(keys) + 2, sizeof(float));
    auto* const zeros = take<float>(words);
    before_.emplace_back(Fill{zeros, words, 0});
    auto* const flags = reinterpret_cast<std::uint8_t*>(zeros);
    return {.query_sizes = queries,
            .key_sizes = keys,
            .bad_queries = flags + 2,
            .bad_keys = flags + 2 + product(queries),
            .any_bad = flags,
            .any_poisoned = flags + 1,
            .states = take<RowState>(batch * call_.heads() * call_.q.shape.seq)};
  }

  void stage_inputs(const Problem& p) {
    const std::int32_t* const pages =
        call_.paged() && !operands_.are_paged ? upload_pages() : nullptr;
    for (const Operand& operand : operands_.all) {
      if (!operand.is_staged || operand.is_result) continue;
      before_.emplace_back(StageTokens{p, operand.side, operand.given, operand.seen,
                                       operand.side == Side::keys ? pages : nullptr});
    }
    if (plan_.bias_sizes)
      before_.emplace_back(StageBias{p, graph_array(bias), plan_.bias_hides_by_pieces});
    if (d_ != nullptr) {
      before_.emplace_back(
          Fill{reinterpret_cast<float*>(p.stats.data), product(p.stats.sizes), lse_of_no_weight});
    }
    before_.emplace_back(FindStates{p, d_ != nullptr ? call_.lse.data() : nullptr});
  }

  void write_output(const Problem& p) {
    const Operand& result = operands_.all.back();
    after_.emplace_back(WriteQueries{p, result.seen, result.given, true,
                                     call_.lse.empty() ? nullptr : call_.lse.data()});
  }

  void write_gradients(const Problem& p) {
    for (const Operand& result : operands_.all) {
      if (!result.is_result || result.given.data == nullptr) continue;
      after_.push_back(result.side == Side::keys
                           ? Helper(WriteKeys{p, result.seen, result.given})
                           : Helper(WriteQueries{p, result.seen, result.given, false, nullptr}));
    }
    if (d_->bias.given())
      after_.emplace_back(WriteBiasGradient{p, graph_array(d_bias), array_of(d_->bias)});
    if (d_->sinks.empty()) return;
    if (p.sink_count == 0) {
      after_.emplace_back(Fill{d_->sinks.data(), d_->sinks.size(), 0});
      return;
    }
    SumSinkRuns runs{p, array_of(call_.out), array_of(d_->out), call_.lse.data(), nullptr};
    runs.sums = take<float>(runs.count());
    after_.emplace_back(runs);
    after_.emplace_back(WriteSinkGradient{runs, d_->sinks.data(), d_->sinks.size()});
  }

  /// The caller's table, with -1 for what names no page.
  const std::int32_t* upload_pages() {
    std::vector<std::int32_t> table(to_size(call_.sequences() * pages_per_row(call_)), -1);
    for (Index entry = 0; entry < std::ssize(table); ++entry) {
      if (is_page(call_, call_.page_table[entry]))
        table[to_size(entry)] = static_cast<std::int32_t>(call_.page_table[entry]);
    }
    return upload(table);
  }

  /// Allocates and binds one of the graph's own tensors. Without a graph it is empty.
  Array graph_array(Port port) {
    const std::optional<GraphTensor>& tensor = operands_.spec.tensors[port];
    if (!tensor) return {};
    const Array array{allocate(tensor->type, tensor->sizes), tensor->type, tensor->sizes,
                      tensor->strides};
    buffers_[port] = array.data;
    return array;
  }

  std::byte* allocate(Type type, const Four& sizes) {
    return take<std::byte>(checked_product({sizes[0], sizes[1], sizes[2], sizes[3], bytes_of(type)},
                                           "the scratch memory"));
  }

  template <class T>
  T* take(Index count) {
    return reinterpret_cast<T*>(
        memory_.emplace_back(device_.allocate(count * Index{sizeof(T)})).get());
  }

  /// Null for an empty list.
  template <class T>
  T* upload(const std::vector<T>& list) {
    T* const copy = take<T>(std::ssize(list));
    device_.copy(list.data(), copy, std::ssize(list) * Index{sizeof(T)});
    return copy;
  }

  Device& device_;
  const Call& call_;
  const GradientCall* d_;
  const Plan& plan_;
  Operands operands_;
  Buffers buffers_{};
  std::vector<DeviceMemory> memory_;
  std::vector<Helper> before_, after_;
};

}  // namespace

void run_pass(Device& device, const HostArguments& arguments, const GradientCall* d,
              Values values) {
  const Call& call = arguments.call;
  refuse_unsupported(call);
  require(d == nullptr || d->lse.empty(), "the GPU back end does not take Gradients::lse");
  require(values == Values::any || values == Values::finite, "values is ", static_cast<int>(values),
          "; expected a cuda::Values");
  const auto mask = erase_mask(arguments.mask,
                               d != nullptr ? validate_backward(call, *d) : validate_forward(call));
  check_memory(device, call, d != nullptr ? *d : GradientCall{});
  // The host cannot read an additive mask, so only `mask` excuses an entry that names no page.
  Call without_bias = call;
  without_bias.additive_mask.reset();
  validate_pages(without_bias, mask);

  const Plan plan = make_plan(arguments, mask, d != nullptr && d->bias.given());
  Pass(device, call, d, plan, values).run();
}

void forward(const Call& call, const AnyMask& mask, Stream stream, Values values) {
  const std::shared_ptr<Device> device = open_device(stream);
  run_pass(*device, HostArguments(*device, call, mask), nullptr, values);
}

void backward(const Call& call, const GradientCall& d, const AnyMask& mask, Stream stream,
              Values values) {
  const std::shared_ptr<Device> device = open_device(stream);
  run_pass(*device, HostArguments(*device, call, mask), &d, values);
}

}  // namespace flashway::detail::cudnn
