// ./run bench-mpi: the ring, with one thread a rank, against one process with as many threads.
#include <sys/resource.h>

#include <chrono>
#include <cstdio>
#include <thread>
#include <utility>

#include "flashway/mpi.h"
#include "workload.h"

namespace flashway::bench {
namespace {

constexpr Index length = 32768, heads = 4, kv_heads = 2, dim = 64;

/// MPI_Barrier spins, and would take a core from the one process.
void rest_until_all_arrive() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

class Shard {
 public:
  Shard(int rank, int ranks)
      : sharding_(length, ranks),
        tokens_(sharding_.tokens(rank)),
        lse_(normal_floats(heads * tokens_)) {
    in_ = {tensor(heads), tensor(kv_heads), tensor(kv_heads)};
    result_ = {tensor(heads), lse_};
    d_ = {.out = tensor(heads), .q = tensor(heads), .k = tensor(kv_heads), .v = tensor(kv_heads)};
  }

  double seconds_for(Pass pass) {
    MPI_Barrier(MPI_COMM_WORLD);
    return detail::seconds_for([&] {
      const Options options{.executor = &one_thread_};
      if (pass == Pass::forward)
        return mpi::forward(MPI_COMM_WORLD, sharding_, in_, result_, Causal{}, options);
      mpi::backward(MPI_COMM_WORLD, sharding_, in_, result_, d_, Causal{}, options);
    });
  }

 private:
  View<float> tensor(Index count) {
    return bshd(tensors_.emplace_back(normal_floats(tokens_ * count * dim)).data(), 1, tokens_,
                count, dim);
  }

  mpi::Sharding sharding_;
  Index tokens_;
  ThreadPool one_thread_{1};
  std::vector<std::vector<float>> tensors_;
  std::vector<float> lse_;
  Inputs<float> in_;
  Outputs<float> result_;
  Gradients<float> d_;
};

void report_peak_memory(Shard& shard, int rank, int ranks) {
  for (const Pass pass : {Pass::forward, Pass::backward}) shard.seconds_for(pass);
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  long kibibytes = usage.ru_maxrss;
  MPI_Allreduce(MPI_IN_PLACE, &kibibytes, 1, MPI_LONG, MPI_MAX, MPI_COMM_WORLD);
  if (rank == 0)
    std::printf("%d ranks: the largest peak of resident memory is %ld MiB\n", ranks,
                kibibytes / 1024);
}

void report_speed(Shard& shard, int rank, int ranks) {
  ThreadPool pool(rank == 0 ? ranks : 1);
  const auto whole =
      rank == 0 ? Workload::make({"", 1, heads, kv_heads, length, dim, Masking::causal}, Type::f32)
                : nullptr;
  if (whole) whole->options.executor = &pool;
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    double ring = INFINITY;
    double single = INFINITY;
    for (int round = 0; round < 3; ++round) {
      ring = std::min(ring, shard.seconds_for(pass));
      if (whole) single = std::min(single, detail::seconds_for([&] { whole->run(pass); }));
      rest_until_all_arrive();
    }
    if (!whole) continue;
    std::printf("%d ranks, %s: %.0f GFLOP/s, %.1f%% of one process with %d threads\n", ranks,
                name_of(pass).c_str(), whole->operations(pass) / ring / 1e9, 100 * single / ring,
                ranks);
  }
}

}  // namespace
}  // namespace flashway::bench

int main(int argc, char** argv) {
  namespace bench = flashway::bench;
  int threading = 0, rank = 0, ranks = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  bench::Shard shard(rank, ranks);
  bench::report_peak_memory(shard, rank, ranks);
  // With more ranks than cores, a time would mean nothing.
  if (std::cmp_less_equal(ranks, std::thread::hardware_concurrency()))
    bench::report_speed(shard, rank, ranks);
  MPI_Finalize();
  return 0;
}
