// Ring attention's forward. All sums stay in float until every step has succeeded.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "flashway/mpi/ring.h"

namespace flashway::detail {

/// The attention of this rank's queries over the keys that have come by.
class RingForward {
 public:
  /// Allocates all that run() needs.
  RingForward(Ring& ring, const Axes& out)
      : ring_(ring),
        shape_(out),
        total_(ElementType::f32, out.seq, out),
        part_(ElementType::f32, ring.longest_chunk(), out) {
    for (std::vector<float>& list : lists_) list.resize(to_size(2 * rows_in(ring.longest_chunk())));
  }

  /// One round of the ring. Throws on every rank if any fails.
  void run() {
    for (int step = 0; step < ring_.link.ranks(); ++step) {
      ring_.step(step, [&](Call call, std::size_t own, const mpi::Chunk& /*keys*/, bool first) {
        const Index tokens = ring_.chunks(0)[own].count;
        const PartialResult these =
            first ? result_of(own) : with_lists(part_.tensor(0, tokens), lists_.back());
        call.out = these.out;
        call.lse = these.lse;
        ring_.key_shard.lse_remainders = these.lse_remainders;
        run_forward(call, ring_.mask());
        if (!first) run_merge(result_of(own), these);
      });
    }
    ring_.link.share_failure();
  }

  /// For one of this rank's chunks of queries.
  PartialResult result_of(std::size_t own) {
    return with_lists(slice(total_.tensor(0, shape_.seq), ring_.chunks(0)[own]), lists_[own]);
  }

 private:
  Index rows_in(Index tokens) const { return shape_.batch * shape_.heads * tokens; }

  PartialResult with_lists(const Tensor& out, std::vector<float>& list) const {
    const Index rows = rows_in(out.shape.seq);
    return {out, {list.data(), rows}, {list.data() + rows, rows}};
  }

  Ring& ring_;
  Axes shape_;
  Parcel total_, part_;
  /// lse and then its remainders: for each of this rank's two chunks, and for the current meeting.
  std::array<std::vector<float>, 3> lists_;
};

inline void ring_forward(Ring& ring, const Call& local, const MaskFactory& make_mask) {
  std::unique_ptr<RingForward> forward;
  const auto prepare = [&] {
    validate_forward(local);
    forward = std::make_unique<RingForward>(ring, local.out.shape);
  };
  ring.begin(make_mask, prepare, 0);
  forward->run();

  const Index tokens = local.out.shape.seq;
  for (std::size_t own = 0; own < ring.chunks(0).size(); ++own) {
    const mpi::Chunk& chunk = ring.chunks(0)[own];
    const PartialResult result = forward->result_of(own);
    run_copy(result.out, slice(local.out, chunk));
    for (Index row = 0; row * tokens < local.lse.size(); ++row) {
      std::copy_n(&result.lse[row * chunk.count], chunk.count,
                  &local.lse[row * tokens + chunk.local]);
    }
  }
}

}  // namespace flashway::detail
