// Run with OMP_PROC_BIND=true, which pins the main thread before any code of the program runs.
#include <flashway/executor.h>
#include <omp.h>

int main() {
  const auto given = std::min<flashway::Index>(omp_get_num_procs(), flashway::detail::cpu_quota());
  return flashway::default_executor().threads() == given ? 0 : 1;
}
