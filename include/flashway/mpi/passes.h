// Ring attention's forward and backward. All sums stay in float until every step has succeeded.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include "flashway/mpi/ring.h"

namespace flashway::detail {

/// A chunk's part of a [batch, heads, tokens] list such as lse; nothing if the list is empty.
inline std::vector<float> rows_of(Span<const float> list, const Axes& shape,
                                  const mpi::Chunk& chunk) {
  std::vector<float> part;
  for (Index at = chunk.local; at < list.size(); at += shape.seq) {
    part.insert(part.end(), &list[at], &list[at] + chunk.count);
  }
  return part;
}

inline void ring_forward(Ring& ring, const Call& local, const OracleFactory& make_mask) {
  const Axes& shape = local.out.shape;
  const auto rows_in = [&](Index tokens) { return shape.batch * shape.heads * tokens; };
  Parcel total;
  Parcel part;
  std::array<std::vector<float>, 2> total_lse;  // For each of this rank's chunks.
  std::vector<float> part_lse;
  const auto prepare = [&] {
    validate_forward(local);
    total = {ElementType::f32, shape.seq, shape};
    part = {ElementType::f32, ring.longest_chunk(), shape};
    for (auto* lse : {&total_lse.front(), &total_lse.back(), &part_lse})
      lse->resize(to_size(rows_in(ring.longest_chunk())));
  };
  ring.begin(make_mask, prepare, 0);

  for (int step = 0; step < ring.link.ranks(); ++step) {
    ring.step(step, [&](Call call, std::size_t own, const mpi::Chunk& /*keys*/, bool first) {
      const mpi::Chunk& queries = ring.chunks(0)[own];
      const PartialResult so_far{slice(total.tensor(0, shape.seq), queries),
                                 {total_lse[own].data(), rows_in(queries.count)}};
      const PartialResult these{part.tensor(0, queries.count),
                                {part_lse.data(), rows_in(queries.count)}};
      call.out = first ? so_far.out : these.out;
      call.lse = first ? so_far.lse : these.lse;
      run_forward(call, ring.mask());
      if (!first) run_merge(so_far, these);
    });
  }
  ring.link.share_failure();

  run_copy(total.tensor(0, shape.seq), local.out);
  for (std::size_t own = 0; own < ring.chunks(0).size(); ++own) {
    const mpi::Chunk& chunk = ring.chunks(0)[own];
    for (Index row = 0; row * shape.seq < local.lse.size(); ++row) {
      std::copy_n(total_lse[own].begin() + row * chunk.count, chunk.count,
                  &local.lse[row * shape.seq + chunk.local]);
    }
  }
}

inline void add_to(const Tensor& terms, const Tensor& sums) { run_copy(terms, sums, /*add=*/true); }

/// `values` as a contiguous table like this one, which may be left out.
inline PairTensor table_in(const PairTensor& like, std::vector<float>& values) {
  if (!like.given()) return {};
  return erase(bhqk(values.data(), like.shape.batch, like.shape.heads, 1, like.shape.keys));
}

/// A table as a tensor of tokens, which run_copy() takes.
inline Tensor as_tokens(const PairTensor& table) {
  const auto axes = [](const PairAxes& of) {
    return Axes{of.batch, of.heads, of.queries, of.keys};
  };
  return {table.data, table.type, axes(table.shape), axes(table.strides)};
}

/// See GradientCall::Part. Both tensors are float, with adjacent channels.
inline void correct_d_queries(const Tensor& d_q, const Tensor& weighted_keys,
                              Span<const float> delta_errors, Span<const float> d_lse) {
  const Axes& shape = d_q.shape;
  for (Index row = 0; row < delta_errors.size(); ++row) {
    const float error = delta_errors[row] - (d_lse.empty() ? 0 : d_lse[row]);
    if (!hwy::ScalarIsFinite(error)) continue;
    const auto row_of = [&](const Tensor& tensor) {
      return reinterpret_cast<float*>(tensor.address(row / shape.seq / shape.heads, row % shape.seq,
                                                     row / shape.seq % shape.heads));
    };
    float* const target = row_of(d_q);
    const float* const keys = row_of(weighted_keys);
    for (Index c = 0; c < shape.dim; ++c) target[c] -= error * keys[c];
  }
}

/// dK and dV follow their keys round the ring, a step behind, and each rank adds its part.
inline void ring_backward(Ring& ring, const Call& local, const GradientCall& d,
                          const OracleFactory& make_mask) {
  const Index tokens = local.q.shape.seq;
  const bool corrects = d.q.given() && local.out.type != ElementType::f32;
  Parcel d_q, d_q_part;  // With the weighted keys second, if dQ is to be corrected.
  std::vector<float> delta_errors, part_errors;
  Parcel d_kv, d_kv_sent, d_kv_part;
  std::vector<float> d_sinks, d_sinks_part, d_table, d_table_part;
  const auto prepare = [&] {
    validate_backward(local, d);
    d_q = {ElementType::f32, tokens, d.q.shape, corrects ? d.q.shape : Axes()};
    d_q_part = {ElementType::f32, ring.longest_chunk(), d.q.shape, corrects ? d.q.shape : Axes()};
    for (Parcel* parcel : {&d_kv, &d_kv_sent}) {
      *parcel = {ElementType::f32, ring.most_tokens(), d.k.shape, d.v.shape};
    }
    if (corrects) {
      delta_errors.resize(to_size(local.lse.size()));
      part_errors = delta_errors;
    }
    d_kv_part = {ElementType::f32, ring.longest_chunk(), d.k.shape, d.v.shape};
    d_sinks.resize(to_size(d.sinks.size()));
    d_sinks_part = d_sinks;
    d_table.resize(to_size(d.bias.shape.batch * d.bias.shape.heads * d.bias.shape.keys));
    d_table_part = d_table;
  };
  ring.begin(make_mask, prepare,
             1 + 2 * Index{d.k.given()} + 4 * Index{d.v.given()} + 8 * Index{d.sinks.empty()} +
                 16 * Index{d.bias.given()});

  for (int step = 0; step < ring.link.ranks(); ++step) {
    ring.step(step, [&](Call call, std::size_t own, const mpi::Chunk& keys, bool first) {
      const mpi::Chunk& queries = ring.chunks(0)[own];
      std::vector<float> lse = rows_of(local.lse, local.q.shape, queries);
      const std::vector<float> d_lse = rows_of(d.lse, local.q.shape, queries);
      call.out = slice(local.out, queries);
      call.lse = lse;
      const GradientCall these{
          .out = slice(d.out, queries),
          .lse = d_lse,
          .q = d.q.given() ? d_q_part.tensor(0, queries.count) : Tensor(),
          .k = d.k.given() ? d_kv_part.tensor(0, keys.count) : Tensor(),
          .v = d.v.given() ? d_kv_part.tensor(1, keys.count) : Tensor(),
          .bias = table_in(d.bias, d_table_part),
          .sinks = first ? Span<float>(d_sinks_part) : Span<float>(),
          .part = GradientCall::Part{part_errors,
                                     corrects ? d_q_part.tensor(1, queries.count) : Tensor()}};
      run_backward(call, these, ring.mask());

      add_to(these.q, slice(d_q.tensor(0, tokens), queries));
      add_to(these.part->weighted_keys, slice(d_q.tensor(1, tokens), queries));
      for (Index row = 0; corrects && row < std::ssize(lse); ++row) {
        delta_errors[to_size(row / queries.count * tokens + queries.local + row % queries.count)] +=
            part_errors[to_size(row)];
      }
      std::transform(these.sinks.begin(), these.sinks.end(), d_sinks.begin(), d_sinks.begin(),
                     std::plus());
      add_to(as_tokens(these.bias), as_tokens(table_in(d.bias, d_table)));
      ring.link.finish(Link::gradients);
      add_to(these.k, slice(d_kv.tensor(0, ring.tokens(step)), keys));
      add_to(these.v, slice(d_kv.tensor(1, ring.tokens(step)), keys));
    });
    ring.link.finish(Link::gradients);
    std::swap(d_kv, d_kv_sent);
    ring.link.start(Link::gradients, d_kv_sent.bytes(ring.tokens(step)),
                    d_kv.bytes(ring.tokens(step + 1)));
  }
  ring.link.finish(Link::gradients);  // The last hop brings them home.
  ring.link.share_failure();
  ring.link.sum(d_sinks);
  ring.link.sum(d_table);

  run_copy(as_tokens(table_in(d.bias, d_table)), as_tokens(d.bias));
  std::copy(d_sinks.begin(), d_sinks.end(), d.sinks.begin());
  if (corrects)
    correct_d_queries(d_q.tensor(0, tokens), d_q.tensor(1, tokens), delta_errors, d.lse);
  run_copy(d_q.tensor(0, tokens), d.q);
  run_copy(d_kv.tensor(0, tokens), d.k);
  run_copy(d_kv.tensor(1, tokens), d.v);
}

}  // namespace flashway::detail
