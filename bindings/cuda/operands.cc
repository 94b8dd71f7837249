#include "operands.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "flashway/detail/sequences.h"

namespace flashway::detail::cudnn {
namespace {

struct HeadSizes {
  Index dim, v_dim;
};

Range tokens_of(const Piece& piece, Side side) {
  return side == Side::keys ? piece.keys : piece.queries;
}

bool is_contiguous(const Array& array, const Four& sizes) {
  const Four strides = contiguous_strides(sizes);
  for (std::size_t axis = 0; axis < 4; ++axis) {
    if (sizes[axis] > 1 && array.strides[axis] != strides[axis]) return false;
  }
  return true;
}

/// cuDNN finds a sequence's keys from the start of a page on, and needs a power of two in each.
bool reads_pages(const Call& call, const Plan& plan, HeadSizes sizes, Values values) {
  const Index page = call.k.shape.seq;
  const auto starts_a_page = [&](const Piece& piece) { return piece.first_slot % page == 0; };
  return call.paged() && values == Values::finite && plan.form != Form::dense &&
         sizes.dim == call.dim() && sizes.v_dim == call.v_dim() &&
         std::has_single_bit(to_size(page)) && std::ranges::all_of(plan.pieces, starts_a_page);
}

std::vector<Operand> list_operands(const Call& call, const GradientCall* d, const Plan& plan,
                                   HeadSizes sizes, Values values, bool are_paged) {
  const Type type = array_of(call.q).type;
  std::vector<Operand> all;
  const auto add = [&](Port port, const Tensor& tensor, Side side, Index width, bool is_result) {
    const bool of_keys = side == Side::keys;
    const Array given = array_of(tensor);
    if (of_keys && are_paged) return all.push_back({port, side, is_result, given, given, false});
    const Four seen{call.q.shape.batch, of_keys ? plan.keys : plan.queries,
                    of_keys ? call.k.shape.heads : call.heads(), width};
    // In forward, a query's NaN stays in its own row.
    const bool needs_cleaning =
        values == Values::any && plan.hides_pairs() && !is_result && (of_keys || d != nullptr);
    const bool is_staged = needs_cleaning || given.data == nullptr || width != tensor.shape.dim ||
                           (of_keys && call.paged()) ||
                           (plan.form == Form::packed && !is_contiguous(given, seen));
    all.push_back({port, side, is_result, given,
                   is_staged ? Array{nullptr, type, seen, contiguous_strides(seen)}
                             : Array{given.data, type, seen, given.strides},
                   is_staged});
  };
  add(q, call.q, Side::queries, sizes.dim, false);
  add(k, call.k, Side::keys, sizes.dim, false);
  add(v, call.v, Side::keys, sizes.v_dim, false);
  add(out, call.out, Side::queries, sizes.v_dim, d == nullptr);
  if (d == nullptr) return all;
  add(d_out, d->out, Side::queries, sizes.v_dim, false);
  add(d_q, d->q, Side::queries, sizes.dim, true);
  add(d_k, d->k, Side::keys, sizes.dim, true);
  add(d_v, d->v, Side::keys, sizes.v_dim, true);
  return all;
}

GraphTensor contiguous(Type type, const Four& sizes) {
  return {type, sizes, contiguous_strides(sizes)};
}

/// A tensor and its gradient have one shape, and so share their offsets.
Port offsets_port(Port port) {
  if (port == out || port == d_out) return out_offsets;
  return static_cast<Port>(q_offsets + (port >= d_q ? port - d_q : port - q));
}

GraphTensor graph_tensor(const Plan& plan, const Operand& operand, bool is_pool) {
  Four sizes = operand.seen.sizes, strides = operand.seen.strides;
  const bool is_packed = plan.form == Form::packed && !is_pool;
  if (is_packed) {
    sizes[0] = plan.sequences;
    sizes[1] = operand.side == Side::keys ? plan.longest_keys : plan.longest_queries;
    strides = contiguous_strides(sizes);
  }
  // The strides of axes of size 1 mean nothing to the caller, but cuDNN checks them.
  for (std::size_t axis = 3; axis-- > 0;) {
    if (sizes[axis] == 1) strides[axis] = sizes[axis + 1] * strides[axis + 1];
  }
  return {operand.seen.type,
          {sizes[0], sizes[2], sizes[1], sizes[3]},
          {strides[0], strides[2], strides[1], strides[3]},
          is_packed ? std::optional(offsets_port(operand.port)) : std::nullopt};
}

/// Q's type if that holds each term exactly, as it does those of a mask.
Type type_of_bias(const Call& call) {
  const bool is_as_given = call.bias.type == call.q.type && call.bias_factors().empty() &&
                           call.options.bias_order != BiasOrder::before_scale;
  return !call.bias.given() || is_as_given ? array_of(call.q).type : Type::f32;
}

GraphSpec spec_of(const Call& call, const GradientCall* d, const Plan& plan,
                  const Operands& operands) {
  GraphSpec spec{.band = plan.band,
                 .scale = call.options.scale.value_or(
                     static_cast<float>(1 / std::sqrt(static_cast<double>(call.dim())))),
                 .soft_cap = call.options.soft_cap};
  for (const Operand& operand : operands.all) {
    const GraphTensor tensor =
        graph_tensor(plan, operand, operands.are_paged && operand.side == Side::keys);
    spec.tensors[operand.port] = tensor;
    if (tensor.offsets)
      spec.tensors[*tensor.offsets] = contiguous(Type::int64, {plan.sequences + 1, 1, 1, 1});
  }
  spec.tensors[stats] =
      contiguous(Type::f32, {plan.sequences, call.heads(), plan.longest_queries, 1});
  if (plan.form != Form::dense)
    spec.tensors[q_lengths] = spec.tensors[kv_lengths] =
        contiguous(Type::int32, {plan.sequences, 1, 1, 1});
  if (plan.form == Form::packed) {
    spec.packed_queries = call.q.shape.batch * plan.queries;
    spec.packed_keys = call.q.shape.batch * plan.keys;
  }
  if (operands.are_paged) {
    spec.paged_keys = plan.longest_keys;
    spec.tensors[k_table] = spec.tensors[v_table] = contiguous(
        Type::int32, {plan.sequences, 1, ceil_div(plan.longest_keys, call.k.shape.seq), 1});
  }
  if (plan.bias_sizes) spec.tensors[bias] = contiguous(type_of_bias(call), *plan.bias_sizes);
  if (d != nullptr && d->bias.given())
    spec.tensors[d_bias] = contiguous(array_of(call.q).type, *plan.bias_sizes);
  return spec;
}

}  // namespace

Operands choose_operands(GraphCache& graphs, const Call& call, const GradientCall* d,
                         const Plan& plan, Values values) {
  const HeadSizes least{round_up(call.dim(), chunk), round_up(call.v_dim(), chunk)};
  std::optional<Error> first_refusal;
  // Some kernels need two equal sizes, and past 128 some GPUs have only the last two.
  const Index larger = std::max(least.dim, least.v_dim);
  for (const HeadSizes sizes : {least, {larger, larger}, {192, 128}, {256, 256}}) {
    if (sizes.dim < least.dim || sizes.v_dim < least.v_dim) continue;
    Operands operands{.all = {}, .are_paged = reads_pages(call, plan, sizes, values)};
    operands.all = list_operands(call, d, plan, sizes, values, operands.are_paged);
    if (plan.pieces.empty()) return operands;
    operands.spec = spec_of(call, d, plan, operands);
    try {
      operands.graph = graphs.get(operands.spec);
      return operands;
    } catch (const Error& refusal) {
      if (!first_refusal) first_refusal = refusal;
    }
  }
  throw Error(*first_refusal);
}

std::vector<std::int32_t> lengths_of(const Plan& plan, Side side) {
  std::vector<std::int32_t> lengths(to_size(plan.sequences));
  std::ranges::transform(plan.pieces, lengths.begin(), [&](const Piece& piece) {
    return static_cast<std::int32_t>(tokens_of(piece, side).size());
  });
  return lengths;
}

std::vector<std::int64_t> offsets_of(const Plan& plan, const Operand& operand) {
  const Four strides = contiguous_strides(operand.seen.sizes);
  const auto offset = [&](const Piece& piece, Index Range::* bound) {
    return piece.batch * strides[0] + tokens_of(piece, operand.side).*bound * strides[1];
  };
  std::vector<std::int64_t> offsets(to_size(plan.sequences + 1),
                                    offset(plan.pieces.back(), &Range::end));
  std::ranges::transform(plan.pieces, offsets.begin(),
                         [&](const Piece& piece) { return offset(piece, &Range::begin); });
  return offsets;
}

std::vector<std::int32_t> page_table_of(const Call& call, const Plan& plan) {
  const Index page_size = call.k.shape.seq, columns = ceil_div(plan.longest_keys, page_size);
  // An entry that the caller need not set becomes page 0, whose numbers are finite.
  std::vector<std::int32_t> table(to_size(plan.sequences * columns));
  auto row = table.begin();
  for (const Piece& piece : plan.pieces) {
    for (Index column = 0; column * page_size < piece.keys.size(); ++column) {
      const Index page = call.page_table[piece.first_slot / page_size + column];
      if (is_page(call, page)) row[column] = static_cast<std::int32_t>(page);
    }
    row += columns;
  }
  return table;
}

}  // namespace flashway::detail::cudnn
