// Stands in for a hybrid CPU, whose cores report different caches. Each child asks as another core
// would, and all have to get the same bits.
#include <flashway/flashway.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <vector>

namespace {
long level1 = 0;
}  // namespace

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*,*-identifier-naming): --wrap names them.
extern "C" long __real_sysconf(int name);
extern "C" long __wrap_sysconf(int name) {
  if (name == _SC_LEVEL1_DCACHE_SIZE) return level1;
  return name == _SC_LEVEL2_CACHE_SIZE ? 32 * level1 : __real_sysconf(name);
}
// NOLINTEND(*-reserved-identifier,cert-dcl*,*-identifier-naming)

int main() {
  constexpr std::size_t tokens = 300, dim = 16, count = tokens * dim;
  std::vector<float> x(count);
  for (std::size_t i = 0; i < count; ++i) x[i] = std::sin(static_cast<float>(i * i % 1009));
  auto* const outs =
      static_cast<float*>(mmap(nullptr, 2 * count * sizeof(float), PROT_READ | PROT_WRITE,
                               MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  for (const std::size_t core : {0U, 1U}) {
    if (fork() == 0) {
      level1 = core == 0 ? 32768 : 49152;
      const auto in = flashway::bshd(x.data(), 1, tokens, 1, dim);
      flashway::forward<float>({in, in, in},
                               {flashway::bshd(outs + core * count, 1, tokens, 1, dim)});
      _exit(0);
    }
    wait(nullptr);
  }
  return outs[1] != 0 && std::equal(outs, outs + count, outs + count) ? 0 : 1;
}
