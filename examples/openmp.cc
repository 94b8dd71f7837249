// Runs flashway on a program's OpenMP threads, so that two pools do not compete for the cores.
#include <flashway/flashway.h>
#include <omp.h>

#include <Eigen/Core>
#include <iostream>

namespace fw = flashway;

namespace {

class OpenMpExecutor final : public fw::Executor {
 public:
  int threads() const override { return omp_get_max_threads(); }

  void run(int count, const std::function<void(int)>& job) override {
#pragma omp parallel for schedule(dynamic)
    for (int index = 0; index < count; ++index) job(index);
  }
};

}  // namespace

int main() {
  const fw::Index tokens = 1024, heads = 4, dim = 64;
  const Eigen::VectorXf x = Eigen::VectorXf::Random(tokens * heads * dim);
  const auto attend = [&](fw::Executor& executor) {
    Eigen::VectorXf out(x.size());
    const auto in = fw::bshd(x.data(), 1, tokens, heads, dim);
    fw::forward({in, in, in}, {fw::bshd(out.data(), 1, tokens, heads, dim)}, fw::Causal{},
                {.executor = &executor});
    return out;
  };

  OpenMpExecutor openmp;
  fw::ThreadPool one_thread(1);
  const bool same = attend(openmp) == attend(one_thread);
  std::cout << openmp.threads() << " OpenMP threads give " << (same ? "the same" : "other")
            << " bits as one thread\n";
  return same ? 0 : 1;
}
