// Causal attention over one long sequence, sharded across ranks: mpirun -n 2 ring
#include <flashway/flashway.h>
#include <flashway/mpi.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <vector>

namespace fw = flashway;

int main(int argc, char** argv) {
  int threading = 0, rank = 0, ranks = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);

  // Each rank makes only its own tokens. With q = 0 and v = position, the output is position / 2.
  const fw::Index length = 5001, dim = 64;
  const fw::mpi::Sharding sharding(length, ranks);
  const fw::Index tokens = sharding.tokens(rank);
  const auto size = static_cast<std::size_t>(tokens * dim);
  std::vector<float> zeros(size), ones(size, 1), v(size), out(size), d_v(size);
  std::vector<float> lse(static_cast<std::size_t>(tokens));
  for (fw::Index token = 0; token < tokens; ++token) {
    std::fill_n(v.begin() + token * dim, dim,
                static_cast<float>(sharding.global_index(rank, token)));
  }

  const auto shard = [&](auto& values) { return fw::bshd(values.data(), 1, tokens, 1, dim); };
  const fw::Inputs<float> in{.q = shard(zeros), .k = shard(ones), .v = shard(v)};
  const fw::Outputs<float> result{.out = shard(out), .lse = lse};
  fw::mpi::forward(MPI_COMM_WORLD, sharding, in, result, fw::Causal{});
  fw::mpi::backward(MPI_COMM_WORLD, sharding, in, result, {.out = shard(ones), .v = shard(d_v)},
                    fw::Causal{});

  std::cout << "rank " << rank << ": position " << v.back() << " has output " << out.back()
            << " and dV " << d_v.back() << '\n';
  MPI_Finalize();
  return std::abs(out.back() - v.back() / 2) < 0.01f ? 0 : 1;
}
