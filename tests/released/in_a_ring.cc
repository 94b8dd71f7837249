// Ring attention, on any number of ranks.
#include <flashway/flashway.h>
#include <flashway/mpi.h>

#include "check.h"

namespace fw = flashway;

int main(int argc, char** argv) {
  int threading = 0, rank = 0, ranks = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  for (const auto layout : {fw::mpi::Layout::balanced, fw::mpi::Layout::contiguous}) {
    // With q = 0 and v = position, the causal output is half the position.
    const fw::mpi::Sharding sharding(41, ranks, layout);
    const fw::Index tokens = sharding.tokens(rank);
    std::vector<float> zeros(tokens), ones(tokens, 1), v, halves;
    for (fw::Index token = 0; token < tokens; ++token) {
      v.push_back(sharding.global_index(rank, token));
      halves.push_back(v.back() / 2);
    }
    auto out = unwritten(tokens), lse = unwritten(tokens), d_v = unwritten(tokens);
    const auto shard = [&](auto& values) { return fw::bshd(values.data(), 1, tokens, 1, 1); };
    const fw::Inputs<float> in{shard(zeros), shard(ones), shard(v)};
    const fw::Outputs<float> result{shard(out), lse};
    fw::mpi::forward(MPI_COMM_WORLD, sharding, in, result, fw::Causal{}, {});
    CHECK(close(out, halves) && !sharding.chunks(rank).empty());
    fw::mpi::forward(MPI_COMM_WORLD, sharding, in, result);
    fw::mpi::backward(MPI_COMM_WORLD, sharding, in, result, {.out = shard(ones), .v = shard(d_v)},
                      fw::Full{}, {});
    CHECK(close(d_v, ones));
  }
  MPI_Finalize();
}
